"""What the cache keeps of a sample, and how the sample is made from that."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..imaging import engines
from ..imaging.picture import Picture
from ..memory.cache import Cache
from ..transforms import fixed
from ..transforms.compose import transform_picture
from .access import Access

_SHAPE = struct.Struct("=II")


def keeper(access: Access, cache: Cache) -> Keeper:
    return (_PixelKeeper if access.engine else Keeper)(access, cache)


def signature(access: Access) -> object:
    """What was kept is of no use once this changes, as with progressive resizing."""
    steps = repr(fixed.split(access.dataset.transform)[0]) if access.engine else None
    return len(access.dataset), steps


class Keeper:
    """Keeps what `read` gave, since a dataset's own `decode` may be random anywhere."""

    def __init__(self, access: Access, cache: Cache) -> None:
        self._access = access
        self.cache = cache

    def decode_and_keep(self, index: int, data: memoryview) -> Any:
        sample = self._access.decode(index, data)
        self.cache.put(index, [data])
        return sample

    def decode_kept(self, index: int, kept: memoryview) -> Any:
        return self._access.decode(index, kept)


class _PixelKeeper(Keeper):
    def __init__(self, access: Access, cache: Cache) -> None:
        super().__init__(access, cache)
        self._dataset = access.dataset
        self._fixed, self._rest = fixed.split(access.dataset.transform)

    def decode_and_keep(self, index: int, data: memoryview) -> Any:
        with engines.using(self._dataset._engine):
            picture = self._fixed._apply(self._dataset._open(data))
            width, height = picture.size
            fits = self.cache.has_room(_SHAPE.size + 3 * width * height)
            if fits and (pixels := picture.undoubted_pixels()) is not None:
                self.cache.put(index, [_SHAPE.pack(height, width), pixels.data.cast("B")])
                picture = Picture.of_pixels(pixels)
            return transform_picture(picture, self._rest), self._dataset._label(index)

    def decode_kept(self, index: int, kept: memoryview) -> Any:
        pixels = np.ndarray((*_SHAPE.unpack_from(kept), 3), np.uint8, kept, _SHAPE.size)
        with engines.using(self._dataset._engine):
            picture = Picture.of_pixels(pixels)
            return transform_picture(picture, self._rest), self._dataset._label(index)
