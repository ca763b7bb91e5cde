"""The threads that fill the read ring."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..datasets.access import Access, store
from ..errors import Failure, WorkerError
from ..memory.ring import Ring
from .scheduler import Task

# A sample's length, or its bytes while there is no ring yet, or why it could not be read.
Result = int | memoryview | Failure


@dataclass(eq=False)
class ReadRun:
    tasks: list[Task]
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0
    current: tuple[Task, float] | None = None  # and when it began
    abandoned: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Readers:
    def __init__(self, access: Access, count: int, *, may_give_up: bool) -> None:
        self.ring: Ring | None = None
        self._access = access
        self.count = count
        self._may_give_up = may_give_up
        self._under_way: set[ReadRun] = set()
        self._queue: queue.SimpleQueue[ReadRun] = queue.SimpleQueue()
        self._finished: deque[ReadRun] = deque()
        self._bell, self._ringer = os.pipe()
        for _ in range(count):
            self._start_thread()

    def fileno(self) -> int:
        """Readable when there are runs to collect."""
        return self._bell

    @property
    def idle(self) -> int:
        return max(0, self.count - len(self._under_way))

    def submit(self, tasks: list[Task]) -> None:
        run = ReadRun(tasks)
        self._under_way.add(run)
        self._queue.put(run)

    def collect(self) -> list[ReadRun]:
        runs = [self._finished.popleft() for _ in os.read(self._bell, 4096)]
        self._under_way.difference_update(runs)
        return runs

    def in_progress(self) -> Iterator[tuple[Task, float]]:
        return filter(None, [run.current for run in self._under_way])

    def give_up(self, task: Task, failure: Failure) -> None:
        """A thread cannot be stopped. It is left to itself, and a new one takes over its run."""
        run = next(run for run in self._under_way if task in run.tasks)
        with run.lock:
            if run.current is None or run.current[0] is not task:
                return  # it finished after all
            run.abandoned, run.current = True, None
        run.results.append(failure)
        run.tasks, rest = run.tasks[: len(run.results)], run.tasks[len(run.results) :]
        self._report(run)
        self._start_thread()
        if rest:
            self.submit(rest)

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._work, name="shmloader-reader", daemon=True).start()
        except RuntimeError as error:
            raise WorkerError(f"Cannot start a reader thread ({error}). Lower n_readers.") from None

    def _work(self) -> None:
        while True:
            run = self._queue.get()
            for task in run.tasks:
                run.current = task, (started := time.monotonic())
                result = self._read(task)
                with run.lock:
                    if run.abandoned:
                        return
                    if isinstance(result, memoryview) and self.ring:
                        result = store(result, self.ring.slot(task.read_slot))
                    run.results.append(result)
                    run.current = None
                run.seconds += time.monotonic() - started
            self._report(run)

    def _read(self, task: Task) -> Result:
        try:
            # A read that may be given up must not be aimed at the slot, which would be reused.
            if self.ring is None or self._may_give_up:
                return self._access.read(task.index)
            return self._access.read_into(task.index, self.ring.slot(task.read_slot))
        except BaseException as error:  # even SystemExit, which would end this thread unseen
            return Failure.of(error)

    def _report(self, run: ReadRun) -> None:
        self._finished.append(run)
        os.write(self._ringer, b".")
