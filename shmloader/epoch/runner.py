"""Starts a loader's epochs, and owns all that outlives one epoch."""

from __future__ import annotations

import weakref
from typing import Any

from .. import interrupts
from ..cache.owner import CacheOwner
from ..datasets.images import ImageList
from ..diagnostics.counters import EpochCounters
from ..errors import SampleError, ShmLoaderError
from ..event_loop import EventLoop
from ..options import Options
from ..stats import Stats
from .iterator import CLOSED, EpochConfig, EpochIterator, Prefetcher


class EpochRunner:
    """Each loader has one. It holds the persistent workers, the cache and the latest statistics."""

    def __init__(self) -> None:
        self.loop = EventLoop()  # for an async `read`, whose session is tied to one loop
        self.errors: list[SampleError] = []
        self.counters = EpochCounters(0, {})
        self.cache = CacheOwner()
        self.persistent = Prefetcher(self.cache)
        self._closes = 0
        # Not a WeakSet, whose callback is Python code and could swallow a Ctrl-C.
        self._iterators: list[weakref.ref[EpochIterator]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterators": []}  # they belong to the original loader

    def prepare(self, dataset: Any, options: Options) -> None:
        """Give a dataset the loader's `cache_dir` and `on_error`, before it lists its samples."""
        self.cache.open_shared(options, dataset)
        if isinstance(dataset, ImageList):
            dataset._use_policy(options.on_error)

    def show(self, parameters: dict[str, Any]) -> None:
        """Set the options that `stats()` shows before the first epoch."""
        self.counters = EpochCounters(0, parameters)

    def start(self, config: EpochConfig, parameters: dict[str, Any]) -> EpochIterator:
        """Start an epoch. `parameters` are the options as `stats()` is to show them."""
        counters = EpochCounters(config.progress.epoch, parameters, config.source.storage)
        is_persistent = config.options.persistent_workers and not config.inline
        prefetcher = self.persistent if is_persistent else Prefetcher(self.cache)
        self.cache.warn_if_unused(config.source, self.counters)
        self.cache.start_epoch(config.options)
        closes = self._closes  # another thread, or a signal handler, may call close() meanwhile
        try:
            iterator = EpochIterator(config, prefetcher, counters)
        except Exception:
            if self._closes != closes:
                raise ShmLoaderError(CLOSED) from None
            raise
        alive = [ref for ref in self._iterators if ref() is not None]
        self._iterators = [*alive, weakref.ref(iterator)]
        self.errors, self.counters = iterator.failures.errors, counters
        if self._closes != closes:
            iterator.abort()
        return iterator

    def errors_of(self, dataset: Any) -> list[SampleError]:
        """Return the errors of the files that a dataset has left out, and of the latest epoch."""
        damaged = dataset._damaged if isinstance(dataset, ImageList) else ()
        return [SampleError(str(error), -1, error.path) for error in damaged] + self.errors

    def stats(self) -> Stats:
        return self.counters.stats(len(self.errors))

    def close(self) -> None:
        """End all unfinished epochs, stop the workers and free the cache."""
        with interrupts.postponed():
            self._closes += 1
            try:
                for ref in self._iterators:
                    if (iterator := ref()) is not None:
                        iterator.abort()
            finally:  # abort() may warn, and the program may have turned warnings into errors
                self.persistent.close()
                self.cache.drop()
                self.loop.close()
