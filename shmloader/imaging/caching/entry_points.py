"""Keeps the entry points of JPEG files in a cache, and keeps room for them free of pixels."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...memory.cache import Cache
from ..jpeg import EntryPoints

HasRoom = Callable[[int], bool]

RECORD_BYTES = 4000  # the most that one takes, with the cache's own bytes
_SMALL_PIXELS = 16 * RECORD_BYTES  # below that, pixels save about as much time for each byte
_ENOUGH_FOR_A_MEAN = 8  # images
_ENOUGH_UNSTORED = 32  # samples in a row; with that many, few records are still missing


class EntryPointCache:
    """Divides a cache between the pixels and the entry points of a dataset with `size` samples.

    For each byte, entry points save far more time than pixels. So pixels must leave room for the
    entry points of all samples that have no pixels yet. That room shrinks to nothing as the last
    pixels go in, so a dataset whose pixels fit is kept whole. It is also given up while no new
    records come, as when this rank sees only a part of the dataset, or the files are progressive.
    """

    def __init__(self, cache: Cache, size: int, has_room: HasRoom | None = None) -> None:
        self._cache, self._size, self._has_room = cache, size, has_room or cache.has_room
        self._images = self._pixel_bytes = 0  # of all that this worker has offered
        self._has_jpegs = False
        self._unstored = 0  # the samples without pixels since this worker last stored a record

    def admits_pixels(self, length: int, *, is_jpeg: bool) -> bool:
        """Return whether to store a record of pixels with this length."""
        self._images += 1
        self._pixel_bytes += length
        self._has_jpegs |= is_jpeg
        fits = self._fits(length)
        self._unstored += not (fits or is_jpeg)  # `get` counts a JPEG
        return fits

    def replaces_pixels(self) -> bool:
        """Return whether a JPEG of the mean size would get entry points in place of its pixels."""
        if self._images < _ENOUGH_FOR_A_MEAN or not self._is_in_use():
            return False
        return not self._fits(self._pixel_bytes // self._images)

    def get(self, key: int) -> EntryPoints:
        """Return the record with this key or, if there is room for one, the way to store it."""
        if not self._is_in_use():
            return EntryPoints()
        self._unstored += 1
        if (record := self._cache.get(key)) is not None:
            return EntryPoints(bytes(record))  # a copy, because an image may outlive the cache
        if not self._has_room(RECORD_BYTES):
            return EntryPoints()
        return EntryPoints(store=functools.partial(self._store, key))

    def _store(self, key: int, record: bytes) -> None:
        self._unstored = 0
        self._cache.put(key, [record])

    def _is_in_use(self) -> bool:
        return self._has_jpegs and self._pixel_bytes >= _SMALL_PIXELS * self._images

    def _fits(self, length: int) -> bool:
        fits = self._has_room(length)
        if not (fits and self._is_in_use() and self._unstored < _ENOUGH_UNSTORED):
            return fits
        used = self._cache.used + length
        without_pixels = self._size - used * self._images / self._pixel_bytes
        return used + RECORD_BYTES * without_pixels <= self._cache.budget
