"""The feeder: one loop that carries out the scheduler's decisions.

It never waits to send, so it cannot deadlock with a consumer or decoder that is sending to it.
"""

from __future__ import annotations

import functools
import operator
import pickle
import time
import traceback
from contextlib import ExitStack, closing, suppress

from ... import system
from ...datasets.readers import ByteReader
from ...diagnostics.usage import Usage
from ...errors import ShmLoaderError, WorkerError
from .. import sizing
from ..fetcher import reader_for
from ..ipc import messages
from ..ipc.channel import Channel, ChannelPoller
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from ..reports import BatchOutcome
from .decoder_pool import DecoderPool
from .prefetch_stage import PrefetchStage
from .read_stage import ReadStage
from .ring_stage import RingStage
from .scheduler import Batch, Scheduler
from .watchdog import Watchdog


def run_feeder(
    job: Job, status_table: WorkerStatusTable, consumer: Channel, supervisor: Channel
) -> None:
    """Run the feeder until the consumer or the supervisor closes its channel."""
    # A thread must close all that it opens, even if it fails halfway through starting.
    with consumer, supervisor, ExitStack() as cleanup, suppress(EOFError):
        try:
            _Feeder(job, status_table, consumer, supervisor, cleanup).serve()
        except EOFError:
            raise
        except Exception as error:
            consumer.send(messages.FatalError.of(_as_loader_error(error)))
            while True:  # wait to be stopped: an exit now would be reported as a crash
                consumer.receive()


def _as_loader_error(error: Exception) -> ShmLoaderError:
    if isinstance(error, ShmLoaderError):
        return error
    reason = error if isinstance(error, OSError) else "".join(traceback.format_exception(error))
    return WorkerError(f"The feeder cannot go on: {reason}")


class _Feeder:
    """Connects the scheduler to the consumer, the readers and the decoders."""

    def __init__(
        self,
        job: Job,
        status_table: WorkerStatusTable,
        consumer: Channel,
        supervisor: Channel,
        cleanup: ExitStack,
    ) -> None:
        self._job = job
        self._consumer = consumer
        self._poller = cleanup.enter_context(closing(ChannelPoller()))
        cleanup.callback(vars(self).clear)  # its parts refer back to it, so break the cycles
        self._post_to_consumer = functools.partial(self._poller.post, consumer)
        self._scheduler = scheduler = Scheduler(reads=job.source.reader is not None)
        self._decoders = decoders = DecoderPool(
            job,
            scheduler,
            status_table,
            self._poller,
            supervisor,
            self._open_batch_ring,
            self._post_to_consumer,
        )
        with ExitStack() as first:  # the decoders must not wait for a slow read to stop
            first.callback(decoders.close)
            self._read_stage = read_stage = self._make_read_stage()
            cleanup.callback(read_stage.readers.close)
            cleanup.push(first.pop_all())
        self._watchdog = Watchdog(job, read_stage.readers, decoders, self._warn)
        self._meter = Meter(scheduler, read_stage, decoders)
        self._capacity = messages.Capacity(job.n_readers, job.n_decoders, 0, 0)
        self._batch_rows = 4 * job.batch_format.rows  # a guess, until the batch ring exists
        self._longest_run, self._is_paused = 1, False
        self._poller.watch(consumer, self._receive_from_consumer)
        self._poller.watch(read_stage.readers, read_stage.readers.clear_wakeup)

    def _make_read_stage(self) -> ReadStage:
        if isinstance(reader := reader_for(self._job), ByteReader):
            return RingStage(self._job, self._scheduler, reader, self._decoders.announce)
        return PrefetchStage(self._job, self._scheduler, self._warn)

    def serve(self) -> None:
        """Start the workers and run the loop. It ends only with an exception, normally EOFError."""
        self._decoders.start()
        self._read_stage.readers.resize(self._job.n_readers)
        self._post_to_consumer(messages.Started(time.monotonic_ns()))
        if self._job.source.traits.loads_batches:
            self._open_sparse_ring()
        while True:
            self._watchdog.check(is_paused=self._is_paused)
            self._read_stage.pass_on_what_is_read()
            self._report_batches()
            self._decoders.hand_out(self._longest_run)
            self._adapt()
            self._poller.flush()
            if not self._is_paused:
                self._read_stage.hand_out(self._longest_run, is_urgent=self._decoders.has_room)
            self._meter.observe()
            self._poller.wait(self._watchdog.interval)

    def _warn(self, text: str) -> None:
        self._post_to_consumer(messages.Notice.of(text))

    def _receive_from_consumer(self) -> None:
        for message in self._consumer.receive(wait=False):
            if isinstance(message, messages.Request):
                self._request(message)
            elif isinstance(message, messages.Paths):
                self._read_stage.add_paths(message)
            elif isinstance(message, messages.Pause):
                self._is_paused = bool(message.is_paused)
                self._decoders.tell_all(message)
            elif isinstance(message, messages.Span):
                self._decoders.tell_all(message)
            elif isinstance(message, messages.Release):
                self._scheduler.release(message.slot)
            elif isinstance(message, messages.Cancel):
                self._scheduler.cancel()
                self._read_stage.cancel()
            elif isinstance(message, messages.EpochStarted):
                self._meter.restart(message.period)

    def _request(self, request: messages.Request) -> None:
        indices, spares = messages.integers(request.indices), messages.integers(request.spares)
        places = messages.integers(request.places)
        places = places or range(request.start, request.start + len(indices))
        outcome = BatchOutcome(self._job.substitutes(request.epoch, places, spares))
        batch = Batch(request.batch_id, request.epoch, places, outcome, request.keys)
        self._read_stage.request(request, self._scheduler.request(batch, indices))

    def _report_batches(self) -> None:
        """Send any finished batches, after the statistics that cover them."""
        if finished := self._scheduler.take_finished():
            self._post_to_consumer(self._meter.take())
        for batch in finished:
            cached, report = self._job.cache.used if self._job.cache else 0, batch.outcome.report
            ready = messages.BatchReady(batch.batch_id, batch.slot, cached, report.dumps())
            self._post_to_consumer(ready)

    def _fit_runs(self) -> None:
        """Choose the longest run that leaves enough slots for every decoder."""
        read_slots = self._read_stage.size.slots
        longest = sizing.longest_run(self._batch_rows, read_slots, self._decoders.count)
        self._longest_run = sizing.even_run(longest, self._job.batch_format.rows)

    def _adapt(self) -> None:
        """Tune the numbers of workers, and tell the consumer about any change."""
        scheduler, decoders, read_stage = self._scheduler, self._decoders, self._read_stage
        if scheduler.has_batch_ring:
            decoders.adapt()
            starve = decoders.are_ahead_of_readers and not self._is_paused
            if slow_reads := read_stage.adapt(decoders_starve=starve):
                self._post_to_consumer(slow_reads)
        capacity = read_stage.readers.count, decoders.count, *read_stage.size
        if capacity != self._capacity:
            self._capacity = messages.Capacity(*capacity)
            self._post_to_consumer(self._capacity)
            self._fit_runs()

    def _open_batch_ring(self, found: messages.FoundLayout) -> None:
        """Allocate the batch ring for the layout that a decoder found."""
        job = self._job
        size = sizing.batch_ring(job.options, job.n_decoders, job.samples, found.batch_bytes)
        sizing.check_fits("batch", size, "batch_slots or batch_size")
        slots = 1 if sizing.grows(job.options, size) else size.slots
        fd = sizing.allocate_ring("batch", size, "batch_slots or batch_size", reserved=slots)
        self._open(messages.BatchRing(fd, *size, found.layout), slots)

    def _open_sparse_ring(self) -> None:
        """Allocate a ring for batches of any size. Only the written part of a slot uses memory."""
        slots = self._job.options.batch_slots or 1
        size = sizing.sparse_ring(slots)
        fd = system.nameless_memory(size.nbytes)
        self._open(messages.BatchRing(fd, *size, pickle.dumps(None)), slots)

    def _open(self, ring: messages.BatchRing, slots: int) -> None:
        """Send the batch ring to the decoders and the consumer, and use its first `slots` slots."""
        self._decoders.announce(ring)
        self._post_to_consumer(ring)
        self._scheduler.open(slots)
        self._batch_rows = ring.slots * self._job.batch_format.rows
        self._fit_runs()


