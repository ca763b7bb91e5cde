"""Keeps decoded arrays in a cache. A record is a header's length, that header in JSON, and data."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...memory.cache import Cache
from .entry_points import EntryPointCache

_LENGTH_BYTES = 4


class Record(NamedTuple):
    """An array that belongs to the caller, and any numbers that its decoder gave with it."""

    array: NDArray[Any]
    numbers: Sequence[int] = ()


class DecodeCache:
    """One thread's access to a cache. `misses` counts the decodes that it could not save."""

    def __init__(self, cache: Cache, samples: int = 0) -> None:
        """`samples` is the length of the dataset, if it has one."""
        self._cache, self.entry_points = cache, EntryPointCache(cache, samples)
        self.hits = self.misses = 0

    def get(self, key: int) -> Record | None:
        if (stored := self._cache.get(key)) is None:
            return None
        start = _LENGTH_BYTES + int.from_bytes(stored[:_LENGTH_BYTES], "little")
        dtype, shape, numbers = json.loads(bytes(stored[_LENGTH_BYTES:start]))
        self.hits += 1
        # Even pixels that nobody changes are copied, because an image may outlive the cache.
        return Record(np.frombuffer(stored[start:], dtype).reshape(shape).copy(), numbers)

    def offer(
        self, key: int, size: int, make: Callable[[], Record | None], *, is_jpeg: bool = False
    ) -> Record | None:
        """Store and return what `make` gives. It is called only if there is room for `size`."""
        if not self.entry_points.admits_pixels(size, is_jpeg=is_jpeg):
            self.misses += 1
            return None
        if (record := make()) is None:
            return None
        self.misses += 1
        array = np.ascontiguousarray(record.array)
        header = json.dumps([array.dtype.str, array.shape, record.numbers]).encode()
        length = len(header).to_bytes(_LENGTH_BYTES, "little")
        self._cache.put(key, [length, header, array.reshape(-1).view(np.uint8).data])
        return Record(array, record.numbers)

    def take_share(self, samples: int) -> int:
        """Return how many of these samples count as hits, and reset the counts.

        A sample may decode several images, and a dataset may load a whole batch in one call.
        """
        hits, decodes = self.hits, self.hits + self.misses
        self.hits = self.misses = 0
        return hits and samples * hits // decodes


# The cache of the sample that this thread is loading. Without one, no hook acts.
current: ContextVar[DecodeCache | None] = ContextVar("decode_cache", default=None)
