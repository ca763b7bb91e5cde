"""What `cache=` keeps of a sample."""

from __future__ import annotations

import pickle
import struct
from typing import Any

import numpy as np
from PIL import Image

from ..errors import DatasetError
from ..imaging import engines
from ..imaging.encoded import Pixels
from ..imaging.planned import PlannedImage
from ..memory.cache import Cache
from ..transforms.compose import Compose, split_fixed, transform_image
from .source import ImageSource, SampleSource

_SHAPE = struct.Struct("=III")  # height, width, channels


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
    """Caches an image's pixels as they are after the leading steps that are not random.

    A record holds the shape, the pixels and, if a user's step may read it, the pickled metadata.
    """

    _source: ImageSource

    def __init__(self, source: ImageSource, cache: Cache) -> None:
        super().__init__(source, cache)
        self._parts = {id(transform): split_fixed(transform) for transform in source.transforms}
        self._keeps_metadata = source.needs_metadata

    def decode_and_store(self, index: int, data: memoryview) -> Any:
        with engines.using(self._source.engine):
            fixed, rest = self._parts_of(index)
            image = fixed._apply(self._source.open_image(index, data))
            return transform_image(self._store(index, image), rest), self._source.label(index)

    def decode_stored(self, index: int, stored: memoryview) -> Any:
        height, width, channels = _SHAPE.unpack_from(stored)
        shape = (height, width, channels) if channels > 1 else (height, width)
        pixels = np.ndarray(shape, np.uint8, stored, _SHAPE.size)
        with engines.using(self._source.engine):
            _, rest = self._parts_of(index)
            image = _image_of(pixels, stored[_SHAPE.size + pixels.size :])
            return transform_image(image, rest), self._source.label(index)

    def _store(self, index: int, image: PlannedImage) -> PlannedImage:
        """Store an image if that is possible. Returns an equal one, which may be decoded."""
        (width, height), channels = image.size, Image.getmodebands(image.mode)
        if not self.cache.has_room(_SHAPE.size + channels * width * height):
            return image
        try:
            metadata = pickle.dumps(image.info()) if self._keeps_metadata else b""
        except Exception:  # a plugin may put any object there
            return image
        if (pixels := image.undamaged_pixels()) is None:
            return image
        shape = _SHAPE.pack(height, width, channels)
        self.cache.put(index, [shape, pixels.data.cast("B"), metadata])
        return _image_of(pixels, metadata)

    def _parts_of(self, index: int) -> tuple[Compose, Compose]:
        if parts := self._parts.get(id(self._source.transform_of(index))):
            return parts
        raise DatasetError("the transform was replaced under running threads: call close() first")


def _image_of(pixels: Pixels, metadata: bytes | memoryview) -> PlannedImage:
    return PlannedImage.of_pixels(pixels, lambda: pickle.loads(metadata) if metadata else {})


def caching_for(source: SampleSource, cache: Cache) -> BytesCaching:
    if isinstance(source, ImageSource):
        return PixelCaching(source, cache)
    return BytesCaching(source, cache)
