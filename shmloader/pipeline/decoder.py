"""A decoder: the worker that turns the bytes in a read slot into a row of a batch slot."""

from __future__ import annotations

import copy
import functools
import operator
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np

from .. import system
from ..batch.layout import Columns, Layout
from ..errors import warning_sink
from ..memory.ring import Ring
from ..storage.opens import Opened, OpenWatch
from .ipc import messages
from .ipc.channel import Channel
from .ipc.messages import NOT_STORED, TASK, BatchRing, FatalError, ReadRing, Run, RunDone
from .ipc.status_table import STARTING, WorkerStatusTable
from .job import Job
from .run_loaders import RunLoader, Task, Worker, run_loader_for

_Result = TypeVar("_Result")


class _CannotRun(Exception):
    """The decoder itself failed in the middle of a task. The task's sample is not the cause."""


class DecoderCancelled(BaseException):
    """Ends a decoder. It is not an Exception, because that would count as a failed sample."""


class CancellationToken:
    """Does for a decoder thread what SIGKILL does for a decoder process.

    The decoder holds the token while it may write to a slot. It releases the token to run the
    dataset's code, which may never return. After `cancel`, it cannot get the token back.
    """

    def __init__(self) -> None:
        self._is_cancelled = False
        self._held = threading.Lock()
        self._held.acquire()

    def release(self) -> None:
        """Allow cancellation. The decoder must not write to a slot until `acquire` returns."""
        self._held.release()

    def acquire(self) -> None:
        """Take the token back, or raise DecoderCancelled."""
        self._held.acquire()
        if self._is_cancelled:
            raise DecoderCancelled

    def cancel(self) -> bool:
        """Request cancellation. Returns True once the decoder has stopped writing."""
        self._is_cancelled = True
        if is_free := self._held.acquire(blocking=False):
            self._held.release()
        return is_free


def run_decoder(
    job: Job,
    status_table: WorkerStatusTable,
    feeder: Channel,
    worker_id: int,
    token: CancellationToken | None = None,
) -> None:
    """Decode runs until the feeder closes the channel. Only a decoder thread has a `token`."""
    warning_sink.set(functools.cache(lambda text: feeder.send(messages.Notice.of(text))))
    with suppress(DecoderCancelled):
        try:
            feeder.send(messages.Started(time.monotonic_ns()))
            _Decoder(job, status_table, feeder, worker_id, token).serve()
        except Exception:  # no sample caused this, so a new decoder would fail too
            feeder.send(FatalError.of(f"A decoder cannot run:\n{traceback.format_exc()}"))


