"""Decides which sample is read and decoded next, and into which slots. It does no I/O.

Both kinds of slot are given out strictly in the order of the requests. So the oldest batch never
waits for a slot that a later one holds, and the pipeline cannot deadlock at any ring size.

Each ring is sized from the first sample that reaches it. Until then it has only slot 0, and one
sample is under way at a time.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from ...errors import Failure
from ..ipc.messages import NO_SLOT, RowReport

_LONGEST_SWEEP = 128  # samples; it is limited because a batch may wait for all of them


@dataclass(slots=True, eq=False)
class Batch:
    """A requested batch and its progress."""

    batch_id: int
    epoch: int
    start: int
    unfinished: int  # a number of tasks
    unread: int = 0  # a number of tasks
    keys: bytes = b""  # if it is one task
    # Takes a failed sample's place in the epoch and its index. Yields the samples to try instead.
    substitutes: Callable[[int, int], Iterator[int]] = lambda place, failed: iter(())
    native: int = 0
    fallbacks: int = 0
    cache_hits: int = 0
    slot: int = NO_SLOT
    cancelled: bool = False
    report: RowReport = field(default_factory=RowReport.empty)
    places: Sequence[int] = ()  # with shuffle="blocks"; otherwise they count from `start`

    def place(self, row: int) -> int:
        """Return the place in the epoch of a row's sample."""
        return self.places[row] if self.places else self.start + row


@dataclass(slots=True, eq=False)
class Task:
    """The work for one row of a batch slot."""

    task_id: int  # its place among all tasks
    batch: Batch
    row: int
    index: int
    read_slot: int = NO_SLOT  # with none, the decoder reads the sample itself
    length: int = 0
    spill: memoryview | None = None  # its bytes, if the slot is too small for them
    redone: bool = False
    crashes: int = 0
    substitutes: Iterator[int] | None = None  # once its own sample has failed


def _may_share_a_run(one: Task, other: Task) -> bool:
    """Return whether two tasks may be in the same run.

    A run is reported or lost as a whole. So a slow sample must not share a run with an earlier
    batch, and a retried task runs alone.
    """
    return one.batch is other.batch and not (one.redone or other.redone)


