"""Serves a source's samples from a cache: it finds each sample's key, and says what is kept."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from ..datasets.readers import FileReader
from ..datasets.source import ImageSource, SampleSource
from ..errors import DatasetError
from ..imaging import context, settings
from ..imaging.jpeg import EntryPoints
from ..imaging.planned import PlannedImage
from ..transforms.compose import Compose, split_fixed, transform_image
from . import metadata
from .disk import BLOCK
from .pixels import PixelCache, Record
from .reader import CachingReader
from .store import Cache, key_of

Load = Callable[[int, Any], Any]  # it takes a sample's index and its data


class _Steps(NamedTuple):
    """A transform, cut where the cache keeps the image."""

    fixed: Compose
    rest: Compose
    recipe: str  # it covers all that decides a sample's record, other than its file


class SampleCache:
    """The cache of a source that runs a user's code. It keeps only the bytes of remote files.

    That code may do anything, so the hooks put what it decodes into `pixels` instead.
    """

    def __init__(self, source: SampleSource, store: Cache) -> None:
        self._source = source
        self.reader = source.reader  # what the reader threads call
        if isinstance(source.reader, FileReader):
            self.reader = CachingReader(source.reader, store, self._recipe)
        self._store = store

    @functools.cached_property
    def pixels(self) -> PixelCache:
        try:
            size = len(self._source.dataset)
        except Exception:  # a stream may have no length, and may say so in any way
            size = 0
        return PixelCache(self._store, size)

    def look_up(self, index: int, data: Any) -> tuple[Load, Any]:
        """Given what `reader` returned, return how to load the sample, and the data for that."""
        return self._source.decode, self._unpacked(data)[1]

    def uncached(self, data: memoryview) -> tuple[memoryview, EntryPoints] | None:
        """Return what a native run needs, or None if the cache has the sample or wants it."""
        return None

    def _recipe(self, index: int) -> str | None:
        return None

    def _unpacked(self, data: Any) -> tuple[int | None, Any]:
        """Return the key that the reader has found, if any, and the file's bytes."""
        return self.reader.unpack(data) if isinstance(self.reader, CachingReader) else (None, data)


class ImageCache(SampleCache):
    """Keeps each image as it is after the leading steps that are not random.

    The key comes from the file's identity, or else from its bytes.
    """

    _source: ImageSource

    def __init__(self, source: ImageSource, store: Cache) -> None:
        super().__init__(source, store)
        self._keeps_metadata = source.needs_metadata
        shared = source.recipe, self._keeps_metadata, settings.fingerprint()
        self._steps = {
            id(transform): _Steps(fixed, rest, repr((fixed, shared)))
            for transform in source.transforms
            for fixed, rest in [split_fixed(transform)]
        }

    def look_up(self, index: int, data: Any) -> tuple[Load, Any]:
        (key, data), reader = self._unpacked(data), self.reader
        if isinstance(reader, CachingReader):
            if key is not None and not data:  # the reader has seen its record
                if record := self.pixels.get(key):
                    return self._finish, record
                key, data = reader.unpack(reader.read(index, always=True))
            if reader.is_remote:
                each = (self._source.mean_bytes or len(data)) + BLOCK  # for rounding
                self.pixels.reserved = int(self._source.size * each)
        key = key or key_of(self._recipe(index), "bytes", data)
        if record := self.pixels.get(key):
            return self._finish, record
        return functools.partial(self._decode_and_store, key), data

    def uncached(self, data: memoryview) -> tuple[memoryview, EntryPoints] | None:
        key, data = self._unpacked(data)
        entry_points = self.pixels.entry_points_for(key) if key and data else None
        return entry_points and (data, entry_points)

    def _decode_and_store(self, key: int, index: int, data: memoryview) -> Any:
        def make_record() -> Record | None:
            try:
                info = metadata.dumps(image.info()) if self._keeps_metadata else b""
            except Exception:  # a plugin may put any object there
                return None
            pixels = image.undamaged_pixels()
            return None if pixels is None else Record(pixels, info, label)

        source, steps = self._source, self._steps_of(index)
        file, label = source.split(index, data)
        with context.using(source.engine):
            image = steps.fixed._apply(source.open_image(index, file))
            length = Image.getmodebands(image.mode) * image.size[0] * image.size[1] + len(label)
            if record := self.pixels.offer(key, length, make_record, image.source):
                return self._finish(index, record)
            return transform_image(image, steps.rest), source.label(index, label)

    def _finish(self, index: int, record: Record) -> Any:
        """Run the remaining steps on a record's image."""
        with context.using(self._source.engine):
            image = PlannedImage.of_pixels(record.array, lambda: metadata.loads(record.info))
            result = transform_image(image, self._steps_of(index).rest)
            return result, self._source.label(index, record.label)

    def _recipe(self, index: int) -> str:
        return self._steps_of(index).recipe

    def _steps_of(self, index: int) -> _Steps:
        if steps := self._steps.get(id(self._source.transform_of(index))):
            return steps
        raise DatasetError("the transform was replaced under running threads: call close() first")


def cache_of(source: SampleSource, store: Cache | None) -> SampleCache | None:
    if store is None:
        return None
    if isinstance(source, ImageSource):
        return ImageCache(source, store)
    return SampleCache(source, store)
