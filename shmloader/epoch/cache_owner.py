"""Decides which cache a loader has, and how long its contents live."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from .. import interrupts
from ..datasets.caching.records import records_for
from ..datasets.images import ImageList
from ..datasets.index import LazyList
from ..datasets.source import ImageSource, SampleSource
from ..errors import warn
from ..memory.cache import Cache
from ..memory.disk_cache import DiskCache
from ..memory.memory_cache import MemoryCache
from ..options import Options
from ..transforms.compose import split_fixed
from .recheck import SAMPLES, Recheck, holds_open_file

_BYTES_IN_A_BUCKET = 32 << 10  # of a cache whose keys are not indices
_MOST_BUCKETS = 1 << 24
_CLOCK_TICK = 0.01  # seconds by which the time of a file may lag


class CacheOwner:
    """Holds a loader's cache in the training process, where it outlives the workers."""

    def __init__(self) -> None:
        self._held: tuple[MemoryCache, object] | None = None
        self._shared: DiskCache | None = None
        self._in_use_since = time.time()
        self._has_started, self._may_evict = False, True
        self._recheck: Recheck | None = None  # while one runs
        self._rechecks, self._has_warned = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheOwner, ()  # a copy of a loader starts with an empty cache

    def open_shared(self, options: Options, dataset: Any = None) -> DiskCache | None:
        """Return the cache in `cache_dir`, if there is one, and offer it to the dataset."""
        if not self._shared and options.cache_dir and options.has_cache:
            self._shared = DiskCache(os.fspath(options.cache_dir), int(options.cache or 0))
        if self._shared and isinstance(dataset, ImageList):
            dataset._use_cache(self._shared)
            self._in_use_since = min(self._in_use_since, dataset._listed_at)
        return self._shared

    def start_epoch(self, options: Options) -> None:
        """Make room in a full shared cache, once an epoch has shown which records are in use.

        Evicting at each miss would be worse than never: in a shuffled set that does not fit, most
        records would be gone before their next turn.
        """
        if not (shared := self.open_shared(options)):
            return
        if not self._has_started:
            self._has_started = True
            shared.forget_refusals()
        elif self._may_evict:
            self._may_evict = shared.evict(unused_since=self._in_use_since - _CLOCK_TICK)

    def recheck(
        self, source: SampleSource, options: Options, stop_workers: Callable[[], None]
    ) -> None:
        """Start afresh if a user's `read` no longer gives what the cache in memory has kept.

        Persistent workers are then stopped, because they have the old cache and batches from it.
        """
        if not (digests := self._some_digests(source)):
            return
        if not options.in_threads and holds_open_file(source.dataset):
            stop_workers()  # the new workers would move the offset under their reads
        recheck = None
        try:
            with interrupts.postponed():
                recheck = self._recheck = Recheck(source, options, digests)
            finding = recheck.finding()
        finally:
            self._recheck = None
            if recheck:
                recheck.close()
        if finding is None:
            return
        stop_workers()
        self._held = None  # not closed, because an unfinished epoch may still use it
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The cache starts afresh, because {type(source.dataset).__name__}.read() "
                f"{finding}. It finds a sample by its index, and checks only {SAMPLES} in each "
                "epoch. If an index may change its meaning, use cache_dir=, or weights= to draw "
                "samples."
            )

    def _some_digests(self, source: SampleSource) -> dict[int, int]:
        """Choose cached samples that a user's `read` gave, and return the digest of each."""
        if not (held := self._held) or not source.reads_separately or source.direct_files:
            return {}
        cache, signature = held
        if signature != (os.getpid(), _signature(source)):
            return {}
        self._rechecks += 1
        records = records_for(source, cache)
        indices = cache.some_indices(source.size, SAMPLES, self._rechecks)
        return {i: records.digest(stored) for i in indices if (stored := cache.get(i)) is not None}

    def cache_for(self, source: SampleSource, options: Options) -> Cache | None:
        """Return the cache. One in memory is new if the source has changed since the last call."""
        if options.cache_dir or not options.cache:
            return self.open_shared(options)
        budget = int(options.cache)
        # A fork needs its own, because its parent may empty the inherited one at any moment.
        signature = os.getpid(), source.reads_separately and _signature(source)
        if not self._held or self._held[1] != signature:
            by_content = min(budget // _BYTES_IN_A_BUCKET, _MOST_BUCKETS)
            # A sample's record has its index as the key. Its entry points come `size` after that.
            buckets = 2 * source.size if source.reads_separately else by_content
            with interrupts.postponed():
                self._held = None  # not closed, because an unfinished epoch may still use it
                self._held = MemoryCache(buckets, budget), signature
        return self._held[0]

    def drop(self) -> None:
        """Free a cache in memory. The workers that use it must have stopped."""
        if recheck := self._recheck:  # another thread, or a signal handler, is closing the loader
            recheck.close()
        held, self._held = self._held, None
        if held:
            held[0].close()


def _signature(source: SampleSource) -> object:
    """Return a value that changes when the cached data is out of date, as after a new Resize."""
    transforms = source.transforms if isinstance(source, ImageSource) else []
    steps = [repr(split_fixed(transform)[0]) for transform in transforms]
    metadata = isinstance(source, ImageSource) and source.needs_metadata
    # Our own datasets' paths cannot change, but those that are looked up in torchvision's can.
    paths = source.file_table.paths if source.file_table else ()
    return source.size, steps, metadata, isinstance(paths, LazyList) and hash(tuple(paths))
