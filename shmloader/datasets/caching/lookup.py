"""Finds a sample's record in a cache, and chooses how the sample is loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...imaging.jpeg import EntryPoints
from ...memory.cache import Cache, key_of
from ...memory.disk_cache import BLOCK
from ..readers import ByteReader, FileReader
from ..source import ImageSource, SampleSource
from .reader import CachingReader
from .records import PixelRecords

_NO_ENTRY_POINTS = EntryPoints()


class Lookup(NamedTuple):
    """How to load a sample: call `load(index, data)`. None stands for the usual way."""

    load: Callable[[int, Any], Any] | None
    data: Any
    is_hit: bool = False


Uncached = tuple[memoryview, EntryPoints]  # a sample's bytes, and its entry points


class SampleCaching:
    """The interface between a source and a cache. This base class keeps no samples."""

    keeps_samples = False

    def __init__(self, source: SampleSource) -> None:
        self._source = source
        # What the reader threads call, if the source decodes bytes.
        self.reader = source.reader if isinstance(source.reader, ByteReader) else None

    def look_up(self, index: int, data: Any) -> Lookup:
        """`data` is what `reader` returned, or None if the sample has not been read."""
        return Lookup(None, self._read(index, data))

    def uncached(self, index: int, data: memoryview) -> Uncached | None:
        """Return what is needed to load a sample without `look_up`, or None if it needs that.

        It does if the cache has its record, or wants one. `data` is what `reader` returned.
        """
        return data, _NO_ENTRY_POINTS

    def _read(self, index: int, data: Any) -> Any:
        return self.reader.read(index) if data is None and self.reader else data


class _ByFile(SampleCaching):
    """The key comes from the file's identity, or else from its bytes."""

    def __init__(self, source: SampleSource, cache: Cache) -> None:
        super().__init__(source)
        self._cache = cache
        self._records = None
        self._reserved = 0  # the bytes that pixels must leave for remote files
        if isinstance(source, ImageSource):
            self._records, self.keeps_samples = PixelRecords(source, cache, self._has_room), True
        if isinstance(source.reader, FileReader):
            recipe = self._records.recipe if self._records else None
            self.reader = CachingReader(source.reader, cache, recipe)

    def look_up(self, index: int, data: Any) -> Lookup:
        key, data = None, self._read(index, data)
        if isinstance(reader := self.reader, CachingReader):
            key, data = reader.unpack(data)
            if key is not None and not data:  # the reader has seen its record
                if self._records and (stored := self._cache.get(key)) is not None:
                    return Lookup(self._records.decode_stored, stored, is_hit=True)
                key, data = reader.unpack(reader.read(index, always=True))
            if reader.is_remote:
                each = (self._source.mean_bytes or len(data)) + BLOCK  # for rounding
                self._reserved = int(self._source.size * each)
        if not self._records:
            return Lookup(None, data)
        if key is None:
            key = key_of(self._records.recipe(index), "bytes", data)
        if (stored := self._cache.get(key)) is not None:
            return Lookup(self._records.decode_stored, stored, is_hit=True)
        return Lookup(functools.partial(self._records.decode_and_store, key), data)

    def uncached(self, index: int, data: memoryview) -> Uncached | None:
        if not (self._records and isinstance(self.reader, CachingReader)):
            return None
        key, data = self.reader.unpack(data)
        entry_points = self._records.entry_points(key) if key and data else None
        return entry_points and (data, entry_points)

    def _has_room(self, length: int) -> bool:
        """Remote files come first. They are smaller than their pixels, and slower to get."""
        cache = self._cache
        leaves_enough = not self._reserved or cache.used + length + self._reserved <= cache.budget
        return leaves_enough and cache.has_room(length)


def caching_for(source: SampleSource, cache: Cache | None) -> SampleCaching:
    if cache is None or not isinstance(source.reader, ByteReader):
        return SampleCaching(source)
    return _ByFile(source, cache)