class Scheduler:
    """Tracks each task from its request until its batch is finished, and owns the free slots."""

    def __init__(self, *, reads: bool) -> None:
        self._reads = reads  # whether a task goes to a reader before it goes to a decoder
        self.has_batch_ring = False
        self._read_slots = self._batch_slots = 1  # the sizes of the rings
        self._task_ids = self._first_read_slot = self._taken_in_turn = 0
        self.retired_in_use = 0  # read slots
        self._before_ring: OrderedDict[int, None] = OrderedDict()  # the unfinished tasks' ids
        self._batches: dict[int, Batch] = {}
        self._slotless: deque[Batch] = deque()
        self._finished: list[Batch] = []
        self._unread: deque[Task] = deque()
        self._claimed: deque[Task] = deque()  # unread tasks that have a read slot
        self._decodable: list[tuple[int, Task]] = []  # a heap
        self._free_read_slots = [0]  # a stack: the slot used last is the likeliest to be in cache
        self._free_batch_slots = [0]

    def open(self, batch_slots: int) -> None:
        """Start to use the batch ring, which now exists and has this many slots."""
        self.has_batch_ring = True
        self._before_ring.clear()
        self._batch_slots = batch_slots
        self._free_batch_slots[:0] = range(batch_slots - 1, 0, -1)
        self._assign_batch_slots()

    def set_read_slots(self, slots: int) -> None:
        """Set the number of read slots. It must not be lower than before."""
        first = self._first_read_slot
        self._free_read_slots[:0] = range(first + slots - 1, first + self._read_slots - 1, -1)
        self._read_slots = slots

    def retire_read_slots(self) -> None:
        """Stop giving out the present read slots. Later ones are numbered after them."""
        for task in sorted(self._claimed, key=lambda task: -task.task_id):
            self._free_read_slot(task)
            self._unread.appendleft(task)
        self._claimed.clear()
        self.retired_in_use += self._read_slots - len(self._free_read_slots)
        self._first_read_slot += self._read_slots
        self._read_slots, self._free_read_slots = 0, []

    # Requests from the consumer

    def request(
        self, batch: Batch, indices: Sequence[int], cached: Container[int] = ()
    ) -> list[Task]:
        """Add a batch, and return those of its tasks that need a reader."""
        self._batches[batch.batch_id] = batch
        unread = []
        for row, index in enumerate(indices):
            task = Task(self._task_ids + row, batch, row, index)
            if self._reads and index not in cached:
                unread.append(task)
            else:
                self._decodable.append((task.task_id, task))  # the largest id, so it stays a heap
        if not self.has_batch_ring:
            self._before_ring |= dict.fromkeys(range(self._task_ids, self._task_ids + len(indices)))
        self._task_ids += len(indices)
        self._unread += unread
        batch.unread = len(unread)
        self._slotless.append(batch)
        self._assign_batch_slots()
        return unread

    def release(self, slot: int) -> None:
        """Take back a batch slot that is no longer in use."""
        self._free_batch_slots.append(slot)
        self._assign_batch_slots()

    def cancel(self) -> None:
        """Drop all requests. Tasks in progress keep their slots until they are reported."""
        for batch in self._batches.values():
            batch.cancelled = True
        self._batches.clear()
        self._slotless.clear()
        waiting = [*self._unread, *self._claimed, *(task for _, task in self._decodable)]
        self._unread.clear()
        self._claimed.clear()
        self._decodable.clear()
        for task in waiting:
            self._finish(task)

    def take_finished(self) -> list[Batch]:
        """Return the batches that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished

    # Reading

    @property
    def readable(self) -> int:
        """The number of unread tasks that could get a read slot now."""
        return min(len(self._unread), len(self._free_read_slots))

    @property
    def next_unread(self) -> Task | None:
        return self._unread[0] if self._unread else None

    def take_reads(
        self, most: int, location: Callable[[int], tuple[int, int]] | None = None
    ) -> list[Task]:
        """Remove and return a run of up to `most` tasks to read, each with a read slot.

        With `location`, the next few tasks are sorted by it, so the disk reads them in one sweep.
        """
        if not self._claimed:
            # The decoders need the other half of the ring in the meantime.
            sweep = self._claim(min(self._read_slots // 2, _LONGEST_SWEEP) if location else most)
            self._claimed += sorted(sweep, key=lambda t: location(t.index)) if location else sweep
        run: list[Task] = []
        while self._claimed and len(run) < most:
            if run and not _may_share_a_run(run[0], self._claimed[0]):
                break
            run.append(self._claimed.popleft())
        return run

    def _claim(self, most: int) -> list[Task]:
        """Give read slots to the next unread tasks of one epoch, and return those tasks."""
        tasks: list[Task] = []
        for _ in range(min(max(1, most), self.readable)):
            if tasks and self._unread[0].batch.epoch != tasks[0].batch.epoch:
                break
            tasks.append(self._unread.popleft())
            tasks[-1].read_slot = self._free_read_slots.pop()
        return tasks

    def was_read(self, task: Task, length: int | None) -> None:
        """Make a task ready to decode. `length` is the number of bytes in its read slot.

        With None, the slot is freed, and the decoder reads the sample itself.
        """
        task.batch.unread -= 1
        if length is None:
            self._free_read_slot(task)
        task.length = length or 0
        self._make_decodable(task)

    def read_failed(self, task: Task, failure: Failure) -> None:
        task.batch.unread -= 1
        self._fail(task, failure)

    # Decoding

    @property
    def decodable(self) -> int:
        """The number of tasks that wait for a decoder."""
        return len(self._decodable)

    def take_run(self, most: int) -> list[Task]:
        """Remove and return a run of up to `most` tasks to decode, whose batch has a slot."""
        if not self.has_batch_ring:
            # The first sample that loads sets the layout. Timing must not decide which that is.
            most = int(
                bool(self._decodable) and self._decodable[0][0] == next(iter(self._before_ring))
            )
        run: list[Task] = []
        while len(run) < most and self._decodable and self._decodable[0][1].batch.slot != NO_SLOT:
            if run and not _may_share_a_run(run[0], self._decodable[0][1]):
                break
            run.append(heapq.heappop(self._decodable)[1])
        return run

    def take_in_turn(self) -> Task | None:
        """Remove and return the task after the one that this returned last, if it is ready."""
        ready = self._decodable and self._decodable[0][0] == self._taken_in_turn
        if not (ready and (run := self.take_run(1))):
            return None
        self._taken_in_turn += 1
        return run[0]

    def was_decoded(self, run: list[Task], report: RowReport) -> None:
        """Finish or fail each task of a run, according to the decoder's report."""
        run[0].batch.report.full_decodes.extend(report.full_decodes)
        run[0].batch.report.timings.extend(report.timings)
        for number, task in enumerate(run):
            if number in report.failures:
                self._fail(task, report.failures[number])
                continue
            if number in report.pickled_objects:
                task.batch.report.pickled_objects[task.row] = report.pickled_objects[number]
            if task.substitutes:
                task.batch.report.replaced[task.row] = task.index
            self._finish(task)

    def was_lost(self, task: Task, failure: Failure | None) -> None:
        """Handle a task whose decoder died. With no `failure`, it is retried from its slot."""
        task.redone = True
        if failure:
            self._fail(task, failure)
        else:
            self._make_decodable(task)

    # Why workers are idle

    @property
    def has_unread(self) -> bool:
        return bool(self._unread or self._claimed)

    @property
    def lacks_a_batch_slot(self) -> bool:
        """Whether a requested batch waits for a free batch slot."""
        return self.has_batch_ring and bool(self._slotless)

    @property
    def a_batch_slot_awaits_reads(self) -> bool:
        """Whether a batch that has a slot still has unread tasks."""
        for batch in self._batches.values():
            if batch.unread or batch.slot == NO_SLOT:
                return batch.slot != NO_SLOT
        return False

    @property
    def slots_in_use(self) -> tuple[int, int]:
        """The numbers of read slots and batch slots in use."""
        read, batch = self._read_slots, self._batch_slots
        return read - len(self._free_read_slots), batch - len(self._free_batch_slots)

    # Changes of a task's state

    def _make_decodable(self, task: Task) -> None:
        if task.batch.cancelled:
            self._finish(task)
        else:
            heapq.heappush(self._decodable, (task.task_id, task))

    def _fail(self, task: Task, failure: Failure) -> None:
        """Record a failure, and then try a substitute sample or finish the task."""
        batch = task.batch
        if not task.substitutes:  # a bad substitute is reported when its own turn comes
            batch.report.failures[task.row] = failure
            task.substitutes = batch.substitutes(batch.place(task.row), task.index)
        if (index := next(task.substitutes, None)) is None:
            self._finish(task)
            return
        # The decoder reads the substitute itself, because later batches may hold every read slot.
        self._free_read_slot(task)
        task.index, task.crashes = index, 0
        self._make_decodable(task)

    def _finish(self, task: Task) -> None:
        self._free_read_slot(task)
        self._before_ring.pop(task.task_id, None)
        task.batch.unfinished -= 1
        if not task.batch.unfinished:
            self._hand_over(task.batch)

    def _free_read_slot(self, task: Task) -> None:
        if task.read_slot >= self._first_read_slot:
            self._free_read_slots.append(task.read_slot)
        elif task.read_slot != NO_SLOT:
            self.retired_in_use -= 1
        task.read_slot, task.spill = NO_SLOT, None

    def _hand_over(self, batch: Batch) -> None:
        """Queue a complete batch for the consumer, or free its slot if it was cancelled."""
        # A batch whose reads all failed waits for its slot too: that keeps the reports bounded.
        if batch.slot == NO_SLOT:
            return
        if batch.cancelled:
            self.release(batch.slot)
        else:
            self._finished.append(self._batches.pop(batch.batch_id))

    def _assign_batch_slots(self) -> None:
        while self._slotless and self._free_batch_slots:
            batch = self._slotless.popleft()
            batch.slot = self._free_batch_slots.pop()
            if not batch.unfinished:
                self._hand_over(batch)
