"""Caches the JPEG and PNG files that the native engine decodes."""

from __future__ import annotations

from collections.abc import Callable

import PIL

from ...diagnostics import decodes
from ...memory.cache import key_of
from ..encoded import Encoded, Pixels
from ..jpeg import Jpeg
from ..pillow import Data
from ..plan import Box
from .store import Record, current


def pixels_of(
    data: Data,
    layout: object,
    size: int,
    decode: Callable[[], Pixels | None],
    jpeg: Jpeg | None = None,
) -> Pixels | None:
    """Return all of a file's pixels, from the cache or from `decode`. They take `size` bytes.

    Returns None, having decoded nothing, if they cannot be cached. It also does if `decode` does.
    `jpeg` then gets its entry points. The engine declines any file whose pixels could depend on
    Pillow's settings.
    """
    if not (cache := current.get()):
        return None
    if record := cache.get(key := key_of(f"native {PIL.__version__} {layout}", memoryview(data))):
        decodes.note_cached()
        return record.array

    def make() -> Record | None:
        return None if (pixels := decode()) is None else Record(pixels)

    if record := cache.offer(key, size, make, is_jpeg=jpeg is not None):
        return record.array
    if jpeg:
        jpeg.entry_points = cache.entry_points.get(key ^ 1)
    return None


def whole(file: Encoded, channels: int = 3) -> Pixels | None:
    """Return what `pixels_of` does for a file. A grey one needs only one channel."""

    def decode() -> Pixels | None:
        pixels = file.region((0, 0, file.width, file.height))
        return None if pixels is None else pixels[..., :channels]

    jpeg = file if isinstance(file, Jpeg) else None
    return pixels_of(file.data, channels, channels * file.width * file.height, decode, jpeg)


def decoded(file: Encoded) -> Encoded:
    """Return an equal file, whose pixels are in memory if they can be cached."""
    return file if (pixels := whole(file)) is None else _DecodedFile(file, pixels)


class _DecodedFile(Encoded):
    def __init__(self, file: Encoded, pixels: Pixels) -> None:
        super().__init__(file.data, file.width, file.height, file.orientation)
        self.has_transparency, self._file, self._pixels = file.has_transparency, file, pixels

    def info(self) -> dict[object, object]:
        return self._file.info()

    def region(self, box: Box) -> Pixels:
        left, top, right, bottom = box
        return self._pixels[top:bottom, left:right]
