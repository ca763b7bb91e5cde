"""A decoder: the worker that turns the bytes in a read slot into a row of a batch slot."""

from __future__ import annotations

import copy
import functools
import operator
import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import TypeVar

import numpy as np

from .. import system
from ..batch.layout import Columns, Layout
from ..diagnostics import decodes
from ..errors import Failure, WorkerError, warning_sink
from ..memory.ring import Ring
from .fetcher import Fetcher
from .ipc import messages
from .ipc.cancellation import CancellationToken, DecoderCancelled
from .ipc.channel import Channel
from .ipc.messages import (
    NO_SLOT,
    TASK,
    BatchRing,
    FatalError,
    FoundLayout,
    ReadRing,
    RowReport,
    Run,
    RunDone,
    TaskData,
)
from .ipc.status_table import STARTING, WorkerStatusTable
from .job import Job
from .native_runs import NativeRuns, Task

_Result = TypeVar("_Result")


class _CannotRun(Exception):
    """The decoder itself failed in the middle of a task. The task's sample is not the cause."""


def run_decoder(
    job: Job,
    status_table: WorkerStatusTable,
    feeder: Channel,
    worker_id: int,
    token: CancellationToken | None = None,
) -> None:
    """Decode runs until the feeder closes the channel. Only a decoder thread has a `token`."""
    warning_sink.set(functools.cache(lambda text: feeder.send(messages.Notice.of(text))))
    with suppress(DecoderCancelled), closing(system.BlockedClock()) as blocked:
        try:
            feeder.send(messages.Started(time.monotonic_ns()))
            _Decoder(job, status_table, feeder, worker_id, token, blocked).serve()
        except Exception:  # no sample caused this, so a new decoder would fail too
            error = WorkerError(f"A decoder cannot run:\n{traceback.format_exc()}")
            feeder.send(FatalError(pickle.dumps(error)))


