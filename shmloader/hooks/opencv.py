"""Brings the native decoders and the cache to `cv2.imread` and `cv2.imdecode`."""

from __future__ import annotations

import functools
import inspect
import os
import pathlib
import pkgutil
import stat
import sys
from typing import Any

import numpy as np

from ..cache.pixels import Record, current_cache
from ..cache.store import key_of
from ..imaging.pillow import Data
from ..storage import opens
from . import decoders
from .decoders import AS_STORED, FORMATS, Decoder, Request
from .patches import Library, Patch

_SMALL_FILE, _LARGEST_FILE = 1 << 15, 1 << 28  # bytes

# OpenCV's IMREAD flags.
_UNCHANGED, _GRAYSCALE, _COLOR, _ANYDEPTH = -1, 0, 1, 2
_LOAD_GDAL = 8  # with this flag, other files beside the image can change its pixels
_IGNORE_ORIENTATION, _COLOR_RGB = 128, 256


class _Decoder(Decoder):
    def __init__(self, function: str, flags: int) -> None:
        self._flags = flags
        variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_"))
        has_limits = any(name.startswith("OPENCV_IO_MAX_IMAGE") for name, _ in variables)
        build = key_of(sys.modules["cv2"].getBuildInformation(), repr(variables))
        super().__init__(f"cv2 {build} {function} {flags}", None if has_limits else _request(flags))

    def decode_by_library(self, data: bytes) -> Any:
        imdecode = inspect.unwrap(sys.modules["cv2"].imdecode)
        return imdecode(np.frombuffer(data, np.uint8), self._flags)

    def empty(self, height: int, width: int, channels: int) -> tuple[Any, Any]:
        pixels = np.empty((height, width, channels) if channels > 1 else (height, width), np.uint8)
        return pixels, pixels

    def record_of(self, result: Any) -> Record | None:
        return Record(result) if type(result) is np.ndarray else None

    def result_of(self, record: Record) -> Any:
        return record.array.copy()

    def size_of(self, result: Any) -> tuple[int, int]:
        return result.shape[1], result.shape[0]


_decoder = functools.lru_cache(64)(_Decoder)


def _request(flags: int) -> Request | None:
    if flags == _UNCHANGED:
        return Request(AS_STORED, applies_orientation=False, is_bgr=True)
    colours = flags & ~(_ANYDEPTH | _IGNORE_ORIENTATION)  # a plain file has 8 bits
    if colours not in (_GRAYSCALE, _COLOR, _COLOR_RGB):
        return None
    channels = 1 if colours == _GRAYSCALE else 3
    return Request(channels, not flags & _IGNORE_ORIENTATION, is_bgr=colours == _COLOR)


class Hook:
    """Replaces one function. Like a built-in function, it is not bound if a class holds it."""

    parameters: tuple[str, str]
    default_flags: int | None

    def __init__(self, original: Any) -> None:
        self.original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"cv2:{self.original.__name__}",)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if decoders.steps_aside():
            return self.original(*arguments, **keywords)
        call = functools.partial(self.original, *arguments, **keywords)
        if len(arguments) > 2 or not keywords.keys() <= set(self.parameters[len(arguments) :]):
            return call()  # such as one with `dst`
        given = dict(zip(self.parameters, arguments, strict=False), **keywords)
        flags = given.get("flags", self.default_flags)
        if type(flags) is not int or (flags != _UNCHANGED and flags & _LOAD_GDAL):
            return call()
        read = functools.partial(self._read, given.get(self.parameters[0]))
        return _decoder(self.original.__name__, flags).answer(read, call)

    def _read(self, source: Any) -> Data | None:
        """Return the file's bytes, or None if they are of no use or OpenCV may refuse `source`."""
        raise NotImplementedError


class _Imread(Hook):
    parameters = "filename", "flags"
    default_flags = _COLOR

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        opens.note(arguments[0] if arguments else keywords.get("filename"))
        return super().__call__(*arguments, **keywords)

    def _read(self, source: Any) -> bytes | None:
        is_path = isinstance(source, pathlib.PurePath) and _takes_paths()
        if not is_path and not isinstance(source, str):
            return None
        try:
            status = os.stat(path := os.fspath(source).encode())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
                return None  # a pipe can be read only once
            return _read_file(path, status.st_size)
        except (OSError, ValueError):
            return None


def _read_file(path: bytes, size: int) -> bytes | None:
    """Read it with few system calls, which are much of the time for a small image."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        is_quick = size < _SMALL_FILE
        if not (is_quick or current_cache() or os.pread(descriptor, 3, 0) in FORMATS):
            return None
        data = os.read(descriptor, size + 1)
        return data if len(data) == size else None
    finally:
        os.close(descriptor)


class _Imdecode(Hook):
    parameters = "buf", "flags"
    default_flags = None

    def _read(self, source: Any) -> memoryview | None:
        if type(source) not in (np.ndarray, np.memmap) or source.dtype != np.uint8:
            return None
        is_vector = source.size and source.shape in ((source.size,), (source.size, 1))
        return source.data.cast("B") if is_vector and source.flags.c_contiguous else None


_HOOKS: dict[str, type[Hook]] = {"imread": _Imread, "imdecode": _Imdecode}


@functools.cache
def _takes_paths() -> bool:
    """Return whether a file name may be a Path. Older versions refuse one."""
    try:
        return bool(sys.modules["cv2"].haveImageWriter(pathlib.PurePath("any.png")))
    except Exception:
        return False


def _why_unfit() -> str | None:
    cv2 = vars(sys.modules["cv2"])
    return None if "getBuildInformation" in cv2 else "the module cv2 is not OpenCV's"


def _make_patches() -> list[Patch]:
    cv2 = sys.modules["cv2"]
    stock = [name for name in _HOOKS if inspect.isbuiltin(vars(cv2).get(name))]
    return [Patch.of(cv2, name, _HOOKS[name]) for name in stock]


def _explain() -> str:
    if reason := _why_unfit():
        return f"OpenCV: runs as it is, since {reason}."
    decoder = _decoder("imread", _COLOR)
    return decoders.explain("OpenCV", jpeg=decoder, png=decoder)


LIBRARY = Library(
    "cv2",
    _why_unfit,
    _make_patches,
    owners=lambda: [sys.modules["cv2"]],
    serves_cache_too=True,
    explain=_explain,
    has_aliases=True,
)
