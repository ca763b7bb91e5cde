"""Loads one sample, with its own seed and through the cache. Both pipelines use it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ..batch.formats import BatchFormat
from ..datasets.caching.lookup import caching_for
from ..datasets.source import SampleSource
from ..diagnostics import timing
from ..memory.cache import Cache
from ..options import Options
from ..rng.generators import UserGenerators
from ..rng.reseeding import warn_if_steps_miss_reseeding
from ..rng.seeds import sample_seeds, set_sample_seed


def _has_lazy_images(source: SampleSource, options: Options) -> bool:
    calls_pillow = source.runs_user_code or source.steps_call_pillow
    return options.native and calls_pillow and source.engine != "pillow"


def import_hooks(source: SampleSource, options: Options, cache: Cache | None) -> None:
    """Import the slow modules that a Fetcher may need, so that forks need not each import them."""
    if cache is not None or _has_lazy_images(source, options):
        from ..imaging.caching import hooks as _caching_hooks  # noqa: F401
        from ..imaging.lazy import hooks as _lazy_hooks  # noqa: F401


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
        self.timer = timing.TaskTimer()
        self._source, self._seed_of = source, sample_seeds(options.seed)
        self._lazy = None
        if _has_lazy_images(source, options):
            from ..imaging.lazy import hooks

            self._lazy = hooks
        # The format decides what a task is: one sample of the source, or a collated batch.
        self._load = batch_format.loader(source)
        self.caching, self._has_cache = caching_for(source, cache), cache is not None
        self._collates, self._decodes = batch_format.collates, None
        if cache is not None and options.native and not self.caching.keeps_samples:
            from ..imaging.caching.hooks import DecodeCaching

            self._decodes = DecodeCaching(cache, source.dataset)
        # Threads share a user's generators with each other and with the training loop.
        seeds_user_code = (
            source.runs_user_code and not options.in_threads and not source.is_stateful
        )
        self._generators = UserGenerators((source, batch_format)) if seeds_user_code else None
        if source.runs_user_code and not source.is_stateful:
            warn_if_steps_miss_reseeding(source.dataset)

    def read(self, index: int) -> memoryview | None:
        """Do a reader's work. Returns the `data` for `fetch`, or None if it needs none."""
        return self.caching.reader.read(index) if self._source.reads_separately else None

    def fetch(self, epoch: int, place: int, index: int, data: Any = None) -> Any:
        """Return the task's value. `data` is its bytes if they were read already, or its keys."""
        load, seed = self._load, self._seed_of(epoch, place, index)
        if data is None or self._has_cache:
            found = self.caching.look_up(index, data)
            load, data = found.load or load, found.data
            self.cache_hits += found.is_hit
        if not self._decodes:
            return self._run(load, index, data, seed)
        samples = 0
        try:
            value = self._decodes.call(self._run, load, index, data, seed)
            samples = value.samples if self._collates else 1
            return value
        finally:
            self.cache_hits += self._decodes.cache.take_share(samples)

    def _run(self, load: Callable[[int, Any], Any], index: int, data: Any, seed: int) -> Any:
        generators, lazy = self._generators, self._lazy
        while True:
            # Beside a user's code, the built-in steps draw from the global `random`, as they do
            # outside a loader. Reseeding it then crops an image and its mask alike.
            if generators:
                generators.seed(seed)
            elif not self._source.is_stateful:
                set_sample_seed(seed)
            try:
                value = lazy.call(load, index, data) if lazy else load(index, data)
            finally:
                if not generators:
                    set_sample_seed(None)
            # A sample that made a generator or imported torch drew unseeded numbers, so redo it.
            if not (generators and generators.notice_new()):
                if self._collates:
                    timing.note_images(value.samples)
                return value

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Call `fetch` within this block, so that images are lazy and decodes are cached."""
        with (
            self._lazy.installed(exact=self._source.is_exact) if self._lazy else nullcontext(),
            self._decodes.installed() if self._decodes else nullcontext(),
        ):
            yield

    def generators_restored(self) -> AbstractContextManager[None]:
        """After this block, the user's generators have the states that they had before it."""
        return self._generators.preserved() if self._generators else nullcontext()
