"""With shuffle="blocks": reads samples in the order they are stored, and holds them until due.

It does no I/O. The consumer's look-ahead bounds how many it holds, and MOST_HELD how much.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence

from .readers import Result
from .scheduler import Task

MOST_HELD = 512 << 20  # bytes
_DUE_SOON = 16

_Turn = tuple[int, int]  # an epoch, and a place in its order of reading


class ReadAhead:
    def __init__(self, neighbours: Callable[[Sequence[int]], int]) -> None:
        self._neighbours = neighbours
        self._unread: list[tuple[_Turn, int, Task]] = []  # a heap
        self._turns: dict[Task, _Turn] = {}  # in the order that they are due
        self._waiting: set[Task] = set()  # the heap's, but for any that were read out of turn
        self._bytes = 0
        self._held: dict[Task, Result] = {}
        self._horizon: _Turn = 0, 0  # reading past it would leave gaps, and each gap is a seek

    def add(self, tasks: list[Task], epoch: int, turns: Sequence[int], settled: int) -> None:
        """`turns` are by row. Every turn below `settled` has now been asked for."""
        for task in tasks:
            self._turns[task] = turn = epoch, turns[task.row]
            heapq.heappush(self._unread, (turn, task.task_id, task))
        self._waiting.update(tasks)
        self._horizon = max(self._horizon, (epoch, settled))

    def cancel(self) -> None:
        self._unread, self._turns, self._held, self._horizon = [], {}, {}, (0, 0)
        self._waiting, self._bytes = set(), 0

    def take_reads(self, most: int, due: Task) -> list[Task]:
        """`due` is the task that the decoders want next: it is read whatever the horizon."""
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
        # A run that crossed into the next block would be overtaken there by the run after it.
        length = len(taken) and self._neighbours([task.index for *_, task in taken])
        for entry in taken[length:]:
            heapq.heappush(self._unread, entry)
        run = [task for *_, task in taken[:length]]
        self._waiting.difference_update(run)
        return run

    def _out_of_turn(self) -> list[Task]:
        soon = itertools.islice(self._turns, _DUE_SOON)
        run = [task for task in soon if task in self._waiting][:1]
        self._waiting.difference_update(run)
        return run

    def hold(self, task: Task, result: Result) -> None:
        if task in self._turns:
            self._held[task] = result
            self._bytes += _length(result)

    def has(self, task: Task) -> bool:
        return task in self._held

    def release(self, task: Task) -> Result:
        del self._turns[task]
        self._bytes -= _length(self._held[task])
        return self._held.pop(task)


def _length(result: Result) -> int:
    return len(result) if isinstance(result, memoryview) else 0
