"""The feeder: one loop that carries out the scheduler's decisions.

It never waits to send, so it cannot deadlock with a consumer or decoder that is sending to it.
"""

from __future__ import annotations

import functools
import pickle
import resource
import time
import traceback
from contextlib import ExitStack, closing, suppress

from ... import system
from ...errors import ShmLoaderError, WorkerError
from ...rng.seeds import substitute
from .. import sizing
from ..ipc import messages
from ..ipc.channel import Channel
from ..ipc.poller import ChannelPoller
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from ..sizing import allocate_ring
from .decoder_pool import RUNS_PER_DECODER, DecoderPool
from .meter import Meter
from .read_stage import ReadStage
from .scheduler import Scheduler
from .watchdog import Watchdog

_LONGEST_RUN = 128


def run_feeder(
    job: Job, status_table: WorkerStatusTable, consumer: Channel, supervisor: Channel
) -> None:
    # A thread must close all that it opens, even if it fails halfway through starting.
    with consumer, supervisor, ExitStack() as cleanup, suppress(EOFError):
        try:
            _Feeder(job, status_table, consumer, supervisor, cleanup).serve()
        except EOFError:
            raise
        except Exception as error:
            consumer.send(messages.FatalError(pickle.dumps(_explained(error))))
            while True:  # leaving now would be reported as a crash
                consumer.receive()


def _explained(error: Exception) -> ShmLoaderError:
    if isinstance(error, ShmLoaderError):
        return error
    reason = error if isinstance(error, OSError) else "".join(traceback.format_exception(error))
    return WorkerError(f"The feeder cannot go on: {reason}")


class _Feeder:
    def __init__(
        self,
        job: Job,
        status_table: WorkerStatusTable,
        consumer: Channel,
        supervisor: Channel,
        cleanup: ExitStack,
    ) -> None:
        options = job.options
        self._job = job
        self._consumer = consumer
        self._poller = cleanup.enter_context(closing(ChannelPoller()))
        cleanup.callback(vars(self).clear)  # its parts refer back to it
        self._tell_consumer = functools.partial(self._poller.post, consumer)
        choose = functools.partial(substitute, job.size, options.seed)
        # A format that collates sees to failed samples itself, inside its one task.
        replaces = options.on_error == "replace" and not job.batch_format.collates
        self._scheduler = scheduler = Scheduler(
            reads=job.source.has_readers,
            substitute=choose if replaces else None,
        )
        self._decoders = decoders = DecoderPool(
            job, scheduler, status_table, self._poller, supervisor, self._open_batch_ring
        )
        cleanup.callback(decoders.close)
        self._read_stage = read_stage = ReadStage(job, scheduler, decoders.announce, self._warn)
        cleanup.callback(read_stage.readers.close)
        self._watchdog = Watchdog(job, read_stage.readers, decoders, self._warn)
        self._meter = Meter(scheduler, read_stage, decoders)
        self._capacity = messages.Capacity(job.n_readers, job.n_decoders, 0, 0)
        self._batch_rows = 0
        self._poller.watch(consumer, self._hear_consumer)
        self._poller.watch(read_stage.readers, read_stage.readers.silence)

    def serve(self) -> None:
        self._decoders.start()
        self._read_stage.readers.resize(self._job.n_readers)
        self._tell_consumer(messages.Started(time.monotonic_ns()))
        if self._job.batch_format.collates:
            self._open_sparse_ring()
        while True:
            self._watchdog.check()
            self._read_stage.pass_on_what_is_read()
            self._report_batches()
            longest_run = self._longest_run()
            self._decoders.hand_out(longest_run)
            self._adapt()
            self._poller.flush()
            self._read_stage.hand_out(longest_run, decoders_have_room=self._decoders.has_room)
            self._meter.observe()
            self._poller.wait(self._watchdog.interval)

    def _warn(self, text: str) -> None:
        self._tell_consumer(messages.Notice(text.encode(errors="backslashreplace")))

    def _hear_consumer(self) -> None:
        for message in self._consumer.receive(wait=False):
            if isinstance(message, messages.Request):
                indices = memoryview(message.rows)[: 8 * message.size].cast("q")
                keys = message.rows[8:] if self._job.batch_format.collates else b""
                unread = self._scheduler.request(*message[:3], indices, self._job.cache or (), keys)
                self._read_stage.request(message, unread)
            elif isinstance(message, messages.Release):
                self._scheduler.release(message.slot)
            elif isinstance(message, messages.Cancel):
                self._scheduler.cancel()
                self._read_stage.cancel()
            elif isinstance(message, messages.EpochStarted):
                self._meter.restart(message.epoch_id)

    def _report_batches(self) -> None:
        if finished := self._scheduler.take_finished():
            self._tell_consumer(self._meter.take())
        for batch in finished:
            counts = (
                batch.fallbacks,
                batch.cache_hits,
                self._job.cache.used if self._job.cache else 0,
            )
            report = messages.dump_report(batch.report)
            self._tell_consumer(messages.BatchReady(batch.batch_id, batch.slot, *counts, report))

    def _longest_run(self) -> int:
        """Leaves room for every decoder's runs, and for one more each that is being read."""
        room = min(self._read_stage.ring.slots or self._batch_rows, self._batch_rows)
        return min(_LONGEST_RUN, room // ((RUNS_PER_DECODER + 1) * self._decoders.count))

    def _adapt(self) -> None:
        scheduler, decoders, read_stage = self._scheduler, self._decoders, self._read_stage
        if scheduler.is_open:
            decoders.adapt()
            read_stage.adapt(
                decoders_starve=bool(decoders.idle) and scheduler.a_batch_slot_awaits_reads
            )
        capacity = read_stage.readers.count, decoders.count, *read_stage.ring
        if capacity != self._capacity:
            self._capacity = messages.Capacity(*capacity)
            self._tell_consumer(self._capacity)

    def _open_batch_ring(self, found: messages.FoundLayout) -> None:
        job = self._job
        size = sizing.batch_ring(job.options, job.n_decoders, job.size, found.batch_bytes)
        fd = allocate_ring("batch", size, system.available_memory(), "batch_slots or batch_size")
        self._open(messages.BatchRing(fd, *size, found.layout))

    def _open_sparse_ring(self) -> None:
        """For batches of any size. A slot takes memory only as far as it has been written."""
        slots = self._job.options.batch_slots or 1
        size = sizing.sparse_ring(slots, resource.getrlimit(resource.RLIMIT_AS)[0])
        fd = system.nameless_memory(size.nbytes)
        self._open(messages.BatchRing(fd, *size, pickle.dumps(None)))

    def _open(self, ring: messages.BatchRing) -> None:
        self._decoders.announce(ring)
        self._tell_consumer(ring)
        self._scheduler.open(ring.slots)
        self._batch_rows = ring.slots * self._job.batch_format.rows
