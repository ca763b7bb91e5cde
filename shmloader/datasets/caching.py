"""What `cache=` keeps of a sample."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import DatasetError
from ..imaging import engines
from ..imaging.planned import PlannedImage
from ..memory.cache import Cache
from ..transforms.compose import Compose, split_fixed, transform_image
from .source import ImageSource, SampleSource

_SHAPE = struct.Struct("=II")


class BytesCaching:
    """Caches what `read` returned, because a dataset's own `decode` may be random anywhere."""

    def __init__(self, source: SampleSource, cache: Cache) -> None:
        self._source = source
        self.cache = cache

    def decode_and_store(self, index: int, data: memoryview) -> Any:
        sample = self._source.decode(index, data)
        self.cache.put(index, [data])
        return sample

    def decode_stored(self, index: int, stored: memoryview) -> Any:
        return self._source.decode(index, stored)


class PixelCaching(BytesCaching):
    """Caches an image's pixels as they are after the leading steps that are not random."""

    _source: ImageSource

    def __init__(self, source: ImageSource, cache: Cache) -> None:
        super().__init__(source, cache)
        self._parts = {id(transform): split_fixed(transform) for transform in source.transforms}

    def decode_and_store(self, index: int, data: memoryview) -> Any:
        with engines.using(self._source.engine):
            fixed, rest = self._parts_of(index)
            image = fixed._apply(self._source.open_image(index, data))
            width, height = image.size
            fits = self.cache.has_room(_SHAPE.size + 3 * width * height)
            if fits and (pixels := image.undamaged_pixels()) is not None:
                self.cache.put(index, [_SHAPE.pack(height, width), pixels.data.cast("B")])
                image = PlannedImage.of_pixels(pixels)
            return transform_image(image, rest), self._source.label(index)

    def decode_stored(self, index: int, stored: memoryview) -> Any:
        pixels = np.ndarray((*_SHAPE.unpack_from(stored), 3), np.uint8, stored, _SHAPE.size)
        with engines.using(self._source.engine):
            _, rest = self._parts_of(index)
            return transform_image(PlannedImage.of_pixels(pixels), rest), self._source.label(index)

    def _parts_of(self, index: int) -> tuple[Compose, Compose]:
        if parts := self._parts.get(id(self._source.transform_of(index))):
            return parts
        raise DatasetError("the transform was replaced under running threads: call close() first")


def caching_for(source: SampleSource, cache: Cache) -> BytesCaching:
    if isinstance(source, ImageSource):
        return PixelCaching(source, cache)
    return BytesCaching(source, cache)
