"""Decides which sample is read and decoded next, and into which slots. It does no I/O.

Both kinds of slot are given out strictly in the order of the requests. So the oldest batch never
waits for a slot that a later one holds, and the pipeline cannot deadlock at any ring size.

A read slot is the right to hold one file, from its read until it is decoded. Both numbers of slots
depend on the first sample. Until that has come, there is one of each.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...errors import Failure
from ..ipc.messages import NO_SLOT, NOT_STORED
from ..reports import BatchOutcome, Report
from .read_ring import Extent

_LONGEST_SWEEP = 128  # samples; it is limited because a batch may wait for all of them


@dataclass(slots=True, eq=False)
class Batch:
    """A requested batch and its progress."""

    batch_id: int
    epoch: int
    places: Sequence[int]  # in the epoch, of each row's sample
    outcome: BatchOutcome = field(default_factory=BatchOutcome)
    keys: bytes = b""  # if it is one task
    unfinished: int = 0  # a number of tasks
    unread: int = 0  # a number of tasks
    unfetched: int = 0  # a number of learnt files, for which no task is held back
    first_index: int = 0
    slot: int = NO_SLOT
    cancelled: bool = False


@dataclass(slots=True, eq=False)
class Task:
    """The work for one row of a batch slot."""

    task_id: int  # its place among all tasks
    batch: Batch
    row: int
    index: int
    has_read_slot: bool = False
    extent: Extent | None = None  # the part of the read ring that is meant for its bytes
    offset: int = NOT_STORED  # of its bytes in the ring; with none, the decoder reads the sample
    length: int = 0
    redone: bool = False
    crashes: int = 0


_TASK_ID = operator.attrgetter("task_id")


def _may_share_a_run(one: Task, other: Task) -> bool:
    """Return whether two tasks may be in the same run.

    A run is reported or lost as a whole. So a slow sample must not share a run with an earlier
    batch, and a retried task runs alone.
    """
    return one.batch is other.batch and not (one.redone or other.redone)


def _share_an_epoch(one: Task, other: Task) -> bool:
    return one.batch.epoch == other.batch.epoch


class Scheduler:
    """Tracks each task from its request until its batch is finished, and owns the free slots."""

    def __init__(self, *, reads: bool) -> None:
        self._reads = reads  # whether a task goes to a reader before it goes to a decoder
        self.has_batch_ring = False
        self.read_slots = 1  # it may be changed at any time
        self._files_held = 0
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
        batch.unfinished, batch.unread = len(tasks), len(unread)
        batch.first_index = indices[0] if indices else 0
        self._slotless.append(batch)
        self._assign_batch_slots()
        return unread

    def batch(self, batch_id: int) -> Batch | None:
        """Return a batch, unless it has been finished or cancelled."""
        return self._batches.get(batch_id)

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
        wanted = min(length, self.read_slots // 2, len(self._unread))
        return bool(self._claimed) or self.read_slots - self._files_held >= wanted

    def take_reads(
        self, most: int, location: Callable[[int], tuple[int, int]] | None = None
    ) -> list[Task]:
        """Remove and return a run of up to `most` tasks to read, each with a read slot.

        With `location`, the next few tasks are sorted by it, so the disk reads them in one sweep.
        """
        if not self._claimed:
            if not location:
                return self._claim(most, _may_share_a_run)
            # The decoders need the other half of the slots in the meantime.
            sweep = self._claim(min(max(1, self.read_slots // 2), _LONGEST_SWEEP), _share_an_epoch)
            self._claimed += sorted(sweep, key=lambda task: location(task.index))
        run: list[Task] = []
        while self._claimed and len(run) < most:
            if run and not _may_share_a_run(run[0], self._claimed[0]):
                break
            run.append(self._claimed.popleft())
        return run

    def _claim(self, most: int, belong_together: Callable[[Task, Task], bool]) -> list[Task]:
        """Give a read slot each to the next unread tasks that belong together, and return them."""
        unread, most = self._unread, min(most, self.read_slots - self._files_held)
        tasks: list[Task] = []
        while unread and len(tasks) < most and (not tasks or belong_together(tasks[0], unread[0])):
            unread[0].has_read_slot = True
            tasks.append(unread.popleft())
        self._files_held += len(tasks)
        return tasks

    def was_read(self, run: list[Task]) -> None:
        """Make a run ready to decode. A task whose bytes are not in the ring needs no read slot."""
        run[0].batch.unread -= len(run)
        self._free_read_slots_of([task for task in run if task.offset == NOT_STORED])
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

    def was_decoded(self, run: list[Task], report: Report) -> None:
        """Finish or fail each task of a run, according to the decoder's report."""
        run[0].batch.outcome.add(report)
        done = []
        for task in run:
            if task.row in report.failures:
                self._fail(task, report.failures[task.row])
            else:
                done.append(task)
        if done:
            self._finish(done)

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
        return self._files_held, self._batch_slots - len(self._free_batch_slots)

    # Changes of a task's state

    def _make_decodable(self, run: list[Task]) -> None:
        if run[0].batch.cancelled:
            self._finish(run)
        else:
            heapq.heappush(self._decodable, (run[0].task_id, run))
            self.decodable += len(run)

    def _fail(self, task: Task, failure: Failure) -> None:
        """Record a failure, and then try a substitute sample or finish the task."""
        index = task.batch.outcome.replace(task.row, task.index, failure)
        if index is None:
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
            self._files_held -= task.has_read_slot
            if task.extent:
                task.extent.leave()
            task.has_read_slot, task.extent, task.offset = False, None, NOT_STORED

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
