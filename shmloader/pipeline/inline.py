"""A pipeline with no workers, for SequentialLoader and for the drop-in's `num_workers=0`."""

from __future__ import annotations

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import system
from ..batch.layout import Layout
from ..batch.records import BatchRequest, LoadedBatch
from ..datasets.readers import ByteReader
from ..datasets.source import SampleSource
from ..diagnostics.counters import EpochCounters
from ..diagnostics.usage import Usage
from ..errors import is_quit
from ..options import Options
from ..prefetch.inline import InlinePrefetch
from ..prefetch.planner import Planner
from .fetcher import reader_for
from .job import Job
from .reports import BatchOutcome, Report
from .run_loaders import Task, Worker, run_loader_for


class _Caller(Worker):
    """The calling thread as a worker. It also reads the samples, and loads no run natively."""

    def __init__(self, job: Job) -> None:
        self.batch_format = job.batch_format
        self.slots = []  # each batch gets a new one, in ordinary memory
        self.reading = self.bytes_read = 0  # for the current batch; the first is in nanoseconds
        self._source = job.source
        reader = reader_for(job)
        self._reader = reader if isinstance(reader, ByteReader) else None

    def begin(self, task: Task) -> Any:
        if not self._reader:
            return task.data
        started = time.monotonic_ns()
        try:
            data = self._reader.read(task.sample)
        finally:
            self.reading += time.monotonic_ns() - started
        self.bytes_read += len(data)
        return data

    def write(self, value: Any, task: Task, slot: int) -> list[object]:
        batch_format = self.batch_format
        if not batch_format.layout:
            batch_format.layout = Layout.of(value, self._source.name(task.sample))
        if not self.slots:
            self.slots = [batch_format.layout.allocate(batch_format.rows)]
        return batch_format.write(value, self.slots[slot], task.row)

    def is_fatal(self, error: BaseException) -> bool:
        return not isinstance(error, Exception) or is_quit(error)


class InlinePipeline:
    """Has the methods of `Pipeline`, but `get` loads the batch in the calling thread."""

    startup_seconds = last_arrival = 0.0

    def __init__(self, job: Job) -> None:
        self.batch_format = job.batch_format
        self.pending: deque[BatchRequest] = deque()
        self._job, self._counters = job, EpochCounters(0, {})
        self._worker = _Caller(job)
        self._loader = run_loader_for(job, self._worker)

    def submit(self, *requests: BatchRequest) -> None:
        self.pending += requests

    def get(self, seconds: float) -> LoadedBatch:
        request, job, fetcher = self.pending.popleft(), self._job, self._loader.fetcher
        worker = self._worker
        worker.reading = worker.bytes_read = 0
        started, from_disk = time.monotonic_ns(), system.disk_bytes()
        try:
            with (
                job.source.connections_kept(),
                fetcher.hooks(),
                fetcher.generators_restored(),
                self._prefetching(request),
            ):
                report = self._load(request)
            columns = worker.slots[0] if worker.slots else []
        finally:
            worker.slots = []
        asked = request.indices.tolist()
        batch = self.batch_format.assemble(columns, report.written_rows(len(asked)), copy=False)
        usage = Usage(
            reading=worker.reading,
            decoding=time.monotonic_ns() - started - worker.reading,
            bytes_read=worker.bytes_read,
            disk_bytes=system.disk_bytes() - from_disk,
        )
        self._counters.add(usage)
        self._counters.add_tally(report.tally)
        self._counters.cache_bytes = job.cache.used if job.cache else 0
        return report.annotate(batch, asked, fatal=job.source.traits.loads_batches)

    def close(self) -> None:
        self._job.source.disconnect()

    def use_span(self, span: int) -> None:
        self.batch_format.span = span

    def cancel(self) -> None:
        self.pending.clear()

    def prefetch_depth(self, lookahead: int) -> int:
        return 0  # a sampler may want to see each training step before it gives the next batch

    def can_serve(self, source: SampleSource, options: Options) -> bool:
        return True

    def report_to(self, counters: EpochCounters, planner: Planner) -> None:
        if counters is not self._counters:
            self._counters, self._prefetch = counters, InlinePrefetch(planner)

    def _prefetching(self, request: BatchRequest) -> AbstractContextManager[None]:
        source = self._job.source
        may_open_files = source.opens_unknown_files or source.reader
        return self._prefetch.loading(source.keys_of(request)) if may_open_files else nullcontext()

    def _load(self, request: BatchRequest) -> Report:
        indices = request.indices.tolist()
        places: Any = range(request.start, request.start + len(indices))
        if request.places is not None:
            places = request.places.tolist()
        outcome = BatchOutcome(self._job.substitutes(request.epoch, places, request.spares))
        tasks = [
            Task(row, request.epoch, places[row], index, row, request.keys)
            for row, index in enumerate(indices)
        ]
        while tasks:
            # As in the feeder, the first row that loads sets the layout, even with a substitute.
            length = len(tasks) if self.batch_format.layout else 1
            run, tasks = tasks[:length], tasks[length:]
            outcome.add(report := self._loader.load(run, 0))
            for task in (task for task in run if task.row in report.failures):
                other = outcome.replace(task.row, task.sample, report.failures[task.row])
                if other is not None:
                    tasks.insert(0, task._replace(sample=other))
        return outcome.report
