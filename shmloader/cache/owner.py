"""Decides which cache a loader has, and how long its contents live."""

from __future__ import annotations

import os
import time
from typing import Any

from .. import interrupts
from ..datasets.images import ImageList
from ..datasets.source import ImageSource, SampleSource, SplitSource
from ..diagnostics.counters import EpochCounters
from ..errors import warn
from ..options import Options
from ..transforms.compose import split_fixed
from .disk import DiskCache
from .memory import MemoryCache
from .store import Cache

_BYTES_IN_A_BUCKET = 32 << 10
_MOST_BUCKETS = 1 << 24
_CLOCK_TICK = 0.01  # seconds by which the time of a file may lag


class CacheOwner:
    """Holds a loader's cache in the training process, where it outlives the workers."""

    def __init__(self) -> None:
        self._held: tuple[MemoryCache, object] | None = None
        self._shared: DiskCache | None = None
        self._in_use_since = time.time()
        self._has_started, self._may_evict = False, True
        self._has_warned = False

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

    def warn_if_unused(self, source: SampleSource, latest: EpochCounters) -> None:
        """Warn once if a user's code has given the cache nothing to keep in the latest epoch."""
        cache = self._shared or (self._held[0] if self._held else None)
        if self._has_warned or isinstance(source, ImageSource) or not latest.has_images:
            return
        if cache and not cache.used and cache.has_room(0):
            self._has_warned = True
            warn(
                "The cache has kept nothing, so it saves no time. It keeps only the images that "
                "your dataset decodes with Pillow, OpenCV, torchvision.io, torchcodec or "
                "shmloader.decode_image."
            )

    def cache_for(self, source: SampleSource, options: Options) -> Cache | None:
        """Return the cache. One in memory is new if the source has changed since the last call."""
        if options.cache_dir or not options.cache:
            return self.open_shared(options)
        budget = int(options.cache)
        # A fork needs its own, because its parent may empty the inherited one at any moment.
        signature = os.getpid(), isinstance(source, SplitSource) and _signature(source)
        if not self._held or self._held[1] != signature:
            by_budget = min(budget // _BYTES_IN_A_BUCKET, _MOST_BUCKETS)
            buckets = 2 * source.size if isinstance(source, ImageSource) else by_budget
            with interrupts.postponed():
                self._held = None  # not closed, because an unfinished epoch may still use it
                self._held = MemoryCache(buckets, budget), signature
        return self._held[0]

    def drop(self) -> None:
        """Free a cache in memory. The workers that use it must have stopped."""
        held, self._held = self._held, None
        if held:
            held[0].close()


def _signature(source: SampleSource) -> object:
    """Return a value that changes when no record can be of use any more, as after a new Resize."""
    transforms = source.transforms if isinstance(source, ImageSource) else []
    steps = [repr(split_fixed(transform)[0]) for transform in transforms]
    metadata = isinstance(source, ImageSource) and source.needs_metadata
    return source.size, steps, metadata
