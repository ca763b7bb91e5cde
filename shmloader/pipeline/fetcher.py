"""Runs the dataset's code for one task: with its own seed, the image hooks and the cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..cache.samples import ImageCache, cache_of
from ..datasets.readers import ByteReader, Reader
from ..imaging.jpeg import EntryPoints
from ..rng.generators import UserGenerators
from ..rng.reseeding import warn_if_steps_miss_reseeding
from ..rng.seeds import sample_seed, set_sample_seed
from .job import Job

_NO_ENTRY_POINTS = EntryPoints()


def _has_lazy_images(job: Job) -> bool:
    return job.options.native and job.source.traits.calls_pillow and job.source.engine != "pillow"


def import_hooks(job: Job) -> None:
    """Import the slow modules that a Fetcher may need, so that forks need not each import them."""
    if job.cache is not None or _has_lazy_images(job):
        from ..hooks import registry  # noqa: F401


def reader_for(job: Job) -> Reader | None:
    """Return the source's reader, or one that asks the job's cache first."""
    return (cache_of(job.source, job.cache) or job.source).reader


class Fetcher:
    """Seeds the generators for a task, and then calls the source's `decode`."""

    def __init__(self, job: Job) -> None:
        source, options, traits = job.source, job.options, job.source.traits
        self.seed_of = functools.partial(sample_seed, options.seed)
        self._source = source
        self._cache = cache = cache_of(source, job.cache)
        self._cache_hits = 0
        self._hooks = self._generators = None
        caches_decodes = options.native and not isinstance(cache, ImageCache)
        decodes = cache.pixels if cache and caches_decodes else None
        if decodes or _has_lazy_images(job):
            from ..hooks.registry import Hooks

            self._hooks = Hooks(
                is_lazy=_has_lazy_images(job),
                cache=decodes,
                dataset=source.dataset,
            )
        if traits.runs_user_code and not traits.is_stateful:
            # Threads share a user's generators with each other and with the training loop.
            self._generators = None if options.in_threads else UserGenerators(source)
            warn_if_steps_miss_reseeding(source.dataset)

    def fetch(self, epoch: int, place: int, index: int, data: Any) -> Any:
        """Return a task's value. With no `data`, it reads the sample if the source needs that."""
        cache, seed = self._cache, self.seed_of(epoch, place, index)
        reader = (cache or self._source).reader
        if data is None and isinstance(reader, ByteReader):
            data = reader.read(index)
        if not cache:
            return self._run(self._source.decode, index, data, seed)
        samples = 0
        try:
            load, data = cache.look_up(index, data)
            value = self._run(load, index, data, seed)
            samples = value.samples if self._source.traits.loads_batches else 1
            return value
        finally:
            self._cache_hits += cache.pixels.take_hits(samples)

    def uncached(self, data: memoryview) -> tuple[memoryview, EntryPoints] | None:
        """Return the bytes and entry points for a native run, or None if `fetch` must do it."""
        return self._cache.uncached(data) if self._cache else (data, _NO_ENTRY_POINTS)

    def take_cache_hits(self) -> int:
        """Return how many samples have come from the cache since the last call."""
        hits, self._cache_hits = self._cache_hits, 0
        return hits

    def _run(self, load: Callable[[int, Any], Any], index: int, data: Any, seed: int) -> Any:
        generators, hooks = self._generators, self._hooks
        while True:
            # Beside a user's code, the built-in steps draw from the global `random`, as they do
            # outside a loader. Reseeding it then crops an image and its mask alike.
            if generators:
                generators.seed(seed)
            elif not self._source.traits.is_stateful:
                set_sample_seed(seed)
            try:
                value = hooks.call(load, index, data) if hooks else load(index, data)
            finally:
                if not generators:
                    set_sample_seed(None)
            # A sample that made a generator or imported torch drew unseeded numbers, so redo it.
            if not (generators and generators.notice_new()):
                return value

    def hooks(self) -> AbstractContextManager[None]:
        """Call `fetch` within this block, so that images are lazy and decodes are cached."""
        return self._hooks.installed() if self._hooks else nullcontext()

    def generators_restored(self) -> AbstractContextManager[None]:
        """After this block, the user's generators have the states that they had before it."""
        return self._generators.preserved() if self._generators else nullcontext()
