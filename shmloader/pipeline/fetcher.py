"""Runs the dataset's code for one task: with its own seed, the image hooks and the cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ..datasets.caching.lookup import caching_for
from ..datasets.readers import Reader
from ..rng.generators import UserGenerators
from ..rng.reseeding import warn_if_steps_miss_reseeding
from ..rng.seeds import sample_seed, set_sample_seed
from .job import Job


def _has_lazy_images(job: Job) -> bool:
    return job.options.native and job.source.traits.calls_pillow and job.source.engine != "pillow"


def import_hooks(job: Job) -> None:
    """Import the slow modules that a Fetcher may need, so that forks need not each import them."""
    if job.cache is not None or _has_lazy_images(job):
        from ..imaging.caching import hooks as _caching_hooks  # noqa: F401
        from ..imaging.lazy import hooks as _lazy_hooks  # noqa: F401


def reader_for(job: Job) -> Reader | None:
    """Return the source's reader, or one that asks the job's cache first."""
    return caching_for(job.source, job.cache).reader or job.source.reader


class Fetcher:
    """Seeds the generators for a task, and then calls the source's `decode`."""

    def __init__(self, job: Job) -> None:
        source, options, traits = job.source, job.options, job.source.traits
        self.seed_of = functools.partial(sample_seed, options.seed)
        self._source = source
        self._cache_hits = 0
        self._lazy = self._decodes = self._generators = None
        if _has_lazy_images(job):
            from ..imaging.lazy import hooks

            self._lazy = hooks
        self._caching = caching_for(source, job.cache)
        self.uncached = self._caching.uncached
        if job.cache is not None and options.native and not self._caching.keeps_samples:
            from ..imaging.caching.hooks import DecodeCaching

            self._decodes = DecodeCaching(job.cache, source.dataset)
        if traits.runs_user_code and not traits.is_stateful:
            # Threads share a user's generators with each other and with the training loop.
            self._generators = None if options.in_threads else UserGenerators(source)
            warn_if_steps_miss_reseeding(source.dataset)

    def fetch(self, epoch: int, place: int, index: int, data: Any) -> Any:
        """Return a task's value. With no `data`, it reads the sample if the source needs that."""
        found = self._caching.look_up(index, data)
        load, seed = found.load or self._source.decode, self.seed_of(epoch, place, index)
        self._cache_hits += found.is_hit
        if not self._decodes:
            return self._run(load, index, found.data, seed)
        samples = 0
        try:
            value = self._decodes.call(self._run, load, index, found.data, seed)
            samples = value.samples if self._source.traits.loads_batches else 1
            return value
        finally:
            self._cache_hits += self._decodes.cache.take_share(samples)

    def take_cache_hits(self) -> int:
        """Return how many samples have come from the cache since the last call."""
        hits, self._cache_hits = self._cache_hits, 0
        return hits

    def _run(self, load: Callable[[int, Any], Any], index: int, data: Any, seed: int) -> Any:
        generators, lazy = self._generators, self._lazy
        while True:
            # Beside a user's code, the built-in steps draw from the global `random`, as they do
            # outside a loader. Reseeding it then crops an image and its mask alike.
            if generators:
                generators.seed(seed)
            elif not self._source.traits.is_stateful:
                set_sample_seed(seed)
            try:
                value = lazy.call(load, index, data) if lazy else load(index, data)
            finally:
                if not generators:
                    set_sample_seed(None)
            # A sample that made a generator or imported torch drew unseeded numbers, so redo it.
            if not (generators and generators.notice_new()):
                return value

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Call `fetch` within this block, so that images are lazy and decodes are cached."""
        is_exact = self._source.traits.is_exact
        with (
            self._lazy.installed(exact=is_exact) if self._lazy else nullcontext(),
            self._decodes.installed() if self._decodes else nullcontext(),
        ):
            yield

    def generators_restored(self) -> AbstractContextManager[None]:
        """After this block, the user's generators have the states that they had before it."""
        return self._generators.preserved() if self._generators else nullcontext()
