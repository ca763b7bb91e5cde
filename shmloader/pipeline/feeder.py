"""The feeder process: one loop that carries out the scheduler's decisions.

It never waits to send, so it cannot deadlock with a batcher or decoder that is sending to it.
"""

from __future__ import annotations

import functools
import pickle
import selectors
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from .. import system
from ..datasets.access import store
from ..errors import Failure, ShmLoaderError, WorkerError, describe_exit
from ..memory import block
from ..memory.ring import Ring
from . import messages, sizing
from .channel import Channel
from .job import Job
from .messages import (
    TASK,
    BatchRing,
    Broken,
    Cancel,
    DecoderExited,
    Done,
    Filled,
    FoundLayout,
    ReadRing,
    Release,
    Request,
    Run,
    StartDecoder,
    Started,
)
from .readers import Readers
from .scheduler import Scheduler, Task

_RUNS_PER_DECODER = 2  # one in hand and one queued, so that it never waits for the feeder
_LONGEST_RUN = 128


def run_feeder(job: Job, batcher: Channel, supervisor: Channel) -> None:
    with suppress(EOFError):
        try:
            _Feeder(job, batcher, supervisor).serve()
        except ShmLoaderError as error:
            batcher.send(Broken(pickle.dumps(error)))
            while True:  # leaving now would be reported as a crash
                batcher.receive()


@dataclass
class _Seat:
    """A decoder, as the feeder sees it."""

    number: int
    channel: Channel
    runs: deque[list[Task]] = field(default_factory=deque)