class _Decoder(Worker):
    """The state of one decoder: its queued runs and its views of both rings."""

    def __init__(
        self,
        job: Job,
        status_table: WorkerStatusTable,
        feeder: Channel,
        worker_id: int,
        token: CancellationToken | None,
    ) -> None:
        self.batch_format = copy.copy(job.batch_format)  # it gets its layout with the batch ring
        self.slots = []
        self._job = job
        self._status_table = status_table
        self._feeder = feeder
        self._worker_id = worker_id
        self._token = token
        self._may_be_abandoned = bool(token and job.options.sample_timeout)
        if not self._may_be_abandoned:  # a native call holds the token
            self.status = status_table.entry(worker_id)
        self._runs: deque[Run] = deque()
        self._is_paused = False
        self._watch = OpenWatch(self._report_opened) if job.source.opens_unknown_files else None
        self._read_ring = memoryview(b"")
        self._reserved_ring: Ring | None = None  # the batch ring, unless it is sparse

    def serve(self) -> None:
        """Load each run that the feeder sends, and report it."""
        self._status_table.begin(self._worker_id, STARTING)
        self._job.source.start_worker(self._worker_id)
        self._status_table.clear(self._worker_id)
        try:
            loader, self._blocked = run_loader_for(self._job, self), system.BlockedClock()
            with closing(self._blocked), loader.fetcher.hooks():
                while True:
                    self._feeder.send(self._load(loader, self._next_run()))
        finally:
            self._job.source.stop_worker()

    def _load(self, loader: RunLoader, run: Run) -> RunDone:
        self._started = self._clocks()
        with self._watch.watching() if self._watch else nullcontext():
            report = loader.load(self._tasks_of(run), run.slot)
        self._status_table.clear(self._worker_id)
        wall, cpu, blocked, from_disk = map(operator.sub, self._clocks(), self._started)
        return RunDone(wall, cpu, max(0, blocked), from_disk, report.dumps())

    def _report_opened(self, opened: list[Opened]) -> None:
        """Tell the consumer what slow samples open, and wait here while it sweeps the disk."""
        self._feeder.send(messages.OpenedFiles(pickle.dumps(opened)))
        with suppress(DecoderCancelled):  # the batch is finished first, as in PyTorch
            self._receive(wait=False)
            while self._is_paused:
                self._receive()

    def _clocks(self) -> tuple[int, int, int, int]:
        blocked = self._blocked.nanoseconds()
        return time.monotonic_ns(), time.thread_time_ns(), blocked, system.disk_bytes()

    def _next_run(self) -> Run:
        while not self._runs:
            self._receive()
        if self._token:  # in a native run, a thread has no other chance to be cancelled
            self._token.release()
            self._token.acquire()
        run = self._runs.popleft()
        if self._reserved_ring:
            self._reserved_ring.map_pages(run.slot)
        return run

    def _receive(self, *, wait: bool = True) -> None:
        """Wait for messages from the feeder, and store what they carry."""
        try:
            received = self._feeder.receive(wait=wait)
        except EOFError:
            raise DecoderCancelled from None
        for message in received:
            if isinstance(message, Run):
                self._runs.append(message)
            elif isinstance(message, messages.Pause):
                self._is_paused = bool(message.is_paused)
            elif isinstance(message, messages.Span):
                self.batch_format.span = message.bits
            elif isinstance(message, ReadRing):
                self._read_ring = memoryview(self._job.resources.map(message).block.mapping)
            elif isinstance(message, BatchRing):
                self._map_batch_ring(message)

    def _map_batch_ring(self, message: BatchRing) -> None:
        batch_format = self.batch_format
        batch_format.attach(functools.partial(Ring, message.fd, message.slots, message.slot_bytes))
        batch_format.layout = pickle.loads(message.layout)
        ring = self._job.resources.map(message)
        self._reserved_ring = None if self._job.source.traits.loads_batches else ring
        slots = [np.frombuffer(slot, np.uint8) for slot in ring.all_slots()]
        self.slots = list(map(batch_format.columns, slots))

    def _tasks_of(self, run: Run) -> list[Task]:
        tasks = []
        for task_id, place, index, row, offset, length in TASK.iter_unpack(run.tasks):
            data: Any = run.keys or None
            if offset != NOT_STORED:
                data = self._read_ring[offset : offset + length]
                if self._may_be_abandoned:  # it then loses its slots, and could cache other bytes
                    data = memoryview(bytes(data))
            tasks.append(Task(task_id, run.epoch, place, index, row, data))
        return tasks

    def begin(self, task: Task) -> Any:
        if self._status_table.is_stopped:
            raise DecoderCancelled
        self._status_table.begin(self._worker_id, task.task_id)
        return task.data

    def call(self, user_code: Callable[..., _Result], *arguments: object) -> _Result:
        """A thread releases its token meanwhile, so that it can be cancelled."""
        if not self._token:
            return user_code(*arguments)
        self._token.release()
        try:
            return user_code(*arguments)
        finally:
            self._token.acquire()

    def write(self, value: Any, task: Task, slot: int) -> bytes | None:
        if not self.slots:
            self._await_batch_ring(self.call(self._found_layout, value, task.sample), task)
        write = self._write_privately if self._may_be_abandoned else self.batch_format.write
        objects = write(value, self.slots[slot], task.row)
        return self.call(messages.dumps, objects) if objects else None

    def is_fatal(self, error: BaseException) -> bool:
        if isinstance(error, SystemExit | KeyboardInterrupt):
            # A worker that cannot be replaced exits at sys.exit() and Ctrl-C, as PyTorch's does.
            return self._job.source.traits.is_stateful
        return isinstance(error, _CannotRun) or not isinstance(error, Exception)

    def _write_privately(self, value: object, columns: Columns, row: int) -> list[object]:
        # Writing may run the user's code too, such as the reads of an image that is not loaded.
        private = [np.empty_like(column[:1]) for column in columns]
        objects = self.call(self.batch_format.write, value, private, 0)
        for column, written in zip(columns, private, strict=True):
            column[row] = written[0]
        return objects

    def _found_layout(self, sample: object, index: int) -> messages.FoundLayout:
        given = self.batch_format.layout
        layout = given.checked(sample) if given else Layout.of(sample, self._job.source.name(index))
        return messages.FoundLayout(layout.nbytes(self.batch_format.rows), messages.dumps(layout))

    def _await_batch_ring(self, found: messages.FoundLayout, task: Task) -> None:
        """Send the first sample's layout to the feeder, and wait for the batch ring."""
        self._status_table.clear(self._worker_id)  # this wait must not count towards a timeout
        try:
            self._feeder.send(found)
            while not self.slots:
                self._receive()
        except Exception as error:
            raise _CannotRun from error
        self._started = self._clocks()
        self._status_table.begin(self._worker_id, task.task_id)
