"""A decoder: from a read slot to a row of a batch slot."""

from __future__ import annotations

import operator
import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

import numpy as np

from .. import fallbacks, system
from ..errors import Failure, WorkerError
from . import messages
from .board import Board
from .channel import Channel
from .job import Job
from .layout import Columns, Layout
from .leash import Dismissed, Leash
from .messages import (
    NO_SLOT,
    TASK,
    BatchRing,
    Broken,
    Done,
    FoundLayout,
    Notes,
    ReadRing,
    Run,
    Spill,
)
from .samples import SampleMaker

_Result = TypeVar("_Result")


def run_decoder(
    job: Job, board: Board, feeder: Channel, seat: int, leash: Leash | None = None
) -> None:
    """A thread has a `leash`."""
    with suppress(Dismissed), closing(system.BlockedClock()) as blocked:
        try:
            _Decoder(job, board, feeder, seat, leash, blocked).serve()
        except Exception:  # no sample's fault, so another decoder would fare no better
            error = WorkerError(f"A decoder cannot run:\n{traceback.format_exc()}")
            feeder.send(Broken(pickle.dumps(error)))


class _Decoder:
    def __init__(
        self,
        job: Job,
        board: Board,
        feeder: Channel,
        seat: int,
        leash: Leash | None,
        blocked: system.BlockedClock,
    ) -> None:
        self._leash = leash
        self._job = job
        self._rows = job.rows
        self._board = board
        self._seat = seat
        self._feeder = feeder
        job.access.enter_decoder(seat)
        self._maker = SampleMaker(job.access, job.options.seed, job.cache, in_threads=bool(leash))
        self._blocked = blocked
        self._spills: dict[int, bytes] = {}
        self._runs: deque[Run] = deque()
        self._read_slots: list[memoryview] = []
        self._batch_slots: list[Columns] = []
        self._layout: Layout | None = None
        self._started = self._gauges()

    def serve(self) -> None:
        while True:
            while not self._runs:
                self._listen()
            self._feeder.send(self._work(self._runs.popleft()))

    def _listen(self) -> None:
        try:
            received = self._feeder.receive()
        except EOFError:
            raise Dismissed from None
        for message in received:
            if isinstance(message, Run):
                self._runs.append(message)
            elif isinstance(message, Spill):
                self._spills[message.ticket] = message.data
            elif isinstance(message, ReadRing):
                self._read_slots += self._job.commons.map(message).all_slots()
            elif isinstance(message, BatchRing):
                ring = self._job.commons.map(message)
                self._layout = layout = pickle.loads(message.layout)
                slots = [np.frombuffer(slot, np.uint8) for slot in ring.all_slots()]
                self._batch_slots = [layout.columns(slot, self._rows) for slot in slots]

    def _work(self, run: Run) -> Done:
        self._started = self._gauges()
        notes = Notes.empty()
        fallbacks.take()  # a fork inherits the training process's count
        for number, task in enumerate(TASK.iter_unpack(run.tasks)):
            ticket, epoch, position, index, read_slot, length, slot, row = task
            self._board.begin(self._seat, ticket)
            data = self._data(ticket, read_slot, length)
            try:
                sample = self._off_the_leash(self._maker.make, epoch, position, index, data)
                layout = self._layout or self._offer_layout(sample, index, ticket)
                if others := layout.write(sample, self._batch_slots[slot], row):
                    notes.others[number] = self._off_the_leash(messages.dumps, others)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                notes.failures[number] = Failure.of(error)
        self._board.clear(self._seat)
        wall, cpu, blocked, disk, hits = map(operator.sub, self._gauges(), self._started)
        notes_packed = messages.pack_notes(notes)
        return Done(wall, cpu, max(0, blocked), disk, fallbacks.take(), hits, notes_packed)

    def _data(self, ticket: int, read_slot: int, length: int) -> memoryview | None:
        if ticket in self._spills:
            return memoryview(self._spills.pop(ticket))
        if read_slot == NO_SLOT:
            return None
        data = self._read_slots[read_slot][:length]
        # A thread that is given up on loses the slot, and would cache another sample's bytes.
        return memoryview(bytes(data)) if self._leash and self._job.options.sample_timeout else data

    def _off_the_leash(self, users_code: Callable[..., _Result], *arguments: object) -> _Result:
        if not self._leash:
            return users_code(*arguments)
        self._leash.let_go()
        try:
            return users_code(*arguments)
        finally:
            self._leash.take_up()

    def _gauges(self) -> tuple[int, ...]:
        clocks = time.monotonic_ns(), time.thread_time_ns(), self._blocked.nanoseconds()
        return *clocks, system.disk_bytes(), self._maker.cache_hits

    def _offer_layout(self, sample: object, index: int, ticket: int) -> Layout:
        given = self._job.layout
        layout = (
            given.tried_on(sample) if given else Layout.of(sample, self._job.access.name(index))
        )
        self._feeder.send(FoundLayout(layout.nbytes(self._rows), messages.dumps(layout)))
        self._board.clear(self._seat)  # allocating the ring is not this sample's time
        while self._layout is None:
            self._listen()
        self._started = *self._gauges()[:3], *self._started[3:]
        self._board.begin(self._seat, ticket)
        return self._layout
