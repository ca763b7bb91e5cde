"""Decides which sample is read and decoded next, and into which slots. It does no I/O.

Both kinds of slot are given out strictly in the order of the requests. So the oldest batch never
waits for a slot that a later one holds, and the pipeline cannot deadlock at any ring size.

Each ring is sized from the first sample that reaches it. Until then it has only slot 0, and one
sample is under way at a time.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...errors import Failure
from ..ipc.messages import NO_SLOT, RowReport
from .read_slots import Extent, ReadSlots

NOT_STORED = -1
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
    places: Sequence[int] = field(init=False)  # in the epoch, of each row's sample

    def __post_init__(self) -> None:
        self.places = range(self.start, self.start + self.unfinished)


@dataclass(slots=True, eq=False)
class Task:
    """The work for one row of a batch slot."""

    task_id: int  # its place among all tasks
    batch: Batch
    row: int
    index: int
    extent: Extent | None = None  # its run's read slots; with none, the decoder reads the sample
    offset: int = NOT_STORED  # of its bytes, in the extent's block
    length: int = 0
    spill: memoryview | None = None  # its bytes, if the extent has no room for them
    redone: bool = False
    crashes: int = 0
    substitutes: Iterator[int] | None = None  # once its own sample has failed


_TASK_ID = operator.attrgetter("task_id")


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
        self.read_slots = ReadSlots()
        self._batch_slots = 1  # the size of the ring
        self._task_ids = self._taken_in_turn = 0
        self._before_ring: OrderedDict[int, None] = OrderedDict()  # the unfinished tasks' ids
        self._batches: dict[int, Batch] = {}
        self._slotless: deque[Batch] = deque()
        self._finished: list[Batch] = []
        self._unread: deque[Task] = deque()
        self._claimed: deque[Task] = deque()  # unread tasks that have a read slot
        # A heap of runs, each sorted and under the id of its first task.
        self._decodable: list[tuple[int, list[Task]]] = []
        self.decodable = 0  # the number of tasks in that heap
        self.unfinished = 0  # a number of tasks
        self._free_batch_slots = [0]

    def open(self, batch_slots: int) -> None:
        """Start to use the batch ring, which now exists and has this many slots."""
        self.has_batch_ring = True
        self._before_ring.clear()
        self._batch_slots = batch_slots
        self._free_batch_slots[:0] = range(batch_slots - 1, 0, -1)
        self._assign_batch_slots()

    def retire_read_slots(self) -> None:
        """Stop giving out the present read slots."""
        self._free_read_slots_of(self._claimed)
        self._unread.extendleft(sorted(self._claimed, key=_TASK_ID, reverse=True))
        self._claimed.clear()
        self.read_slots.retire()

    # Requests from the consumer

    def request(self, batch: Batch, indices: Sequence[int]) -> list[Task]:
        """Add a batch, and return those of its tasks that need a reader."""
        self._batches[batch.batch_id] = batch
        ids = range(self._task_ids, self._task_ids + len(indices))
        tasks = list(map(Task, ids, itertools.repeat(batch), itertools.count(), indices))
        unread, ready = (tasks, []) if self._reads else ([], tasks)
        if ready:
            self._make_decodable(ready)
        if not self.has_batch_ring:
            self._before_ring |= dict.fromkeys(ids)
        self._task_ids = ids.stop
        self.unfinished += len(tasks)
        self._unread += unread
        batch.unread = len(unread)
        self._slotless.append(batch)
        self._assign_batch_slots()
        return unread

    def release(self, slot: int) -> None:
        """Take back a batch slot that is no longer in use, or add one to a growing ring."""
        self._batch_slots = max(self._batch_slots, slot + 1)
        self._free_batch_slots.append(slot)
        self._assign_batch_slots()

    def cancel(self) -> None:
        """Drop all requests. Tasks in progress keep their slots until they are reported."""
        for batch in self._batches.values():
            batch.cancelled = True
        self._batches.clear()
        self._slotless.clear()
        waiting = [[task] for task in (*self._unread, *self._claimed)]
        waiting += [run for _, run in self._decodable]
        self._unread.clear()
        self._claimed.clear()
        self._decodable.clear()
        self.decodable = 0
        for run in waiting:
            self._finish(run)

    def take_finished(self) -> list[Batch]:
        """Return the batches that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished

    # Reading

    @property
    def next_unread(self) -> Task | None:
        return self._unread[0] if self._unread else None

    def can_fill_a_read(self, length: int) -> bool:
        """Return whether to start a read now, or else wait until a run of this length has slots.

        Waiting is safe, because earlier tasks then hold slots, and will free them.
        """
        step = max(1, min(length, self.read_slots.total // 2))
        return bool(self._claimed) or self.read_slots.has_extent(min(step, len(self._unread)), step)

    def take_reads(
        self, most: int, location: Callable[[int], tuple[int, int]] | None = None
    ) -> list[Task]:
        """Remove and return a run of up to `most` tasks to read, each with a read slot.

        With `location`, the next few tasks are sorted by it, so the disk reads them in one sweep.
        """
        if not self._claimed:
            if not location:
                return self._claim(most)
            self._claimed += sorted(self._claim_sweep(), key=lambda task: location(task.index))
        run: list[Task] = []
        while self._claimed and len(run) < most:
            if run and not _may_share_a_run(run[0], self._claimed[0]):
                break
            run.append(self._claimed.popleft())
        return run

    def _claim(self, most: int) -> list[Task]:
        """Give one extent to the next unread tasks of one batch, and return them."""
        if not ((unread := self._unread) and self.read_slots.free):
            return []
        count, batch = min(most, len(unread)), unread[0].batch
        while unread[count - 1].batch is not batch:
            count -= 1
        extent = self.read_slots.claim(count, step=most)
        assert extent
        tasks = [unread.popleft() for _ in range(extent.slots)]
        for task in tasks:
            task.extent = extent
        return tasks

    def _claim_sweep(self) -> list[Task]:
        """Give a slot each to the next unread tasks of one epoch, and return them."""
        # The decoders need the other half of the ring in the meantime.
        most = min(max(1, self.read_slots.total // 2), _LONGEST_SWEEP, self.read_slots.free)
        sweep = self._claim(1)
        while len(sweep) < most and (task := self.next_unread):
            if task.batch.epoch != sweep[0].batch.epoch:
                break
            sweep += self._claim(1)
        return sweep

    def was_read(self, run: list[Task], *, keeps_slots: bool = True) -> None:
        """Make a run ready to decode. Without its slots, the decoder reads the samples itself."""
        run[0].batch.unread -= len(run)
        if not keeps_slots:
            self._free_read_slots_of(run)
        self._make_decodable(sorted(run, key=_TASK_ID))

    def read_failed(self, task: Task, failure: Failure) -> None:
        task.batch.unread -= 1
        self._fail(task, failure)

    # Decoding

    def take_run(self, most: int) -> list[Task]:
        """Remove and return a run of up to `most` tasks to decode, whose batch has a slot."""
        heap = self._decodable
        if not self.has_batch_ring:
            # The first sample that loads sets the layout. Timing must not decide which that is.
            most = int(bool(heap) and heap[0][0] == next(iter(self._before_ring)))
        run: list[Task] = []
        while len(run) < most and heap and (first := heap[0][1][0]).batch.slot != NO_SLOT:
            if run and not _may_share_a_run(run[0], first):
                break
            run += heapq.heappop(heap)[1]
        if rest := run[most:]:
            heapq.heappush(heap, (rest[0].task_id, rest))
            del run[most:]
        self.decodable -= len(run)
        return run

    def take_in_turn(self) -> Task | None:
        """Remove and return the task after the one that this returned last, if it is ready."""
        ready = self._decodable and self._decodable[0][0] == self._taken_in_turn
        if not (ready and (run := self.take_run(1))):
            return None
        self._taken_in_turn += 1
        return run[0]

    def was_decoded(self, run: list[Task], report: RowReport | None) -> None:
        """Finish or fail each task of a run, according to the decoder's report, if it sent one."""
        total = run[0].batch.report
        if report:
            total.full_decodes.extend(report.full_decodes)
            total.timings.extend(report.timings)
            for number, objects in report.pickled_objects.items():
                total.pickled_objects[run[number].row] = objects
            for number, failure in report.failures.items():
                self._fail(run[number], failure)
            run = [task for number, task in enumerate(run) if number not in report.failures]
        if total.failures:
            total.replaced.update((task.row, task.index) for task in run if task.substitutes)
        if run:
            self._finish(run)

    def was_lost(self, task: Task, failure: Failure | None) -> None:
        """Handle a task whose decoder died. With no `failure`, it is retried from its slot."""
        task.redone = True
        if failure:
            self._fail(task, failure)
        else:
            self._make_decodable([task])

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
        read = self.read_slots
        return read.total - read.free, self._batch_slots - len(self._free_batch_slots)

    # Changes of a task's state

    def _make_decodable(self, run: list[Task]) -> None:
        if run[0].batch.cancelled:
            self._finish(run)
        else:
            heapq.heappush(self._decodable, (run[0].task_id, run))
            self.decodable += len(run)

    def _fail(self, task: Task, failure: Failure) -> None:
        """Record a failure, and then try a substitute sample or finish the task."""
        batch = task.batch
        if not task.substitutes:  # a bad substitute is reported when its own turn comes
            batch.report.failures[task.row] = failure
            task.substitutes = batch.substitutes(batch.places[task.row], task.index)
        if (index := next(task.substitutes, None)) is None:
            self._finish([task])
            return
        # The decoder reads the substitute itself, because later batches may hold every read slot.
        self._free_read_slots_of([task])
        task.index, task.crashes = index, 0
        self._make_decodable([task])

    def _finish(self, run: list[Task]) -> None:
        self._free_read_slots_of(run)
        for task in run if self._before_ring else ():
            self._before_ring.pop(task.task_id, None)
        batch = run[0].batch
        batch.unfinished -= len(run)
        self.unfinished -= len(run)
        if not batch.unfinished:
            self._hand_over(batch)

    def _free_read_slots_of(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if extent := task.extent:
                task.extent, task.offset, task.spill = None, NOT_STORED, None
                extent.users -= 1
                if not extent.users:
                    self.read_slots.release(extent)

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
