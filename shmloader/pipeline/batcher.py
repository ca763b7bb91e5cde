"""The training process's end of the pipeline: it requests batches ahead, and lends out slots."""

from __future__ import annotations

import itertools
import math
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .. import interrupts
from ..errors import Failure, ShmLoaderError, WorkerError, describe_exit
from ..memory.leases import Leases
from ..memory.ring import Ring
from ..order import BLOCKS_MIXED, Course, Step
from . import messages
from .channel import wait_for
from .job import Job
from .layout import Layout, keep_rows
from .messages import (
    BatchRing,
    Broken,
    Cancel,
    Capacity,
    Filled,
    Mark,
    Notes,
    Notice,
    Release,
    Request,
    Started,
    Stuck,
    Usage,
)
from .sizing import RingSize
from .tally import Tally
from .workers import Workers

# Told of a batch's failures before the batch is made. It may raise.
Judge = Callable[[Step, Notes], None]

_LIVENESS_CHECK = 0.5  # in case a stray fork holds the workers' sockets open


class Batcher:
    def __init__(self, job: Job, start: Callable[[], Workers]) -> None:
        self.job = job
        self.before_close: list[Callable[[], None]] = []
        self.ring: Ring | None = None
        self._course: Course | None = None
        self.closed = False
        self.startup_seconds: float | None = None
        self._launched = time.monotonic_ns()
        self._serials = itertools.count()
        self._upcoming: Iterator[Step] = iter(())
        self._requested: deque[tuple[int, Step]] = deque()
        self._filled: dict[int, Filled] = {}
        self.layout: Layout | None = None
        self._leases: Leases | None = None
        self._capacity = Capacity(job.n_readers, job.n_decoders, 0, 0)
        self._batch_ring: RingSize | None = None
        self._tally = Tally(0, {})
        self._mark = 0
        self._workers = start()

    def report_to(self, tally: Tally) -> None:
        if tally is not self._tally:
            self._tally = tally
            self._mark += 1
            self._workers.feeder.post(Mark(self._mark))
            self._workers.feeder.flush(wait=False)
            self._describe_setup()

    def aim(self, course: Course, epoch: int, begin: int) -> None:
        """Have the workers load from this batch on, if that is not what they are doing."""
        if (
            self._requested
            and self._requested[0][1][:2] == (epoch, begin)
            and course == self._course
        ):
            return
        if self._requested:
            self._requested.clear()
            self._workers.feeder.post(Cancel())
            while self._filled:
                self._workers.feeder.post(Release(self._filled.popitem()[1].slot))
        self._course, self._upcoming = course, course.steps(epoch, begin)
        if self.job.options.persistent_workers:
            self._upcoming = itertools.chain(self._upcoming, course.steps_after(epoch))
        self._speak()
        self._workers.lifeline.flush()

    def fetch(self, judge: Judge, timeout: float) -> Any:
        """The batch that it is aimed at, without its failed rows; None if it has no others."""
        deadline = time.monotonic() + (timeout or math.inf)
        serial, step = self._requested[0]
        self._speak()
        self._listen(0)
        while serial not in self._filled:
            if (left := deadline - time.monotonic()) <= 0:
                raise WorkerError(f"DataLoader timed out after {timeout} seconds")
            self._speak()
            self._listen(min(left, _LIVENESS_CHECK))
        self._requested.popleft()
        return self._deliver(step, self._filled.pop(serial), judge)

    def close(self) -> None:
        if self.closed:
            return
        with interrupts.postponed():
            self.closed = True
            self._workers.stop()
            self.job.commons.forget_rings()
            while self.before_close:
                self.before_close.pop()()
            if self._leases:
                self._leases.close()

    def _describe_setup(self) -> None:
        tally, capacity, batches = self._tally, self._capacity, self._batch_ring
        tally.read_ring = RingSize(*capacity[2:]) if capacity.read_slot_bytes else None
        tally.batch_ring = batches
        tally.parameters |= {
            "n_readers": capacity.n_readers,
            "n_decoders": capacity.n_decoders,
            "multiprocessing_context": self._workers.context,
        }
        if batches:
            tally.parameters |= {"read_slots": capacity.read_slots, "batch_slots": batches.slots}

    def _speak(self) -> None:
        feeder = self._workers.feeder
        for slot in self._leases.collect() if self._leases else ():
            feeder.post(Release(slot))
        for step in itertools.islice(self._upcoming, self._lookahead() - len(self._requested)):
            serial = next(self._serials)
            self._requested.append((serial, step))
            rows = step.indices.tobytes() + (b"" if step.turns is None else step.turns.tobytes())
            rows += step.keys
            feeder.post(
                Request(serial, step.epoch, step.start, len(step.indices), step.settled, rows)
            )
        feeder.flush(wait=False)

    def _lookahead(self) -> int:
        """Batches to keep requested: enough for both rings, and for the blocks being mixed."""
        samples = self._capacity.read_slots
        if self._course and self.job.access.has_readers:
            samples += (BLOCKS_MIXED + 1) * self._course.block // self._course.world_size
        return (self._batch_ring.slots if self._batch_ring else 1) + -(-samples // self.job.rows)

    def _listen(self, seconds: float) -> None:
        workers = self._workers
        ready = wait_for([workers.lifeline, workers.feeder], seconds)
        try:
            for channel in ready:
                for message in channel.receive(wait=False):
                    self._handle(message)
            if ready or not seconds or workers.exit_code() is None:
                return
        except EOFError:
            pass
        raise self._cause_of_death()

    def _handle(self, message: messages.Message) -> None:
        if isinstance(message, Filled):
            if self._requested and message.serial >= self._requested[0][0]:
                self._filled[message.serial] = message
            else:  # it crossed a Cancel
                self._workers.feeder.post(Release(message.slot))
        elif isinstance(message, Usage):
            if message.mark != self._mark:  # from between two epochs
                message = Usage(restarts=message.restarts)
            self._tally.add(message)
        elif isinstance(message, BatchRing):
            self.ring = self.job.commons.map(message)
            self._leases = Leases(self.ring)
            self.layout = pickle.loads(message.layout)
            self._batch_ring = RingSize(message.slots, message.slot_bytes)
            self._describe_setup()
        elif isinstance(message, Capacity):
            self._capacity = message
            self._describe_setup()
        elif isinstance(message, Notice):
            warnings.warn(message.text.decode(), stacklevel=1)
        elif isinstance(message, Started):
            self.startup_seconds = (message.monotonic_ns - self._launched) / 1e9
        elif isinstance(message, Stuck):
            sample = self.job.access.name(message.sample)
            warnings.warn(
                f"{'Reading' if message.reading else 'Decoding'} {sample} has taken over "
                f"{message.seconds} s. Pass sample_timeout= to give up on such samples.",
                stacklevel=1,
            )
        elif isinstance(message, Broken):
            raise pickle.loads(message.error)

    def _cause_of_death(self) -> ShmLoaderError:
        workers = self._workers
        try:
            while not self.closed and wait_for([workers.lifeline], 1.0):
                for message in workers.lifeline.receive(wait=False):
                    if isinstance(message, Broken):
                        return pickle.loads(message.error)  # type: ignore[no-any-return]
        except EOFError:
            pass
        self.close()
        return WorkerError(
            f"The workers' parent process {describe_exit(workers.exit_code() or 0)}."
        )

    def _deliver(self, step: Step, filled: Filled, judge: Judge) -> Any:
        notes = messages.unpack_notes(filled.notes)
        others = _unpickle_others(notes)
        lost = notes.failures.keys() - notes.replaced
        rows = [row for row in range(len(step.indices)) if row not in lost]
        try:
            judge(step, notes)
        except Exception:
            self._workers.feeder.post(Release(filled.slot))
            raise
        if not rows:
            self._workers.feeder.post(Release(filled.slot))
            return None
        objects = [others[row] for row in rows] if others else []
        self._tally.images += len(rows)
        self._tally.side_path_samples += len(objects)
        self._tally.pillow_fallbacks += filled.fallbacks
        self._tally.cache_hits += filled.cache_hits
        self._tally.cache_bytes = max(self._tally.cache_bytes, filled.cache_bytes)
        batch = self._lend(filled.slot, rows, objects)
        self._speak()
        return batch

    def _lend(self, slot: int, rows: list[int], objects: list[list[object]]) -> Any:
        """If the batch is all copies, the lease ends as this returns."""
        assert self._leases and self.layout
        copy = self._leases.exhausted
        self._tally.copies += copy
        columns = self.layout.columns(self._leases.lend(slot), self.job.rows)
        return self.layout.assemble(keep_rows(columns, rows), objects, copy=copy)


def _unpickle_others(notes: Notes) -> dict[int, list[object]]:
    others = {}
    for row, pickled in notes.others.items():
        try:
            others[row] = pickle.loads(pickled)
        except Exception as error:
            notes.failures.setdefault(row, Failure.of(error))
            notes.replaced.discard(row)
    return others
