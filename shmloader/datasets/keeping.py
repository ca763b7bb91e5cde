"""What the cache keeps of a sample, and how the sample is made from that."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import DatasetError
from ..imaging import engines
from ..imaging.picture import Picture
from ..memory.cache import Cache
from ..transforms import fixed
from ..transforms.compose import Compose, transform_picture
from .access import Access
from .index import LazyList

_SHAPE = struct.Struct("=II")


def keeper(access: Access, cache: Cache) -> Keeper:
    return (_PixelKeeper if access.engine else Keeper)(access, cache)


def signature(access: Access) -> object:
    """What was kept is of no use once this changes, as with progressive resizing."""
    transforms = access.dataset._transforms() if access.engine else []
    steps = [repr(fixed.split(transform)[0]) for transform in transforms]
    # Our own datasets' paths cannot change, but those looked up in torchvision's can.
    paths = access.source.paths if access.source else ()
    return len(access.dataset), steps, isinstance(paths, LazyList) and hash(tuple(paths))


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
        self._transforms = self._dataset._transforms()  # kept, so that their ids stay theirs
        self._parts = {id(steps): fixed.split(steps) for steps in self._transforms}

    def _parts_of(self, index: int) -> tuple[Compose, Compose]:
        if parts := self._parts.get(id(self._dataset._transform_of(index))):
            return parts
        raise DatasetError("the transform was replaced under running threads: call close() first")

    def decode_and_keep(self, index: int, data: memoryview) -> Any:
        with engines.using(self._dataset._engine):
            first, rest = self._parts_of(index)
            picture = first._apply(self._dataset._open(index, data))
            width, height = picture.size
            fits = self.cache.has_room(_SHAPE.size + 3 * width * height)
            if fits and (pixels := picture.undoubted_pixels()) is not None:
                self.cache.put(index, [_SHAPE.pack(height, width), pixels.data.cast("B")])
                picture = Picture.of_pixels(pixels)
            return transform_picture(picture, rest), self._dataset._label(index)

    def decode_kept(self, index: int, kept: memoryview) -> Any:
        pixels = np.ndarray((*_SHAPE.unpack_from(kept), 3), np.uint8, kept, _SHAPE.size)
        with engines.using(self._dataset._engine):
            _, rest = self._parts_of(index)
            return transform_picture(Picture.of_pixels(pixels), rest), self._dataset._label(index)