class _Feeder:
    def __init__(self, job: Job, batcher: Channel, supervisor: Channel) -> None:
        self._job = job
        self._batcher = batcher
        self._supervisor = supervisor
        self._scheduler = Scheduler(reads=job.access.splits)
        self._readers = Readers(job.access, job.n_readers if job.access.splits else 0)
        self._read_pace, self._decode_pace = sizing.Pace(0.002), sizing.Pace(0.015)
        self._longest_run = 1
        self._rings: list[ReadRing | BatchRing] = []
        self._selector = selectors.DefaultSelector()
        self._backlogged: set[Channel] = set()
        self._watch(batcher, self._hear_batcher)
        self._watch(supervisor, self._hear_supervisor)
        self._watch(self._readers, self._hear_readers)
        self._seats = [self._start_decoder(number) for number in range(job.n_decoders)]

    def serve(self) -> None:
        self._post(self._batcher, Started(time.monotonic_ns()))
        while True:
            self._report_batches()
            self._hand_out_runs()
            self._flush()
            self._hand_out_reads()
            for key, events in self._selector.select():
                if events & selectors.EVENT_READ:
                    key.data()

    # Listening

    def _watch(self, source: Channel | Readers, handler: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _hear_batcher(self) -> None:
        for message in self._batcher.receive():
            if isinstance(message, Request):
                indices = memoryview(message.indices).cast("q")
                self._scheduler.request(message.serial, message.epoch, message.start, indices)
            elif isinstance(message, Release):
                self._scheduler.release(message.slot)
            elif isinstance(message, Cancel):
                self._scheduler.cancel()

    def _hear_readers(self) -> None:
        for run, results, seconds in self._readers.collect():
            self._read_pace.record(len(run), seconds)
            for task, result in zip(run, results, strict=True):
                if isinstance(result, Failure):
                    self._scheduler.read_failed(task, result)
                    continue
                ring = self._readers.ring or self._make_read_ring(result)
                if not isinstance(result, int):
                    result = store(result, ring.slot(task.read_slot))
                self._scheduler.was_read(task, result if result <= ring.slot_bytes else None)

    def _hear_decoder(self, seat: _Seat) -> None:
        try:
            received = seat.channel.receive()
        except EOFError:  # the supervisor will say why
            self._backlogged.discard(seat.channel)
            self._selector.unregister(seat.channel)
            return
        for message in received:
            if isinstance(message, Done):
                run = seat.runs.popleft()
                self._decode_pace.record(len(run), message.nanoseconds / 1e9)
                self._scheduler.was_decoded(run, messages.unpack_notes(message.notes))
            elif isinstance(message, FoundLayout):
                self._make_batch_ring(message)

    def _hear_supervisor(self) -> None:
        for message in self._supervisor.receive():
            if isinstance(message, DecoderExited):
                raise WorkerError(f"A decoder {describe_exit(message.exit_code)}.")

    # Handing out

    def _report_batches(self) -> None:
        for batch in self._scheduler.take_finished():
            notes = messages.pack_notes(batch.notes)
            self._post(self._batcher, Filled(batch.serial, batch.slot, notes))

    def _hand_out_reads(self) -> None:
        length = self._read_pace.run_length(self._longest_run)
        while self._readers.idle and self._scheduler.readable:
            self._readers.submit(self._scheduler.take_reads(length))

    def _hand_out_runs(self) -> None:
        fair_share = -(-self._scheduler.ready // len(self._seats))
        length = self._decode_pace.run_length(min(self._longest_run, fair_share))
        for depth in range(_RUNS_PER_DECODER):
            for seat in self._seats:
                if len(seat.runs) == depth:
                    if not (run := self._scheduler.take_run(length)):
                        return
                    seat.runs.append(run)
                    self._post(seat.channel, Run(b"".join(map(_pack, run))))

    def _post(self, channel: Channel, message: messages.Message) -> None:
        channel.post(message)
        self._backlogged.add(channel)

    def _flush(self) -> None:
        watched = self._selector.get_map()
        for channel in list(self._backlogged):
            channel.flush(wait=False)
            if not channel.has_unsent:
                self._backlogged.remove(channel)
            if key := watched.get(channel):
                wanted = selectors.EVENT_WRITE if channel.has_unsent else 0
                self._selector.modify(channel, selectors.EVENT_READ | wanted, key.data)

    # Decoders and rings

    def _start_decoder(self, number: int) -> _Seat:
        ours, theirs = Channel.pair()
        self._post(self._supervisor, StartDecoder(theirs.fileno(), number))
        theirs.close()
        seat = _Seat(number, ours)
        self._watch(ours, functools.partial(self._hear_decoder, seat))
        for ring in self._rings:
            self._post(ours, ring)
        return seat

    def _make_read_ring(self, first: int | memoryview) -> Ring:
        assert isinstance(first, memoryview)
        job = self._job
        size = sizing.read_ring(job.options, job.n_decoders, job.n_readers, len(first))
        fd = _allocate("read", size, "read_slots")
        self._announce(ReadRing(fd, *size))
        self._readers.ring = Ring(fd, *size)
        return self._readers.ring

    def _make_batch_ring(self, found: FoundLayout) -> None:
        job = self._job
        size = sizing.batch_ring(job.options, job.n_decoders, found.batch_bytes)
        read_slots = self._readers.ring.slots if self._readers.ring else 0
        fd = _allocate("batch", size, "batch_slots or batch_size")
        ring = BatchRing(fd, *size, read_slots, found.layout)
        self._announce(ring)
        self._post(self._batcher, ring)
        self._scheduler.open(read_slots, size.slots)
        # Leave room for every decoder's runs, and for one more each that is being read.
        room = min(read_slots or size.slots * job.rows, size.slots * job.rows)
        self._longest_run = min(_LONGEST_RUN, room // ((_RUNS_PER_DECODER + 1) * job.n_decoders))

    def _announce(self, ring: ReadRing | BatchRing) -> None:
        self._rings.append(ring)
        for seat in self._seats:
            self._post(seat.channel, ring)


def _allocate(name: str, size: sizing.RingSize, options: str) -> int:
    sizing.check_fits(name, size, system.available_memory(), options)
    try:
        return block.allocate(size.nbytes)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}."
        ) from None


def _pack(task: Task) -> bytes:
    batch, row = task.batch, task.row
    return TASK.pack(
        batch.epoch, batch.start + row, task.index, task.read_slot, task.length, batch.slot, row
    )
