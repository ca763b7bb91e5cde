"""Which kind of workers a DataLoader gets, and how long they live."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import interrupts, system
from .datasets.access import Access
from .errors import DatasetError
from .imaging.settings import PillowSettings, user_plugins
from .options import Options
from .order import Course
from .pipeline import parcel, sizing, threads
from .pipeline.batcher import Batcher
from .pipeline.cache_owner import CacheOwner
from .pipeline.job import Job
from .pipeline.layout import Layout
from .pipeline.processes import Processes
from .pipeline.workers import Workers


class Crew:
    """Owns a set of workers: they start when needed, and stop when this is dropped."""

    def __init__(self) -> None:
        self._batcher: Batcher | None = None
        self._finalizer: interrupts.Finalizer | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Crew, ()  # a copy of a loader gets workers of its own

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
        kept = cache.cache_for(access)
        job = Job(access, options, course.size, course.rows, n_readers, n_decoders, layout, kept)
        start = _way_to_start(job)
        with interrupts.postponed():
            self._batcher = Batcher(job, start)
            self._finalizer = interrupts.Finalizer(self, self._batcher.close, at_exit=True)
        return self._batcher

    def dismiss(self) -> None:
        with interrupts.postponed():
            finalizer, self._finalizer, self._batcher = self._finalizer, None, None
            if finalizer:
                finalizer.run()


def _way_to_start(job: Job) -> Callable[[], Workers]:
    if job.options.in_threads:
        return functools.partial(threads.Threads, job)
    return functools.partial(Processes, job, _parcel_unless_forking(job))


def _parcel_unless_forking(job: Job) -> parcel.Parcel | None:
    """A fresh interpreter shares nothing with the trainer, but is slow to import users' code."""
    context = job.options.multiprocessing_context
    if context == "fork":
        return None
    if context == "spawn" or not system.LINUX or (job.access.is_builtin and not user_plugins()):
        return parcel.pack(job, PillowSettings())
    if threads.may_hold_locks():
        with suppress(DatasetError):
            return parcel.pack(job, PillowSettings())
        warnings.warn(
            "This dataset cannot be pickled, so its workers are forked while another loader's "
            "threads run. They hang if they inherit a held lock: give both loaders one backend.",
            stacklevel=1,
        )
    return None
