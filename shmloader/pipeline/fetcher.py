"""Loads one sample, with its own seed and through the cache. Both pipelines use it."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..batch.formats import BatchFormat
from ..datasets.caching.lookup import caching_for
from ..datasets.source import SampleSource
from ..imaging.lazy import hooks as lazy
from ..memory.cache import Cache
from ..options import Options
from ..rng.generators import UserGenerators
from ..rng.reseeding import warn_if_steps_miss_reseeding
from ..rng.seeds import sample_seed, set_sample_seed


class Fetcher:
    """Seeds the generators for a task, and then runs the dataset's code for it."""

    def __init__(
        self,
        source: SampleSource,
        batch_format: BatchFormat,
        options: Options,
        cache: Cache | None = None,
    ) -> None:
        self.cache_hits = 0
        self._source, self._seed = source, options.seed
        calls_pillow = source.runs_user_code or source.steps_call_pillow
        self._is_lazy = options.native and calls_pillow and source.engine != "pillow"
        # The format decides what a task is: one sample of the source, or a collated batch.
        self._load = functools.partial(batch_format.load, source)
        self._caching = caching_for(source, cache)
        # Threads share a user's generators with each other and with the training loop.
        seeds_user_code = (
            source.runs_user_code and not options.in_threads and not source.is_stateful
        )
        self._generators = UserGenerators((source, batch_format)) if seeds_user_code else None
        if source.runs_user_code:
            warn_if_steps_miss_reseeding(source.dataset)

    def fetch(self, epoch: int, place: int, index: int, data: Any = None) -> Any:
        """Return the task's value. `data` is its bytes if they were read already, or its keys."""
        found = self._caching.look_up(index, data)
        load, data = found.load or self._load, found.data
        self.cache_hits += found.is_hit
        seed = sample_seed(self._seed, epoch, place, index)
        while True:
            # Beside a user's code, the built-in steps draw from the global `random`, as they do
            # outside a loader. Reseeding it then crops an image and its mask alike.
            if self._generators:
                self._generators.seed(seed)
            elif not self._source.is_stateful:
                set_sample_seed(seed)
            try:
                value = lazy.call(load, index, data) if self._is_lazy else load(index, data)
            finally:
                set_sample_seed(None)
            # A sample that made a generator or imported torch drew unseeded numbers, so redo it.
            if not (self._generators and self._generators.notice_new()):
                return value

    def hooks(self) -> AbstractContextManager[None]:
        """Call `fetch` within this block, so that Pillow's images are lazy."""
        return lazy.installed(exact=self._source.is_exact) if self._is_lazy else nullcontext()

    def generators_restored(self) -> AbstractContextManager[None]:
        """After this block, the user's generators have the states that they had before it."""
        return self._generators.preserved() if self._generators else nullcontext()
