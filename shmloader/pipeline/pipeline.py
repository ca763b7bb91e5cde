"""The entrance to the workers. This code runs in the training process."""

from __future__ import annotations

import copy
import functools
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from .. import interrupts
from ..batch.formats import WrittenRows
from ..batch.records import BatchRequest, LoadedBatch
from ..datasets.source import SampleSource
from ..diagnostics.counters import EpochCounters
from ..diagnostics.usage import SlowReads, Usage
from ..errors import Failure, ShmLoaderError, WorkerError, describe_exit, warn
from ..memory.leases import Leases
from ..memory.ring import Ring, RingSize
from ..options import Options
from ..prefetch.planner import Planner
from .backends.choice import start_workers
from .backends.worker_group import NOTICE_AFTER, WorkerGroup, slow_start
from .ipc import messages
from .ipc.channel import wait_for
from .ipc.messages import BatchReady, Capacity, FatalError, Release
from .job import Job, Launch
from .reports import Report
from .sizing import RingGrowth, grows

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

_LIVENESS_CHECK = 0.5  # seconds; a stray fork may hold the sockets of dead workers open


class Pipeline:
    """Running workers that load batches. `submit` requests them, and `get` returns them in order.

    The workers start when it is made, but with a `launch` the decoders wait for `start_decoders`.
    They all stop at `close`, or when it is garbage-collected.
    """

    def __init__(self, job: Job, launch: Launch | None) -> None:
        self.batch_format = copy.copy(job.batch_format)  # it gets the layout that the workers find
        self.pending: deque[BatchRequest] = deque()  # submitted, and not yet returned by `get`
        self.startup_seconds = 0.0
        self.last_arrival = 0.0  # when `get` last learned of a finished batch, in monotonic time
        self.is_waiting = False  # while it is, an exception from a signal leaves all intact
        self.ring: Ring | None = None  # the batch ring, once the workers have made it
        self._job = job
        self._steps = job.source.steps
        self._launched = time.monotonic_ns()
        self._oldest_id = 0  # of pending[0]; the other ids follow it
        self._ready: dict[int, BatchReady] = {}
        self._peeked: LoadedBatch | None = None  # pending[0], if `peek` has assembled it
        self._notices: set[messages.Notice] = set()
        self._leases: Leases | None = None
        self._growth: RingGrowth | None = None
        self._capacity = Capacity(job.n_readers, job.n_decoders, 0, 0)
        self._counters = EpochCounters(0, {})
        self._planner: Planner | None = None
        self._announced = 0  # the paths of all batches with a lower id have been sent
        self._period = 0  # counts the calls of `report_to`, to tell which one a Usage belongs to
        self._workers = start_workers(job, launch)
        self.on_close = [job.resources.forget_rings]  # these are called last to first
        # The cleanup must not refer to the dataset, which may itself refer to the loader.
        cleanup = functools.partial(_close, self._workers, self.on_close)
        self._finalizer = interrupts.Finalizer(self, cleanup, at_exit=True)

    @property
    def processes(self) -> list[BaseProcess]:
        """The decoders that this process has started itself."""
        return self._workers.processes

    @property
    def has_ended(self) -> bool:
        """Whether the workers have stopped by themselves, as they do at Ctrl-C."""
        exit_codes = {decoder.exitcode for decoder in self.processes}  # they end first
        return exit_codes == {0} or self._workers.exit_code() is not None

    def start_decoders(self) -> None:
        """Call this once, and outside `interrupts.postponed()`."""
        self._workers.start_decoders(self._job, range(self._job.n_decoders))

    def submit(self, *requests: BatchRequest) -> None:
        """Ask the workers for these batches, and give them back the slots that are free again."""
        feeder = self._workers.feeder
        for slot in self._leases.collect() if self._leases else ():
            feeder.post(Release(slot))
        for request in requests:
            feeder.post(messages.Request.of(self._oldest_id + len(self.pending), request))
            self.pending.append(request)
        self._send_paths()
        feeder.flush(wait=False)
        self._workers.control.flush()  # a fresh interpreter waits for its job

    def get(self, seconds: float) -> LoadedBatch | None:
        """Return the oldest pending batch, or None if it is not ready after one wait.

        The wait ends after `seconds` at the latest, and earlier at any message from the workers.
        The caller can then submit more, since `prefetch_depth` may have grown.
        """
        if growth := self._growth:
            while growth.slots < growth.wanted(self._oldest_id) and self.add_slot():
                pass
        is_here = self._peeked or self._oldest_id in self._ready
        self._listen(0 if is_here else min(seconds, _LIVENESS_CHECK))
        if batch := self._peeked:
            self._peeked = None
        elif ready := self._ready.pop(self._oldest_id, None):
            batch = self._assemble(self.pending[0].indices.tolist(), ready)
        else:
            return None
        self._oldest_id += 1
        self.pending.popleft()
        return batch

    def peek(self) -> LoadedBatch | None:
        """Return the batch that `get` will return next, if it has arrived. It never waits."""
        if ready := self._ready.pop(self._oldest_id, None):
            try:
                self._peeked = self._assemble(self.pending[0].indices.tolist(), ready)
            except Exception as error:  # it is raised in the batch's turn
                self._peeked = LoadedBatch(error=error.with_traceback(None))
        return self._peeked

    def add_slot(self) -> bool:
        """Bring one more slot of a growing batch ring into use. Returns whether it could."""
        if not (self._growth and self._leases):
            return False
        with interrupts.postponed():  # or the next call could release the same slot again
            if not self._growth.add_slot():
                return False
            self._workers.feeder.post(Release(self._leases.slots))
            self._workers.feeder.flush(wait=False)
            self._leases.slots += 1
        self._report_sizes()
        return True

    def _usual_slots(self, slots: int) -> int:
        """Return how many of a batch ring's slots are no spares."""
        return self._job.options.batch_slots or slots

    def close(self) -> None:
        """Stop the workers. Batches that are still in use stay valid."""
        self._finalizer.run()

    def cancel(self) -> None:
        """Drop all pending requests."""
        if self.pending:
            self._oldest_id += len(self.pending)
            self.pending.clear()
            self._peeked = None
            if (
                not self._job.source.traits.is_stateful
            ):  # then they are loaded, and dropped on arrival
                self._workers.feeder.post(messages.Cancel())
            while self._ready:
                self._discard(self._ready.popitem()[1])

    def prefetch_depth(self, lookahead: int) -> int:
        """Return how many pending requests fill both rings and cover `lookahead` samples."""
        samples = self._capacity.read_slots + (lookahead if self._job.source.reader else 0)
        slots = self._usual_slots(self.ring.slots) if self.ring else 1
        return slots + -(-samples // self.batch_format.rows)

    def can_serve(self, source: SampleSource, options: Options) -> bool:
        """Return whether these workers can be kept for an epoch with this source and options."""
        job = self._job
        if job.source.traits.is_stateful:
            return True
        return (job.size, job.options, self._steps) == (source.size, options, source.steps)

    def use_span(self, span: int) -> None:
        """Change the `span` of the workers' batch format."""
        if span != self.batch_format.span:
            self.batch_format.span = span
            self._tell_feeder(messages.Span(span))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within this block, the workers leave slow storage to this process, which may `poll`."""
        try:
            self._tell_feeder(messages.Pause(True))
            self.is_waiting = True
            yield
            self.is_waiting = False
        finally:
            self._tell_feeder(messages.Pause(False))

    def poll(self) -> None:
        """Raise WorkerError if the workers have failed."""
        self.is_waiting = False
        self._listen(0)
        self.is_waiting = True

    def _tell_feeder(self, message: messages.Message) -> None:
        with interrupts.postponed(), suppress(OSError):  # the pipeline may have been closed
            self._workers.feeder.send(message)

    def _send_paths(self) -> None:
        """Tell the feeder which files the pending batches will open, if that is known and helps."""
        if not (self._planner and self._planner.prefetches):
            return
        for batch_id, request in enumerate(self.pending, self._oldest_id):
            if batch_id >= self._announced and batch_id not in self._ready:
                paths = self._planner.paths_for(self._job.source.keys_of(request))
                if joined := os.fsencode("\0".join(paths)):
                    self._workers.feeder.post(messages.Paths(batch_id, joined))
                self._announced = batch_id + 1

    def _upcoming_keys(self) -> Sequence[Any]:
        return self._job.source.keys_of(self.pending[-1]) if self.pending else ()

    def report_to(self, counters: EpochCounters, planner: Planner) -> None:
        """From now on, add all statistics to `counters`, and tell `planner` of slow storage."""
        self._planner = planner
        if counters is not self._counters:
            self._counters, self._period = counters, self._period + 1
            self._workers.feeder.post(messages.EpochStarted(self._period))
            self._report_sizes()

    def _discard(self, ready: BatchReady) -> None:
        """Free a cancelled batch. A worker keeps what it shares with one until it is unpickled."""
        if not self._job.source.traits.is_stateful:
            return self._workers.feeder.post(Release(ready.slot))
        with suppress(Exception):
            self._assemble([0], ready)

    def _assemble(self, asked: list[int], ready: BatchReady) -> LoadedBatch:
        """Make the batch whose tasks had these indices."""
        report = Report.loads(ready.report)
        self._counters.add_tally(report.tally)
        for row, pickled in report.objects.items():
            try:
                report.objects[row] = pickle.loads(pickled)
            except Exception as error:
                report.failures.setdefault(row, Failure.of(error))
                report.replaced.pop(row, None)
        if rows := report.written_rows(len(asked)):
            batch = self._lend(ready, rows)
        else:
            self._workers.feeder.post(Release(ready.slot))
            batch = LoadedBatch()
        # A task that is a whole batch fails only by a crash, a timeout or pickling.
        return report.annotate(batch, asked, fatal=self._job.source.traits.loads_batches)

    def _lend(self, ready: BatchReady, rows: WrittenRows) -> LoadedBatch:
        """Make a batch of views of the slot. The slot is leased for as long as any view lives."""
        assert self._leases
        while self._leases.exhausted and self.add_slot():
            pass
        counters, must_copy = self._counters, self._leases.exhausted
        counters.copies += must_copy
        counters.side_path_samples += sum(map(bool, rows.values()))
        counters.cache_bytes = max(counters.cache_bytes, ready.cache_bytes)
        columns = self.batch_format.columns(self._leases.lend(ready.slot))
        return self.batch_format.assemble(columns, rows, copy=must_copy)

    def _listen(self, seconds: float) -> None:
        workers, since = self._workers, time.monotonic_ns()
        self.is_waiting = True
        sentinels = [decoder.sentinel for decoder in workers.processes] if seconds else ()
        ready = wait_for([workers.control, workers.feeder, *sentinels], seconds)
        readable = [channel for channel in ready if not isinstance(channel, int)]
        self.is_waiting = False
        if seconds and not readable:
            workers.report_exits()
        if self._growth:
            self._growth.waited += time.monotonic_ns() - since
        with suppress(EOFError):
            for channel in readable:
                for message in channel.receive(wait=False):
                    self._handle(message, was_awaited=seconds > 0)
            self._warn_if_not_started()
            if readable or not seconds or workers.exit_code() is None:
                return
        raise self._cause_of_death()

    def _warn_if_not_started(self) -> None:
        if not self.startup_seconds and time.monotonic_ns() > self._launched + NOTICE_AFTER * 1e9:
            text = slow_start("The workers have not started", NOTICE_AFTER)
            self._handle(messages.Notice.of(text))

    def _handle(self, message: messages.Message, *, was_awaited: bool = False) -> None:
        if isinstance(message, BatchReady):
            self.last_arrival = time.monotonic()
            if message.batch_id >= self._oldest_id:
                self._ready[message.batch_id] = message
            else:  # it was cancelled meanwhile
                self._discard(message)
        elif isinstance(message, Usage):
            is_current = message.period == self._period  # if not, it is from between epochs
            self._counters.add(message if is_current else Usage(restarts=message.restarts))
            if self._growth:
                self._growth.note(message, was_awaited=was_awaited)
        elif isinstance(message, messages.OpenedFiles) and self._planner:
            self._planner.observe(pickle.loads(message.pickled), self._upcoming_keys)
        elif isinstance(message, SlowReads) and self._planner:
            self._planner.note_slow_reads(message)
        elif isinstance(message, messages.BatchRing):
            self._map_ring(message)
        elif isinstance(message, Capacity):
            self._capacity = message
            self._report_sizes()
        elif isinstance(message, messages.DecoderWanted):
            self._workers.start_decoders(self._job, range(message.worker_id, message.worker_id + 1))
        elif isinstance(message, messages.Started):
            self.startup_seconds = (message.monotonic_ns - self._launched) / 1e9
        elif isinstance(message, messages.Notice) and message not in self._notices:
            self._notices.add(message)  # each decoder may send the same one
            warn(message.text.decode())
        elif isinstance(message, FatalError):
            raise message.error()

    def _map_ring(self, message: messages.BatchRing) -> None:
        size = RingSize(message.slots, message.slot_bytes)
        if grows(self._job.options, size):
            self._growth = RingGrowth(message.fd, size)
            self.on_close.append(self._growth.close)
        self.ring = self._job.resources.map(message)
        slots = 1 if self._growth else self._usual_slots(message.slots)
        self._leases = Leases(self.ring, slots, has_spares=self._job.source.traits.loads_batches)
        self.on_close.append(self._leases.close)
        self.batch_format.layout = pickle.loads(message.layout)
        self._report_sizes()

    def _report_sizes(self) -> None:
        counters, capacity = self._counters, self._capacity
        read_ring = RingSize(capacity.read_slots, capacity.read_slot_bytes)
        counters.read_ring = read_ring if read_ring.slot_bytes else None
        counters.parameters |= {
            "n_readers": capacity.n_readers,
            "n_decoders": capacity.n_decoders,
            "multiprocessing_context": self._workers.context,
        }
        if self.ring and self._leases:
            counters.batch_ring = ring = RingSize(self._leases.slots, self.ring.slot_bytes)
            counters.parameters |= {"read_slots": capacity.read_slots, "batch_slots": ring.slots}

    def _cause_of_death(self) -> ShmLoaderError:
        control = self._workers.control
        with suppress(EOFError):
            while control.fileno() >= 0 and wait_for([control], 1.0):
                for message in control.receive(wait=False):
                    if isinstance(message, FatalError):
                        return message.error()
        self.close()
        fate = describe_exit(self._workers.exit_code() or 0)
        return WorkerError(f"The workers' parent process {fate}.")


def _close(workers: WorkerGroup, on_close: list[Callable[[], None]]) -> None:
    with interrupts.postponed():
        workers.stop()
        while on_close:
            on_close.pop()()
