"""DataLoader and its epochs. `crew` starts the workers, and `pipeline` has what they do."""

from __future__ import annotations

import time
import warnings
from typing import Any

from . import interrupts
from .base_loader import Loader
from .crew import Crew
from .datasets.access import Access, PathOf
from .epochs import Brief, Epoch
from .errors import OptionError
from .generators import warn_if_reseeding
from .options import Options
from .pipeline.batcher import Batcher
from .pipeline.cache_owner import CacheOwner

_SLOW_START = 1.0  # seconds


class DataLoader(Loader):
    """Loads batches in other processes or threads, and yields them as views of shared memory.

    docs/reference.md describes each option.
    """

    _timeout = 0.0  # seconds to wait for a batch, if not for ever

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | str = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
        n_readers: int | None = None,
        n_decoders: int | None = None,
        read_slots: int | None = None,
        batch_slots: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: str | None = None,
        on_error: str = "raise",
        max_errors: float = 0.05,
        sample_timeout: float | None = None,
        rank: int = 0,
        world_size: int = 1,
        cache: int | str | None = None,
        path_of: PathOf | None = None,
        backend: str = "process",
    ) -> None:
        options = Options(
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            n_readers=n_readers,
            n_decoders=n_decoders,
            read_slots=read_slots,
            batch_slots=batch_slots,
            persistent_workers=persistent_workers,
            multiprocessing_context=multiprocessing_context,
            on_error=on_error,
            max_errors=max_errors,
            sample_timeout=sample_timeout,
            cache=cache,
            rank=rank,
            world_size=world_size,
            backend=backend,
        )
        if path_of is not None and not callable(path_of):
            raise OptionError(
                "path_of must be a function from an index to a path, as paths.__getitem__ is"
            )
        self._path_of = path_of
        super().__init__(dataset, options)
        if options.cache and not self._access().splits:
            raise OptionError(
                "cache= cannot tell which part of a __getitem__ is the same in every epoch. Use "
                "ImageFolder or ImageList, or split the dataset into read(i) and decode(i, data)."
            )
        if options.in_threads and not self._access().is_builtin:
            warn_if_reseeding(dataset)
        self._cache = CacheOwner(int(options.cache or 0))
        self._persistent = Crew()
        self._warn_of_slow_start = not persistent_workers

    def close(self) -> None:
        with interrupts.postponed():
            super().close()

    def _let_go(self) -> None:
        self._persistent.dismiss()
        self._cache.drop()
        super()._let_go()

    def _access(self) -> Access:
        return Access(self._dataset, self._path_of, self._loop)

    def _start(self, brief: Brief) -> Epoch:
        crew = self._persistent if self._options.persistent_workers else Crew()
        return PipelinedEpoch(brief, crew)

    def _check_startup(self, seconds: float) -> None:
        if self._warn_of_slow_start and seconds > _SLOW_START:
            self._warn_of_slow_start = False
            warnings.warn(
                f"Starting the workers took {seconds:.1f} s, and every epoch will pay that. "
                "Pass persistent_workers=True to pay it once.",
                stacklevel=6,
            )


class PipelinedEpoch(Epoch):
    _loader: DataLoader

    def __init__(self, brief: Brief, crew: Crew) -> None:
        super().__init__(brief)
        self._crew = crew
        self.batcher: Batcher | None = None  # the one that gave the latest batch
        if self._course.end_of(self._position) is not None:
            try:
                asked = time.perf_counter()
                with crew.turn():
                    self._batcher().aim(self._course, self._epoch, self._position)
                self.tally.waited_since(asked, delivered=False)
            except BaseException:
                crew.dismiss()
                raise

    def _batcher(self) -> Batcher:
        batcher = self._crew.batcher(
            self._access, self._options, self._course, self._layout, self._loader._cache
        )
        batcher.report_to(self.tally)
        return batcher

    def _fetch(self) -> Any:
        with self._crew.turn():
            self.batcher = batcher = self._batcher()
            try:
                batcher.aim(self._course, self._epoch, self._position)
                batch = batcher.fetch(self._judge, self._loader._timeout)
            finally:
                self._layout = batcher.layout or self._layout
        self._loader._check_startup(batcher.startup_seconds or 0)
        return batch

    def release(self, *, broken: bool = False) -> None:
        self.batcher = None
        if broken or not self._options.persistent_workers:
            self._crew.dismiss()
