"""Reads samples in storage order for shuffle="blocks", and holds them until they are due.

It does no I/O. The consumer's look-ahead limits the number of samples held, and MOST_HELD limits
their bytes. A file in an archive counts from the start of its read, because its size is known.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence

from ...datasets.file_tables import FileTable
from .readers import Result
from .scheduler import Task

MOST_HELD = 512 << 20  # bytes
_DUE_SOON = 16  # when memory is full, only this many of the next tasks may be read

_Turn = tuple[int, int]  # an epoch, and a place in its order of reading


class ReadAhead:
    """Chooses the next reads by turn (the place in storage order), and keeps the results."""

    def __init__(self, table: FileTable | None) -> None:
        self._table = table
        self._unread: list[tuple[_Turn, int, Task]] = []  # a heap
        self._turns: dict[Task, _Turn] = {}  # in the order that they are due
        self._waiting: set[Task] = set()  # the heap's tasks, except those read out of turn
        self._sizes: dict[Task, int] = {}  # of the tasks that are being read or are held
        self._bytes = 0  # their sum
        self._held: dict[Task, Result] = {}
        self._horizon: _Turn = 0, 0  # reading past it would leave gaps, and each gap is a seek

    def add(self, tasks: list[Task], epoch: int, turns: Sequence[int], settled: int) -> None:
        """Queue tasks for reading. `turns` has one entry for each row of their batch.

        All turns below `settled` have now been requested.
        """
        for task in tasks:
            self._turns[task] = turn = epoch, turns[task.row]
            heapq.heappush(self._unread, (turn, task.task_id, task))
        self._waiting.update(tasks)
        self._horizon = max(self._horizon, (epoch, settled))

    def cancel(self) -> None:
        """Drop all tasks and results."""
        self._unread, self._turns, self._held, self._horizon = [], {}, {}, (0, 0)
        self._waiting, self._sizes, self._bytes = set(), {}, 0

    def take_reads(self, most: int, due: Task) -> list[Task]:
        """Remove and return up to `most` neighbouring tasks to read.

        `due` is the task that the decoders need next. It is read even if it is past the horizon.
        """
        if self._bytes >= MOST_HELD:
            return self._out_of_turn()
        taken: list[tuple[_Turn, int, Task]] = []
        while len(taken) < most and self._unread:
            turn = self._unread[0][0]
            if turn >= self._horizon and turn > self._turns[due]:
                break
            entry = heapq.heappop(self._unread)
            if entry[2] in self._waiting:
                taken.append(entry)
        # Stop at the end of a block. Otherwise the next run would reach the next block first.
        indices = [task.index for *_, task in taken]
        length = self._table.neighbours(indices) if self._table and taken else len(taken)
        for entry in taken[length:]:
            heapq.heappush(self._unread, entry)
        return self._start([task for *_, task in taken[:length]])

    def _out_of_turn(self) -> list[Task]:
        """Remove and return at most one task that is due soon, whatever its turn."""
        soon = itertools.islice(self._turns, _DUE_SOON)
        return self._start([task for task in soon if task in self._waiting][:1])

    def _start(self, run: list[Task]) -> list[Task]:
        """Record that these tasks are being read, and return them."""
        self._waiting.difference_update(run)
        if self._table and run:
            sizes = self._table.sizes([task.index for task in run])
            self._sizes.update(zip(run, sizes, strict=True))
            self._bytes += sum(sizes)
        return run

    def hold(self, task: Task, result: Result) -> None:
        """Keep the result of a read, unless its task was cancelled."""
        if task in self._turns:
            self._held[task] = result
            size = len(result) if isinstance(result, memoryview) else 0
            self._bytes += size - self._sizes.get(task, 0)
            self._sizes[task] = size

    def has(self, task: Task) -> bool:
        return task in self._held

    def release(self, task: Task) -> Result:
        """Remove and return the result that is held for a task."""
        del self._turns[task]
        self._bytes -= self._sizes.pop(task)
        return self._held.pop(task)