class _Decoder:
    """The state of one decoder: its queued runs and its views of both rings."""

    def __init__(
        self,
        job: Job,
        status_table: WorkerStatusTable,
        feeder: Channel,
        worker_id: int,
        token: CancellationToken | None,
        blocked: system.BlockedClock,
    ) -> None:
        self._token = token
        self._may_be_abandoned = bool(token and job.options.sample_timeout)
        self._job = job
        # A worker that cannot be replaced exits at sys.exit() and Ctrl-C, as PyTorch's does.
        exits = () if job.source.is_stateful else (SystemExit, KeyboardInterrupt)
        self._sample_errors: tuple[type[BaseException], ...] = (Exception, *exits)
        self._format = copy.copy(job.batch_format)  # it gets its layout with the batch ring
        self._status_table = status_table
        self._worker_id = worker_id
        self._feeder = feeder
        status_table.begin(worker_id, STARTING)
        job.source.start_worker(worker_id)
        status_table.clear(worker_id)
        self._fetcher = Fetcher(job.source, self._format, job.options, job.cache)
        self._native_runs = None
        if not self._may_be_abandoned:  # the call holds the token
            status = status_table.entry(worker_id)
            self._native_runs = NativeRuns.of(job, self._fetcher.caching, self._format, status)
        self._blocked = blocked
        self._sent_data: dict[int, bytes] = {}
        self._runs: deque[Run] = deque()
        self._read_blocks: list[memoryview] = []
        self._batch_slots: list[Columns] = []
        self._reserved_ring: Ring | None = None  # the batch ring, unless it is sparse
        self._started = self._clocks()

    def serve(self) -> None:
        try:
            with self._fetcher.hooks():
                while True:
                    while not self._runs:
                        self._receive()
                    self._feeder.send(self._decode_run(self._runs.popleft()))
        finally:
            self._job.source.stop_worker()

    def _receive(self) -> None:
        """Wait for messages from the feeder, and store what they carry."""
        try:
            received = self._feeder.receive()
        except EOFError:
            raise DecoderCancelled from None
        for message in received:
            if isinstance(message, Run):
                self._runs.append(message)
            elif isinstance(message, TaskData):
                self._sent_data[message.task_id] = message.data
            elif isinstance(message, ReadRing):
                self._read_blocks.append(memoryview(self._job.resources.map(message).block.mapping))
            elif isinstance(message, BatchRing):
                self._format.attach(functools.partial(Ring, *message[:3]))
                ring = self._job.resources.map(message)
                self._reserved_ring = None if self._format.collates else ring
                self._format.layout = pickle.loads(message.layout)
                slots = [np.frombuffer(slot, np.uint8) for slot in ring.all_slots()]
                self._batch_slots = [self._format.columns(slot) for slot in slots]

    def _decode_run(self, run: Run) -> RunDone:
        """Write each task's sample to its row, and return the report for the feeder."""
        self._started, disk, self._fetcher.cache_hits = self._clocks(), system.disk_bytes(), 0
        tasks = list(TASK.iter_unpack(run.tasks))
        slot = tasks[0][4]  # all tasks of a run have the same batch slot
        if self._reserved_ring:
            self._reserved_ring.map_pages(slot)
        report = RowReport.empty()
        decodes.take()  # a fork inherits the training process's count
        data = [self._data(task[0], *task[6:]) for task in tasks]
        done = self._load_natively(tasks, data, report)
        with self._format.filling(slot):
            if len(done) < len(tasks):
                self._do_tasks(tasks, data, done, report)
        self._status_table.clear(self._worker_id)
        wall, cpu, blocked = map(operator.sub, self._clocks(), self._started)
        disk, hits = system.disk_bytes() - disk, self._fetcher.cache_hits
        native, pillow, full = decodes.take()
        report.full_decodes.extend(full)
        report.timings.extend(self._fetcher.timer.take())
        report_packed = messages.dump_report(report)
        return RunDone(wall, cpu, max(0, blocked), disk, native, pillow, hits, report_packed)

    def _load_natively(
        self, tasks: list[Task], data: list[memoryview | None], report: RowReport
    ) -> Collection[int]:
        """Do all the tasks that one native call can do, and return their numbers in the run."""
        if not (self._native_runs and self._batch_slots):
            return ()
        if self._token:  # a thread may have no other chance to be cancelled in this run
            self._token.release()
            self._token.acquire()
        with self._fetcher.timer.task(tasks[0][1]):
            done = self._native_runs.load(tasks, data, self._batch_slots)
        report.pickled_objects.update((number, sent) for number, sent in done.items() if sent)
        return done

    def _do_tasks(
        self,
        tasks: list[Task],
        data: list[memoryview | None],
        done: Collection[int],
        report: RowReport,
    ) -> None:
        """Do the tasks of a run whose numbers are not in `done`, and add to the run's report."""
        # The dataset's code leaves the CPU's caches cold, so each call in the loop is costly.
        begin, timed, fetch = (
            self._status_table.begin,
            self._fetcher.timer.task,
            self._fetcher.fetch,
        )
        if self._token:
            fetch = functools.partial(self._call_cancellably, fetch)
        write = self._write_privately if self._may_be_abandoned else self._format.write
        for number, (task_id, epoch, place, index, slot, row, _, _, _) in enumerate(tasks):
            if number in done:
                continue
            if self._status_table.is_stopped:
                raise DecoderCancelled
            begin(self._worker_id, task_id)
            try:
                with timed(epoch):
                    sample = fetch(epoch, place, index, data[number])
                    if not self._batch_slots:
                        found = self._call_cancellably(self._found, sample, index)
                        self._await_batch_ring(found, task_id)
                    objects = write(sample, self._batch_slots[slot], row)
                if objects:
                    report.pickled_objects[number] = self._call_cancellably(messages.dumps, objects)
            except _CannotRun:
                raise
            except self._sample_errors as error:
                report.failures[number] = Failure.of(error)
            sample = objects = None  # type: ignore[assignment]  # free them before the next load

    def _write_privately(self, sample: object, columns: Columns, row: int) -> list[object]:
        # Writing may run the user's code too, such as the reads of an image that is not loaded.
        private = [np.empty_like(column[:1]) for column in columns]
        objects = self._call_cancellably(self._format.write, sample, private, 0)
        for column, written in zip(columns, private, strict=True):
            column[row] = written[0]
        return objects

    def _data(self, task_id: int, block: int, offset: int, length: int) -> memoryview | None:
        """Return the bytes or keys for a task, or None if the decoder must read the sample."""
        if task_id in self._sent_data:
            return memoryview(self._sent_data.pop(task_id))
        if block == NO_SLOT:
            return None
        data = self._read_blocks[block][offset : offset + length]
        # A thread that times out loses its slot. Without a copy, it could cache another's bytes.
        return memoryview(bytes(data)) if self._may_be_abandoned else data

    def _call_cancellably(self, user_code: Callable[..., _Result], *arguments: object) -> _Result:
        """Call `user_code` without holding the token, because it may never return."""
        if not self._token:
            return user_code(*arguments)
        self._token.release()
        try:
            return user_code(*arguments)
        finally:
            self._token.acquire()

    def _clocks(self) -> tuple[int, int, int]:
        """Return the wall, CPU and blocked nanoseconds."""
        return time.monotonic_ns(), time.thread_time_ns(), self._blocked.nanoseconds()

    def _found(self, sample: object, index: int) -> FoundLayout:
        given = self._format.layout
        layout = given.checked(sample) if given else Layout.of(sample, self._job.source.name(index))
        return FoundLayout(layout.nbytes(self._format.rows), messages.dumps(layout))

    def _await_batch_ring(self, found: FoundLayout, task_id: int) -> None:
        """Send the first sample's layout to the feeder, and wait for the batch ring."""
        self._status_table.clear(self._worker_id)  # this wait must not count towards a timeout
        try:
            self._feeder.send(found)
            while not self._batch_slots:
                self._receive()
        except Exception as error:
            raise _CannotRun from error
        self._started = self._clocks()
        self._status_table.begin(self._worker_id, task_id)
