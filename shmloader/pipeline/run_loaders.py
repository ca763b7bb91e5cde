"""Loads a run of tasks into a batch slot. The decoders and the inline pipeline both do it here."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ..batch.formats import BatchFormat, RowFormat
from ..batch.layout import Columns
from ..batch.records import Deferred
from ..datasets.source import ImageSource
from ..diagnostics import decodes, timing
from ..errors import Failure, warn
from ..imaging import engines, runs
from ..imaging.pillow import Data
from ..storage import opens
from .fetcher import Fetcher
from .job import Job
from .reports import Report

_Result = TypeVar("_Result")


class Task(NamedTuple):
    """The work for one row. The tasks of a run are all from one batch."""

    task_id: int
    epoch: int
    place: int  # in the epoch
    sample: int  # its index
    row: int
    data: Any = None  # the sample's bytes if they have been read, or the keys of a whole batch


class Worker(ABC):
    """What a RunLoader needs from the decoder or the inline pipeline in which it runs."""

    batch_format: BatchFormat
    slots: list[Columns]  # it is empty until the first sample has shown the layout
    # Where native code notes its current task. With None, no run is loaded natively.
    status: memoryview | None = None

    @abstractmethod
    def begin(self, task: Task) -> Any:
        """Start a task, and return its data."""

    def call(self, user_code: Callable[..., _Result], *arguments: object) -> _Result:
        """Call code that may never return."""
        return user_code(*arguments)

    @abstractmethod
    def write(self, value: Any, task: Task, slot: int) -> Any:
        """Store a task's value in its row. Returns its other objects, if it has any."""

    @abstractmethod
    def is_fatal(self, error: BaseException) -> bool:
        """Return whether an error must be raised, and does not count as a failed sample."""


class RunLoader:
    """Fills the rows of a run, one sample after another. Call `load` within `fetcher.hooks()`."""

    def __init__(self, job: Job, worker: Worker) -> None:
        self.fetcher = Fetcher(job)
        self._worker = worker
        self._timer = timing.TaskTimer()
        self._loads_batches = job.source.traits.loads_batches  # it reports each sample itself

    def load(self, tasks: list[Task], slot: int) -> Report:
        """Do each task, or else report why it failed."""
        report = Report()
        decodes.take()  # the thread may have decoded other images before
        self._fill(tasks, slot, report)
        tally = report.tally
        tally.native, tally.pillow, tally.full_decodes = decodes.take()
        tally.cache_hits = self.fetcher.take_cache_hits()
        tally.timings = self._timer.take()
        return report

    def _fill(self, tasks: list[Task], slot: int, report: Report) -> None:
        worker, fetch = self._worker, self.fetcher.fetch
        for task in tasks:
            try:
                data = worker.begin(task)
                with self._timer.task(task.epoch):
                    value = worker.call(fetch, task.epoch, task.place, task.sample, data)
                    if objects := worker.write(worker.batch_format.stored(value), task, slot):
                        report.objects[task.row] = objects
            except BaseException as error:
                if self._worker.is_fatal(error):
                    raise
                report.failures[task.row] = Failure.of(error)
            data = value = None  # free them before the next load
            if not self._loads_batches:
                opens.loaded((task.sample,))


class CollatedLoader(RunLoader):
    """Each task is a whole batch, whose tensors the format may have made in the slot."""

    def _fill(self, tasks: list[Task], slot: int, report: Report) -> None:
        with self._worker.batch_format.filling(slot):
            super()._fill(tasks, slot, report)


class _Written(Deferred):
    """An image that is in its row already."""

    def __init__(self, column: NDArray[Any]) -> None:
        self.shape, self.dtype = column.shape[1:], column.dtype

    def write(self, out: NDArray[Any]) -> None:
        pass


class NativeLoader(RunLoader):
    """Loads the JPEG samples of a run in one native call, and only the others one by one.

    Both give the same bytes, because the native engine draws the same numbers from the same seed.
    """

    def __init__(self, job: Job, worker: Worker, source: ImageSource, status: memoryview) -> None:
        super().__init__(job, worker)
        self._source, self._status = source, status
        # Only a thread sees what the training loop does to the steps.
        in_threads = job.options.in_threads
        self._program = source.program if in_threads else functools.cache(source.program)

    def _fill(self, tasks: list[Task], slot: int, report: Report) -> None:
        if not self._worker.slots:
            super()._fill(tasks, slot, report)
            return
        try:
            with self._timer.task(tasks[0].epoch):
                loaded = self._load_images(tasks, self._worker.slots[slot][0])
                decodes.note_native(len(loaded))
                timing.note_images(len(loaded))
        except Exception as error:
            # A damaged sample or a step with a bad value fails alone too. Any other fault is ours.
            super()._fill(tasks, slot, report)
            if not report.failures:
                warn(f"Images load more slowly, because a native run has failed: {error!r}")
            return
        self._write_labels(loaded, slot, report)
        done = {task.row for task, _ in loaded}
        super()._fill([task for task in tasks if task.row not in done], slot, report)

    def _write_labels(self, loaded: list[tuple[Task, Data]], slot: int, report: Report) -> None:
        image = _Written(self._worker.slots[slot][0])
        for task, label in loaded:
            try:
                sample = image, self._source.label(task.sample, label)
                if objects := self._worker.write(sample, task, slot):
                    report.objects[task.row] = objects
            except BaseException as error:
                if self._worker.is_fatal(error):
                    raise
                report.failures[task.row] = Failure.of(error)

    def _load_images(self, tasks: list[Task], images: NDArray[Any]) -> list[tuple[Task, Data]]:
        """Return the tasks whose images are now in their rows, each with its label's bytes."""
        program = self._program()
        size, span = program and runs.size_of(program, images), None
        if images.ndim == 2:  # each row is a packet
            size, span = self._worker.batch_format.packed_size, self._worker.batch_format.span
        if not (program and size):
            return []
        fetcher, samples, tried = self.fetcher, [], []
        for task in tasks:
            if task.data is None or not (uncached := fetcher.uncached(task.data)):
                continue
            data, entry_points = uncached
            file, label = self._source.split(task.sample, data)
            seed = fetcher.seed_of(task.epoch, task.place, task.sample)
            samples.append((file, seed, task.task_id, images[task.row], entry_points))
            tried.append((task, label))
        if not samples:
            return []
        loaded = runs.load(samples, program, size, self._status, self._source.transposes, span)
        return list(itertools.compress(tried, loaded))


def run_loader_for(job: Job, worker: Worker) -> RunLoader:
    """Return the quickest loader that gives this job's samples in this worker."""
    source = job.source
    if source.traits.loads_batches:
        return CollatedLoader(job, worker)
    is_native = source.engine == "native" and engines.HAS_JPEG
    has_rows = isinstance(job.batch_format, RowFormat)
    if isinstance(source, ImageSource) and is_native and has_rows and worker.status:
        return NativeLoader(job, worker, source, worker.status)
    return RunLoader(job, worker)
