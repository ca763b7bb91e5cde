"""DataLoader: when workers start and stop. `pipeline` has what they do."""

from __future__ import annotations

import os
import threading
import time
import warnings
from typing import Any

from . import interrupts, system
from .base_loader import Loader
from .datasets.access import Access, PathOf
from .epochs import Epoch
from .errors import OptionError
from .imaging.settings import PillowSettings, user_plugins
from .options import Options
from .order import Course
from .pipeline import parcel, sizing
from .pipeline.batcher import Batcher
from .pipeline.cache_owner import CacheOwner
from .pipeline.job import Job
from .pipeline.layout import Layout
from .progress import Progress

_SLOW_START = 1.0  # seconds


class DataLoader(Loader):
    """Loads batches in other processes, and yields them as views of shared memory.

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
        self._cache = CacheOwner(int(options.cache or 0))
        self._persistent = _Crew()
        self._warn_of_slow_start = not persistent_workers

    def close(self) -> None:
        with interrupts.postponed():
            try:
                super().close()
            finally:  # its warning may have been turned into an error
                self._persistent.dismiss()
                self._cache.drop()

    def _access(self) -> Access:
        return Access(self._dataset, self._path_of)

    def _start(self, access: Access, course: Course, progress: Progress) -> Epoch:
        crew = self._persistent if self._options.persistent_workers else _Crew()
        return PipelinedEpoch(self, access, course, progress, crew)

    def _check_startup(self, seconds: float) -> None:
        if self._warn_of_slow_start and seconds > _SLOW_START:
            self._warn_of_slow_start = False
            warnings.warn(
                f"Starting the workers took {seconds:.1f} s, and every epoch will pay that. "
                "Pass persistent_workers=True to pay it once.",
                stacklevel=6,
            )


class _Crew:
    """Owns a set of workers: they start when needed, and stop when this is dropped."""

    def __init__(self) -> None:
        self._batcher: Batcher | None = None
        self._finalizer: interrupts.Finalizer | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Crew, ()  # a copy of a loader gets workers of its own

    def turn(self) -> threading.RLock:
        """Iterators in different threads may share persistent workers, one at a time."""
        if self._pid != os.getpid():  # a fork gets workers of its own too
            self._batcher, self._pid, self._lock = None, os.getpid(), threading.RLock()
        return self._lock

    def batcher(
        self,
        access: Access,
        options: Options,
        course: Course,
        layout: Layout | None,
        cache: CacheOwner,
    ) -> Batcher:
        old = self._batcher
        if old and not old.closed and (old.job.size, old.job.options) == (course.size, options):
            return old
        self.dismiss()
        n_decoders = sizing.decoders(options, system.cpu_share(), course.samples)
        in_pieces = bool(course.block) and access.storage == "archives"
        n_readers = sizing.readers(options, n_decoders, in_pieces=in_pieces) * access.has_readers
        counts = course.size, course.rows, n_readers, n_decoders
        job = Job(access, options, *counts, layout, cache.cache_for(access))
        packed = None if _should_fork(job) else parcel.pack(job, PillowSettings())
        with interrupts.postponed():
            self._batcher = Batcher(job, packed)
            self._finalizer = interrupts.Finalizer(self, self._batcher.close, at_exit=True)
        return self._batcher

    def dismiss(self) -> None:
        with interrupts.postponed():
            finalizer, self._finalizer, self._batcher = self._finalizer, None, None
            if finalizer:
                finalizer.run()


def _should_fork(job: Job) -> bool:
    """A fresh interpreter shares nothing with the trainer, but is slow to import users' code."""
    if context := job.options.multiprocessing_context:
        return context == "fork"
    return system.LINUX and (not job.access.is_builtin or bool(user_plugins()))


class PipelinedEpoch(Epoch):
    _loader: DataLoader

    def __init__(
        self, loader: DataLoader, access: Access, course: Course, progress: Progress, crew: _Crew
    ) -> None:
        super().__init__(loader, access, course, progress)
        self._crew = crew
        self.batcher: Batcher | None = None  # the one that gave the latest batch
        if course.end_of(self._position) is not None:
            try:
                asked = time.perf_counter()
                with crew.turn():
                    self._batcher().aim(course, self._epoch, self._position)
                self.tally.waited_since(asked, delivered=False)
            except BaseException:
                crew.dismiss()
                raise

    def _batcher(self) -> Batcher:
        setup = self._access, self._options, self._course, self._layout, self._loader._cache
        batcher = self._crew.batcher(*setup)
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

    def _release(self, *, broken: bool = False) -> None:
        self.batcher = None
        if broken or not self._options.persistent_workers:
            self._crew.dismiss()
