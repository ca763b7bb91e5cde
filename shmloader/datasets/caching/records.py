"""What a cache keeps of a sample."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from PIL import Image

from ...errors import DatasetError
from ...imaging import engines, metadata, settings
from ...imaging.caching.entry_points import EntryPointCache, HasRoom
from ...imaging.encoded import Pixels
from ...imaging.jpeg import EntryPoints
from ...imaging.pillow import Data
from ...imaging.planned import PlannedImage
from ...memory.cache import Cache
from ...transforms.compose import Compose, split_fixed, transform_image
from ..source import ImageSource

_HEADER = struct.Struct("=IIII")  # height, width, channels, and the length of the label's bytes


class PixelRecords:
    """Keeps an image's pixels as they are after the leading steps that are not random.

    A record holds a header, the pixels, any bytes of the label and, if a user's step may read it,
    the metadata. A JPEG whose pixels find no room gets a record of its entry points instead.
    """

    def __init__(self, source: ImageSource, cache: Cache, has_room: HasRoom) -> None:
        self._source, self._cache = source, cache
        self._entry_points = EntryPointCache(cache, source.size, has_room)
        self._keeps_metadata = source.needs_metadata
        shared = source.recipe, self._keeps_metadata, settings.fingerprint()
        self._parts = {
            id(transform): (fixed, rest, repr((fixed, shared)))
            for transform in source.transforms
            for fixed, rest in [split_fixed(transform)]
        }

    def recipe(self, index: int) -> str:
        """Return text that covers all that decides a sample's record, other than its file."""
        return self._parts_of(index)[2]

    def decode_and_store(self, key: int, index: int, data: memoryview) -> Any:
        file, label = self._source.split(index, data)
        with engines.using(self._source.engine):
            fixed, rest, _ = self._parts_of(index)
            image = fixed._apply(self._source.open_image(index, file))
            image = self._store(key, image, label)
            return transform_image(image, rest), self._source.label(index, label)

    def entry_points(self, key: int) -> EntryPoints | None:
        """Return a sample's entry points, or None if it has a record or may yet get one."""
        if self._entry_points.replaces_pixels() and key not in self._cache:
            return self._entry_points_of(key)
        return None

    def decode_stored(self, index: int, stored: memoryview) -> Any:
        height, width, channels, label_bytes = _HEADER.unpack_from(stored)
        shape = (height, width, channels) if channels > 1 else (height, width)
        pixels = np.ndarray(shape, np.uint8, stored, _HEADER.size)
        tail = stored[_HEADER.size + pixels.size :]
        with engines.using(self._source.engine):
            image = transform_image(_image_of(pixels, tail[label_bytes:]), self._parts_of(index)[1])
            return image, self._source.label(index, tail[:label_bytes])

    def _store(self, key: int, image: PlannedImage, label: Data) -> PlannedImage:
        """Store an image if that is possible. Returns an equal one, which may be decoded."""
        (width, height), channels = image.size, Image.getmodebands(image.mode)
        length = _HEADER.size + channels * width * height + len(label)
        if not self._entry_points.admits_pixels(length, is_jpeg=image.jpeg is not None):
            if image.jpeg:
                image.jpeg.entry_points = self._entry_points_of(key)
            return image
        try:
            info = metadata.dumps(image.info()) if self._keeps_metadata else b""
        except Exception:  # a plugin may put any object there
            return image
        if (pixels := image.undamaged_pixels()) is None:
            return image
        header = _HEADER.pack(height, width, channels, len(label))
        self._cache.put(key, [header, pixels.data.cast("B"), bytes(label), info])
        return _image_of(pixels, info)

    def _entry_points_of(self, key: int) -> EntryPoints:
        return self._entry_points.get(key ^ 1)

    def _parts_of(self, index: int) -> tuple[Compose, Compose, str]:
        if parts := self._parts.get(id(self._source.transform_of(index))):
            return parts
        raise DatasetError("the transform was replaced under running threads: call close() first")


def _image_of(pixels: Pixels, info: bytes | memoryview) -> PlannedImage:
    return PlannedImage.of_pixels(pixels, lambda: metadata.loads(info) if info else {})
