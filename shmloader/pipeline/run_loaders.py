"""Loads a run of tasks into a batch slot. The decoders and the inline pipeline both do it here."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ..batch.formats import BatchFormat, RowFormat
from ..batch.layout import Columns
from ..batch.records import Deferred
from ..datasets.source import ImageSource
from ..diagnostics import decodes, timing
from ..errors import Failure
from ..imaging import engines
from ..imaging.runs import jpegs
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
        for task in tasks:
            self._attempt(self._load_task, task, slot, report)

    def _attempt(
        self, work: Callable[[Task, int], Any], task: Task, slot: int, report: Report
    ) -> None:
        """Call `work` to fill a task's row, and report its objects or its error."""
        try:
            objects = work(task, slot)
        except BaseException as error:
            if self._worker.is_fatal(error):
                raise
            report.failures[task.row] = Failure.of(error)
        else:
            if objects:
                report.objects[task.row] = objects

    def _load_task(self, task: Task, slot: int) -> Any:
        worker = self._worker
        data = worker.begin(task)
        with self._timer.task(task.epoch):
            value = worker.call(self.fetcher.fetch, task.epoch, task.place, task.sample, data)
            return worker.write(value, task, slot)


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
        done: set[int] = set()
        if self._worker.slots:
            with self._timer.task(tasks[0].epoch):
                for task in self._load_images(tasks, self._worker.slots[slot][0]):
                    self._attempt(self._write_label, task, slot, report)
                    done.add(task.row)
                decodes.note_native(len(done))
                timing.note_images(len(done))
        super()._fill([task for task in tasks if task.row not in done], slot, report)

    def _load_images(self, tasks: list[Task], images: NDArray[Any]) -> list[Task]:
        """Return the tasks whose images are now in their rows. Their `data` holds the label."""
        program = self._program()
        size = program and jpegs.size_of(program, images)
        if not (program and size):
            return []
        fetcher, samples, tried = self.fetcher, [], []
        for task in tasks:
            if task.data is None or not (uncached := fetcher.uncached(task.sample, task.data)):
                continue
            data, entry_points = uncached
            try:
                file, label = self._source.split(task.sample, data)
            except Exception:  # the sample is damaged, which is reported when it is loaded alone
                continue
            seed = fetcher.seed_of(task.epoch, task.place, task.sample)
            samples.append((file, seed, task.task_id, images[task.row], entry_points))
            tried.append(task._replace(data=label))
        if not samples:
            return []
        try:
            loaded = jpegs.load(samples, program, size, self._status, self._source.transposes)
        except MemoryError:  # one sample at a time may still fit
            return []
        return [task for task, pixels in zip(tried, loaded, strict=True) if pixels]

    def _write_label(self, task: Task, slot: int) -> Any:
        image = _Written(self._worker.slots[slot][0])
        return self._worker.write((image, self._source.label(task.sample, task.data)), task, slot)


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
