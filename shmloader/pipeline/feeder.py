"""The feeder: one loop that carries out the scheduler's decisions.

It never waits to send, so it cannot deadlock with a batcher or decoder that is sending to it.
"""

from __future__ import annotations

import functools
import pickle
import resource
import time
import traceback
from contextlib import ExitStack, closing, suppress

from .. import system
from ..errors import ShmLoaderError, WorkerError
from ..order import substitute
from . import messages, sizing
from .allocation import allocate_ring
from .board import Board
from .channel import Channel
from .intake import Intake
from .job import Job
from .messages import (
    BatchRing,
    Broken,
    Cancel,
    Capacity,
    Filled,
    FoundLayout,
    Mark,
    Release,
    Request,
    Started,
)
from .meter import Meter
from .packed import PackedLayout
from .pool import RUNS_PER_DECODER, DecoderPool
from .scheduler import Scheduler
from .switchboard import Switchboard
from .watchdog import Watchdog

_LONGEST_RUN = 128


def run_feeder(job: Job, board: Board, batcher: Channel, supervisor: Channel) -> None:
    # A thread must close all that it opens, even if it fails halfway through starting.
    with batcher, supervisor, ExitStack() as cleanup, suppress(EOFError):
        try:
            _Feeder(job, board, batcher, supervisor, cleanup).serve()
        except EOFError:
            raise
        except Exception as error:
            batcher.send(Broken(pickle.dumps(_explained(error))))
            while True:  # leaving now would be reported as a crash
                batcher.receive()


def _explained(error: Exception) -> ShmLoaderError:
    if isinstance(error, ShmLoaderError):
        return error
    reason = error if isinstance(error, OSError) else "".join(traceback.format_exception(error))
    return WorkerError(f"The feeder cannot go on: {reason}")


class _Feeder:
    def __init__(
        self, job: Job, board: Board, batcher: Channel, supervisor: Channel, cleanup: ExitStack
    ) -> None:
        options = job.options
        self._job = job
        self._batcher = batcher
        self._switchboard = cleanup.enter_context(closing(Switchboard()))
        cleanup.callback(vars(self).clear)  # its parts refer back to it
        self._tell_batcher = functools.partial(self._switchboard.post, batcher)
        choose = functools.partial(substitute, job.size, options.seed)
        self._scheduler = scheduler = Scheduler(
            reads=job.access.has_readers,
            substitute=choose if options.on_error == "replace" else None,
        )
        self._decoders = decoders = DecoderPool(
            job, scheduler, board, self._switchboard, supervisor, self._open_batch_ring
        )
        cleanup.callback(decoders.close)
        self._intake = intake = Intake(job, scheduler, decoders.announce, self._tell_batcher)
        cleanup.callback(intake.readers.close)
        self._watchdog = Watchdog(
            options.sample_timeout, intake.readers, decoders, self._tell_batcher
        )
        self._meter = Meter(scheduler, intake, decoders)
        self._capacity = Capacity(job.n_readers, job.n_decoders, 0, 0)
        self._batch_rows = 0
        self._switchboard.watch(batcher, self._hear_batcher)
        self._switchboard.watch(intake.readers, intake.readers.silence)

    def serve(self) -> None:
        self._decoders.start()
        self._intake.readers.resize(self._job.n_readers)
        self._tell_batcher(Started(time.monotonic_ns()))
        if self._job.access.whole_batches:
            self._open_sparse_ring()
        while True:
            self._watchdog.check()
            self._intake.pass_on_what_is_read()
            self._report_batches()
            longest_run = self._longest_run()
            self._decoders.hand_out(longest_run)
            self._adapt()
            self._switchboard.flush()
            self._intake.hand_out(longest_run, decoders_have_room=self._decoders.has_room)
            self._meter.observe()
            self._switchboard.wait(self._watchdog.interval)

    def _hear_batcher(self) -> None:
        for message in self._batcher.receive(wait=False):
            if isinstance(message, Request):
                indices = memoryview(message.rows)[: 8 * message.size].cast("q")
                keys = message.rows[8:] if self._job.access.whole_batches else b""
                unread = self._scheduler.request(*message[:3], indices, self._job.cache or (), keys)
                self._intake.request(message, unread)
            elif isinstance(message, Release):
                self._scheduler.release(message.slot)
            elif isinstance(message, Cancel):
                self._scheduler.cancel()
                self._intake.cancel()
            elif isinstance(message, Mark):
                self._meter.restart(message.mark)

    def _report_batches(self) -> None:
        if finished := self._scheduler.take_finished():
            self._tell_batcher(self._meter.take())
        for batch in finished:
            counts = (
                batch.fallbacks,
                batch.cache_hits,
                self._job.cache.used if self._job.cache else 0,
            )
            notes = messages.pack_notes(batch.notes)
            self._tell_batcher(Filled(batch.serial, batch.slot, *counts, notes))

    def _longest_run(self) -> int:
        """Leaves room for every decoder's runs, and for one more each that is being read."""
        room = min(self._intake.ring.slots or self._batch_rows, self._batch_rows)
        return min(_LONGEST_RUN, room // ((RUNS_PER_DECODER + 1) * self._decoders.count))

    def _adapt(self) -> None:
        scheduler, decoders, intake = self._scheduler, self._decoders, self._intake
        if scheduler.is_open:
            decoders.adapt()
            intake.adapt(
                decoders_starve=bool(decoders.idle) and scheduler.a_batch_slot_awaits_reads
            )
        capacity = intake.readers.count, decoders.count, *intake.ring
        if capacity != self._capacity:
            self._capacity = Capacity(*capacity)
            self._tell_batcher(self._capacity)

    def _open_batch_ring(self, found: FoundLayout) -> None:
        job = self._job
        size = sizing.batch_ring(job.options, job.n_decoders, job.size, found.batch_bytes)
        fd = allocate_ring("batch", size, system.available_memory(), "batch_slots or batch_size")
        self._open(BatchRing(fd, *size, found.layout))

    def _open_sparse_ring(self) -> None:
        """For batches of any size. A slot takes memory only as far as it has been written."""
        slots = self._job.options.batch_slots or 1
        size = sizing.sparse_ring(slots, resource.getrlimit(resource.RLIMIT_AS)[0])
        fd = system.nameless_memory(size.nbytes)
        self._open(BatchRing(fd, *size, pickle.dumps(PackedLayout())))

    def _open(self, ring: BatchRing) -> None:
        self._decoders.announce(ring)
        self._tell_batcher(ring)
        self._scheduler.open(ring.slots)
        self._batch_rows = ring.slots * self._job.rows
