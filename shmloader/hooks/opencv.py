"""Caches `cv2.imread` and `cv2.imdecode`. OpenCV does all decoding, and raises all errors."""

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
from .patches import Library, Patch

_LARGEST_FILE = 1 << 28
_LOAD_GDAL = 8  # with this flag, other files beside the image can change its pixels


class Hook:
    """Replaces one function. Like a built-in function, it is not bound if a class holds it."""

    parameters: tuple[str, ...]

    def __init__(self, original: Any) -> None:
        self.original, self._recipe = original, _recipe()

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"cv2:{self.original.__name__}",)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        cache = current_cache()
        key = self._key(arguments, keywords) if cache else None
        if not cache or key is None:
            return self.original(*arguments, **keywords)
        if record := cache.get(key):
            return record.array.copy()
        pixels = self.original(*arguments, **keywords)
        if type(pixels) is np.ndarray:

            def if_unchanged() -> Record | None:
                return Record(pixels) if self._key(arguments, keywords) == key else None

            cache.offer(key, pixels.nbytes, if_unchanged)
        return pixels

    def _key(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int | None:
        """Return None for any unusual call, such as one with `dst`."""
        if len(arguments) > 2 or not keywords.keys() <= set(self.parameters[len(arguments) :]):
            return None
        given = dict(zip(self.parameters, arguments, strict=False)) | keywords
        flags, source = given.get("flags", 1), given.get(self.parameters[0])
        if type(flags) is not int or (flags != -1 and flags & _LOAD_GDAL):
            return None
        if (data := self._bytes(source)) is None:
            return None
        # Some versions refuse a Path, or a call with no flags.
        call = flags, list(given), type(source).__name__, getattr(source, "shape", None)
        return key_of(self._recipe, self.original.__name__, repr(call), data)

    def _bytes(self, source: Any) -> bytes | memoryview | None:
        raise NotImplementedError


class _Imread(Hook):
    parameters = "filename", "flags"

    def _bytes(self, source: Any) -> bytes | None:
        if not isinstance(source, str | pathlib.PurePath):
            return None
        try:
            status = os.stat(path := os.fspath(source).encode())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
                return None  # a pipe can be read only once
            with open(path, "rb", 0) as file:
                return file.read()
        except (OSError, ValueError):
            return None


class _Imdecode(Hook):
    parameters = "buf", "flags"

    def _bytes(self, source: Any) -> memoryview | None:
        is_array = type(source) in (np.ndarray, np.memmap) and source.dtype == np.uint8
        return source.data if is_array and source.size and source.flags.c_contiguous else None


_HOOKS: dict[str, type[Hook]] = {"imread": _Imread, "imdecode": _Imdecode}


def _why_unfit() -> str | None:
    cv2 = vars(sys.modules["cv2"])
    return None if "getBuildInformation" in cv2 else "the module cv2 is not OpenCV's"


def _make_patches() -> list[Patch]:
    cv2 = sys.modules["cv2"]
    stock = [name for name in _HOOKS if inspect.isbuiltin(vars(cv2).get(name))]
    return [Patch.of(cv2, name, _HOOKS[name]) for name in stock]


@functools.cache
def _recipe() -> str:
    """Return a short text for OpenCV's version, its codecs' versions, and its limits."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_"))
    return f"cv2 {key_of(sys.modules['cv2'].getBuildInformation(), repr(variables))}"


LIBRARY = Library(
    "cv2",
    _why_unfit,
    _make_patches,
    owners=lambda: [sys.modules["cv2"]],
    serves_cache_alone=True,
    has_aliases=True,
)
