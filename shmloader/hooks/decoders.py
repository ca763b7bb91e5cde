"""Answers a call of another library's image decoder: from the cache, natively, or by the library.

The native decoders take only plain files (see `imaging/plain_files.py`). So the library itself
turns images, handles damage, and gives all errors and warnings.
"""

from __future__ import annotations

import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..cache.pixels import Record, current_cache
from ..cache.store import key_of
from ..diagnostics import decodes, timing
from ..imaging import context, plain_files
from ..imaging.pillow import Data

FORMATS = {plain_files.JPEG_START: "JPEG", plain_files.PNG_START: "PNG"}  # by the first bytes
AS_STORED = 0  # as a number of channels


class Request(NamedTuple):
    """What a call's flags ask for, if the native decoders can give it."""

    channels: int  # 1, 3 or AS_STORED
    applies_orientation: bool
    is_bgr: bool = False
    formats: tuple[str, ...] = ("JPEG", "PNG")


class _TinyFiles:
    """Notices a dataset of tiny files, where a look at each file costs more than it can save."""

    MOST_BYTES, MOST_PIXELS = 4096, 100 * 100
    ENOUGH = 32  # in a row
    SKIPPED = 255  # calls, before the next look

    def __init__(self) -> None:
        self.to_skip = self._in_a_row = 0

    def note(self, length: int, size: tuple[int, int]) -> None:
        is_tiny = length <= self.MOST_BYTES and size[0] * size[1] <= self.MOST_PIXELS
        self._in_a_row = self._in_a_row + 1 if is_tiny else 0
        self.to_skip = self.SKIPPED if self._in_a_row >= self.ENOUGH else 0


_tiny_files = _TinyFiles()


def steps_aside() -> bool:
    """Return whether a hook should call the library at once, with no look at the arguments."""
    if current_cache():
        return False
    if not context.lazy_images():
        return True
    if _tiny_files.to_skip <= 0:
        return False
    _tiny_files.to_skip -= 1
    decodes.note_pillow()
    return True


class Decoder(ABC):
    """A library's decoder with one set of flags. A subclass knows the library's kind of array."""

    def __init__(self, recipe: str, request: Request | None) -> None:
        """`recipe` has all that decides the pixels beside the file, such as the version."""
        self._recipe, self._request = recipe, request
        self.agrees = functools.cache(self._compare)

    @abstractmethod
    def decode_by_library(self, data: bytes) -> Any:
        """Return what the library makes of a file."""

    @abstractmethod
    def empty(self, height: int, width: int, channels: int) -> tuple[Any, Any]:
        """Return a result as the library lays it out, and its memory as a buffer."""

    @abstractmethod
    def record_of(self, result: Any) -> Record | None:
        """Return a record that uses the result's memory, or None if it cannot be kept."""

    @abstractmethod
    def result_of(self, record: Record) -> Any:
        """Return a result with memory of its own."""

    @abstractmethod
    def size_of(self, result: Any) -> tuple[int, int]:
        """Return the width and the height."""

    @timing.timed(timing.DECODING)
    def answer(self, read: Callable[[], Data | None], call_library: Callable[[], Any]) -> Any:
        """Return `call_library()`. `read` gives the file that it would decode, if that is sure."""
        cache, is_native = current_cache(), context.lazy_images() is not None
        data = read() if cache or (is_native and self._request) else None
        key = key_of(self._recipe, memoryview(data)) if cache and data else None
        if cache and key and (record := cache.get(key)):
            return self.result_of(record)
        result = self._decode_natively(data) if data and is_native else None
        if result is not None:
            decodes.note_native()
        else:
            result = call_library()
            if result is None:
                return None
            if is_native:
                decodes.note_pillow()
        size = self.size_of(result)
        _tiny_files.note(len(data or b""), size)
        if data and (format := FORMATS.get(bytes(data[:3]))):
            timing.note_file(format, size)
        if cache and key and (made := self.record_of(result)):

            def if_unchanged() -> Record | None:
                is_same = key_of(self._recipe, memoryview(read() or b"")) == key
                return made if is_same else None

            cache.offer(key, made.array.nbytes, if_unchanged)
        return result

    def _decode_natively(self, data: Data) -> Any:
        request = self._request
        file = request and plain_files.recognise(data, request.applies_orientation)
        if not file or not self.agrees(file.format, file.channels):
            return None
        return self._decode(file)

    def _decode(self, file: plain_files.PlainFile | None) -> Any:
        request = self._request
        if not file or not request or file.format not in request.formats:
            return None
        channels = request.channels or file.channels
        if channels not in (3, file.channels):  # each library makes grey in its own way
            return None
        result, memory = self.empty(file.height, file.width, channels)
        return result if file.decode(memory, channels, request.is_bgr) else None

    def _compare(self, format: str, channels: int) -> bool:
        """Return whether both decode such files alike. A build with another libjpeg does not."""
        try:
            for data in _samples(format, channels):
                ours = self._decode(plain_files.recognise(data, applies_orientation=False))
                if ours is None or self._facts(ours) != self._facts(self.decode_by_library(data)):
                    return False
        except Exception:  # as when the library was built without this format
            return False
        return True

    def _facts(self, result: Any) -> object:
        record = self.record_of(result)
        assert record
        return type(result), record.array.shape, record.array.tobytes(), record.info


def explain(library: str, jpeg: Decoder, png: Decoder) -> str:
    """Return a library's line in `explain()`."""
    formats = [name for name, each in (("JPEG", jpeg), ("PNG", png)) if each.agrees(name, 3)]
    if not formats:
        return f"{library}: runs as it is, since the native decoders do not match its own."
    return f"{library}: ordinary {' and '.join(formats)} files are decoded natively."


@functools.cache
def _samples(format: str, channels: int) -> list[bytes]:
    """Return small files of noise. Colour JPEGs come with each kind of chroma."""
    mode, size = {1: "L", 3: "RGB", 4: "RGBA"}[channels], (37, 35)
    noise = np.arange(size[0] * size[1] * channels, dtype=np.int64) ** 3 % 65521
    files = []
    with context.changed(is_native=False, cache=None):
        image = Image.frombytes(mode, size, noise.astype(np.uint8).tobytes())
        for subsampling in range(3 if (format, channels) == ("JPEG", 3) else 1):
            file = io.BytesIO()
            image.save(file, format, quality=95, subsampling=subsampling)
            files.append(file.getvalue())
    return files