class Meter:
    """Adds up the time that workers and slots spend in each state. The feeder sees every change."""

    def __init__(self, scheduler: Scheduler, read_stage: ReadStage, decoders: DecoderPool) -> None:
        self._scheduler = scheduler
        self._read_stage = read_stage
        self._decoders = decoders
        self._levels = Usage()  # how many workers or slots are in each state just now
        self.restart(0)

    def restart(self, period: int) -> None:
        """Discard the totals, and measure from now for this epoch."""
        self._period = period
        self._since = time.monotonic_ns()
        self._totals = [0] * len(self._levels)
        self._peak_read_slots, self._peak_batch_slots = self._scheduler.slots_in_use
        self._counted = self._counters()

    def observe(self) -> None:
        """Record the state that holds until the next call."""
        scheduler, readers, decoders = self._scheduler, self._read_stage.readers, self._decoders
        idle_readers, idle_decoders = readers.idle, decoders.idle
        blocked_readers = idle_readers if scheduler.has_unread else 0
        starved = bool(idle_decoders) and scheduler.a_batch_slot_awaits_reads
        blocked_decoders = idle_decoders if scheduler.lacks_a_batch_slot and not starved else 0
        read_slots, batch_slots = scheduler.slots_in_use
        levels = Usage(
            elapsed=1,
            reading=readers.count - idle_readers,
            readers_getting=idle_readers - blocked_readers,
            readers_putting=blocked_readers,
            decoding=decoders.count - idle_decoders,
            decoders_getting=idle_decoders - blocked_decoders,
            decoders_putting=blocked_decoders,
            decoders_starved=idle_decoders if starved and idle_readers < readers.count else 0,
            read_slots=read_slots,
            batch_slots=batch_slots,
        )
        if levels != self._levels:
            self._advance()
            self._levels = levels
            self._peak_read_slots = max(self._peak_read_slots, read_slots)
            self._peak_batch_slots = max(self._peak_batch_slots, batch_slots)

    def take(self) -> Usage:
        """Return the usage since the last `take` or `restart`."""
        self._advance()
        bytes_read, disk_bytes, blocked = map(operator.sub, self._counters(), self._counted)
        usage = Usage._make(self._totals)._replace(
            period=self._period,
            restarts=self._decoders.take_restarts(),
            peak_read_slots=self._peak_read_slots,
            peak_batch_slots=self._peak_batch_slots,
            bytes_read=bytes_read,
            disk_bytes=disk_bytes,
            decoders_blocked=blocked,
        )
        self.restart(self._period)
        return usage

    def _counters(self) -> tuple[int, ...]:
        from_disk = system.disk_bytes() + self._decoders.disk_bytes
        return self._read_stage.bytes_read, from_disk, self._decoders.blocked

    def _advance(self) -> None:
        """Add the time since the last call to the totals, weighted by the current levels."""
        now = time.monotonic_ns()
        elapsed, self._since = now - self._since, now
        self._totals = [
            total + level * elapsed for total, level in zip(self._totals, self._levels, strict=True)
        ]
