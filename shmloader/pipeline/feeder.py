"""The feeder process: one loop that carries out the scheduler's decisions.

It never waits to send, so it cannot deadlock with a batcher or decoder that is sending to it.
"""

from __future__ import annotations

import functools
import pickle
import time
from contextlib import suppress

from .. import system
from ..datasets.access import store
from ..errors import Failure, ShmLoaderError, WorkerError
from ..memory import block
from ..memory.ring import Ring
from ..order import substitute
from . import messages, sizing
from .board import Board
from .channel import Channel
from .job import Job
from .messages import (
    BatchRing,
    Broken,
    Cancel,
    Filled,
    FoundLayout,
    Mark,
    ReadRing,
    Release,
    Request,
    Started,
)
from .meter import Meter
from .pool import RUNS_PER_DECODER, DecoderPool
from .readers import Readers
from .scheduler import Scheduler
from .switchboard import Switchboard
from .watchdog import Watchdog

_LONGEST_RUN = 128


def run_feeder(job: Job, board: Board, batcher: Channel, supervisor: Channel) -> None:
    with suppress(EOFError):
        try:
            _Feeder(job, board, batcher, supervisor).serve()
        except (ShmLoaderError, OSError) as error:
            if isinstance(error, OSError):
                error = WorkerError(f"The feeder process cannot go on: {error}")
            batcher.send(Broken(pickle.dumps(error)))
            while True:  # leaving now would be reported as a crash
                batcher.receive()


class _Feeder:
    def __init__(self, job: Job, board: Board, batcher: Channel, supervisor: Channel) -> None:
        options = job.options
        self._job = job
        self._batcher = batcher
        self._switchboard = Switchboard()
        self._tell_batcher = functools.partial(self._switchboard.post, batcher)
        choose = functools.partial(substitute, job.size, options.seed)
        self._scheduler = Scheduler(
            reads=job.access.splits, substitute=choose if options.on_error == "replace" else None
        )
        self._decoders = DecoderPool(
            job.n_decoders, self._scheduler, board, self._switchboard, supervisor, self._open_rings
        )
        timeout = options.sample_timeout
        self._readers = Readers(job.access, job.n_readers, may_give_up=timeout is not None)
        self._watchdog = Watchdog(timeout, self._readers, self._decoders, self._tell_batcher)
        self._meter = Meter(self._scheduler, self._readers, self._decoders)
        self._read_pace = sizing.Pace(0.002)
        self._longest_run = 1
        self._switchboard.watch(batcher, self._hear_batcher)
        self._switchboard.watch(self._readers, self._hear_readers)

    def serve(self) -> None:
        self._tell_batcher(Started(time.monotonic_ns()))
        while True:
            self._watchdog.check()
            self._report_batches()
            self._decoders.hand_out(self._longest_run)
            self._switchboard.flush()
            self._hand_out_reads()
            self._meter.observe()
            self._switchboard.wait(self._watchdog.interval)

    def _hear_batcher(self) -> None:
        for message in self._batcher.receive():
            if isinstance(message, Request):
                indices = memoryview(message.indices).cast("q")
                self._scheduler.request(message.serial, message.epoch, message.start, indices)
            elif isinstance(message, Release):
                self._scheduler.release(message.slot)
            elif isinstance(message, Cancel):
                self._scheduler.cancel()
            elif isinstance(message, Mark):
                self._meter.restart(message.mark)

    def _hear_readers(self) -> None:
        for run in self._readers.collect():
            self._read_pace.record(len(run.tasks), run.seconds)
            for task, result in zip(run.tasks, run.results, strict=True):
                if isinstance(result, Failure):
                    self._scheduler.read_failed(task, result)
                    continue
                ring = self._readers.ring
                if not isinstance(result, int):  # read while there was no ring; there may be now
                    ring = ring or self._make_read_ring(len(result))
                    result = store(result, ring.slot(task.read_slot))
                assert ring
                self._scheduler.was_read(task, result if result <= ring.slot_bytes else None)

    def _report_batches(self) -> None:
        if finished := self._scheduler.take_finished():
            self._tell_batcher(self._meter.take())
        for batch in finished:
            notes = messages.pack_notes(batch.notes)
            self._tell_batcher(Filled(batch.serial, batch.slot, batch.fallbacks, notes))

    def _hand_out_reads(self) -> None:
        length = self._read_pace.run_length(self._longest_run)
        while self._readers.idle and self._scheduler.readable:
            self._readers.submit(self._scheduler.take_reads(length))

    def _make_read_ring(self, first_length: int) -> Ring:
        job = self._job
        size = sizing.read_ring(job.options, job.n_decoders, job.n_readers, first_length)
        fd = _allocate("read", size, "read_slots")
        self._decoders.announce(ReadRing(fd, *size))
        self._readers.ring = Ring(fd, *size)
        return self._readers.ring

    def _open_rings(self, found: FoundLayout) -> None:
        job = self._job
        if job.access.splits and not self._readers.ring:  # a substitute was the first to load
            self._make_read_ring(0)
        reads = self._readers.ring
        read_slots, read_slot_bytes = (reads.slots, reads.slot_bytes) if reads else (0, 0)
        size = sizing.batch_ring(job.options, job.n_decoders, job.size, found.batch_bytes)
        fd = _allocate("batch", size, "batch_slots or batch_size")
        ring = BatchRing(fd, *size, read_slots, read_slot_bytes, found.layout)
        self._decoders.announce(ring)
        self._tell_batcher(ring)
        self._scheduler.open(read_slots, size.slots)
        # Leave room for every decoder's runs, and for one more each that is being read.
        room = min(read_slots or size.slots * job.rows, size.slots * job.rows)
        self._longest_run = min(_LONGEST_RUN, room // ((RUNS_PER_DECODER + 1) * job.n_decoders))


def _allocate(name: str, size: sizing.RingSize, options: str) -> int:
    sizing.check_fits(name, size, system.available_memory(), options)
    try:
        return block.allocate(size.nbytes)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}."
        ) from None
