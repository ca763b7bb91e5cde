"""The threads that fill the read ring, or the coroutines if the dataset's `read` is one."""

from __future__ import annotations

import functools
import os
import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ... import system
from ...errors import Failure
from ..ipc.messages import NO_SLOT
from ..job import Job
from .scheduler import Task

if TYPE_CHECKING:
    import asyncio

# A sample's length; or its bytes, if they are not in its slot; or why it could not be read.
Result = int | memoryview | Failure


@dataclass(eq=False)
class ReadRun:
    tasks: list[Task]
    results: list[Result] = field(default_factory=list)
    submitted: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    seconds: float = 0.0  # of reading, without any wait for a thread or the event loop
    current: tuple[Task, float] | None = None  # and when it began
    abandoned: bool = False
    coroutine: asyncio.Task[None] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Readers:
    def __init__(self, job: Job) -> None:
        self.slots: list[memoryview] = []
        self._source = job.source
        self._resources = job.resources
        self._may_give_up = job.options.sample_timeout is not None
        self._under_way: set[ReadRun] = set()
        self._queue: queue.SimpleQueue[ReadRun | None] = queue.SimpleQueue()
        self._finished: deque[ReadRun] = deque()
        self._bell, self._ringer = os.pipe()
        self._awaited = False
        self._threads = self.count = 0
        self._closed = False
        self._closing = threading.Lock()  # or a late reader might ring a reused descriptor

    def fileno(self) -> int:
        """Readable when there are runs to collect, if they are awaited."""
        return self._bell

    @property
    def busy(self) -> int:
        return len(self._under_way)

    @property
    def idle(self) -> int:
        return max(0, self.count - len(self._under_way))

    def resize(self, count: int) -> None:
        """Spare threads stay, asleep."""
        while self._threads < count and not self._source.is_async:
            self._start_thread()
            self._threads += 1
        self.count = count

    def submit(self, groups: list[list[Task]]) -> None:
        runs = list(map(ReadRun, groups))
        self._under_way.update(runs)
        if not self._source.is_async:
            for run in runs:
                self._queue.put(run)
        elif runs:
            self._source.loop.call(functools.partial(self._start_coroutines, runs))

    def expect(self) -> None:
        """Ring for the next run to finish. Waking the feeder costs more than a small read does."""
        self._awaited = True
        if self._finished:
            self._ring()

    def silence(self) -> None:
        os.read(self._bell, 4096)

    def collect(self) -> list[ReadRun]:
        self._awaited = False
        runs = [self._finished.popleft() for _ in range(len(self._finished))]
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
        if run.coroutine:
            self._source.loop.call(run.coroutine.cancel)
        else:
            self._start_thread()
        if rest:
            self.submit([rest])

    def close(self) -> None:
        """Each thread ends when the read that it is in does."""
        with self._closing:
            self._closed = True
            os.close(self._bell)
            os.close(self._ringer)
        self.slots = []
        for _ in range(self._threads):
            self._queue.put(None)
        if self._source.is_async and self._under_way:
            self._source.loop.call(self._cancel_coroutines)

    def _start_thread(self) -> None:
        added = self.count > 0  # to those that it started with
        self._resources.start_thread("reader", functools.partial(self._work, added), "n_readers")

    def _work(self, one_of_many: bool) -> None:
        if one_of_many:
            system.wake_gently()
        while (run := self._queue.get()) and not self._closed:
            results = self._read(run.tasks)
            for task in run.tasks:
                run.current = task, time.monotonic()
                if not self._note(run, next(results)):
                    return
            self._report(run)

    def _start_coroutines(self, runs: list[ReadRun]) -> None:
        import asyncio

        for run in runs:
            run.coroutine = asyncio.create_task(self._await(run))

    def _cancel_coroutines(self) -> None:
        for run in self._under_way:
            if run.coroutine:
                run.coroutine.cancel()

    async def _await(self, run: ReadRun) -> None:
        for task in run.tasks:
            run.current = task, time.monotonic()
            result: Result
            try:
                result = await self._source.read_async(task.index)
            except BaseException as error:
                result = Failure.of(error)
            if not self._note(run, result):
                return
        self._report(run)

    def _read(self, tasks: list[Task]) -> Iterator[Result]:
        done = 0
        if tasks[0].read_slot == NO_SLOT:  # they are read ahead, as they are stored
            with suppress(Exception):  # read alone, the sample at fault raises it again
                for data in self._source.read_together([task.index for task in tasks]):
                    done += 1
                    yield data
        for task in tasks[done:]:
            # If it was `close` that broke the request, another would connect again.
            yield Failure("the loader was closed") if self._closed else self._read_one(task)

    def _read_one(self, task: Task) -> Result:
        try:
            if not self._source.has_read:
                keys = pickle.loads(task.keys) if task.keys else [task.index]
                return self._source.prefetch_files(keys)
            # A read that may be given up must not be aimed at the slot, which would be reused.
            if self._may_give_up or (slot := self._slot(task)) is None:
                return self._source.read(task.index)
            return self._source.read_into(task.index, slot)
        except BaseException as error:  # even SystemExit, which would end this thread unseen
            return Failure.of(error)

    def _note(self, run: ReadRun, result: Result) -> bool:
        """False if the run has been given up."""
        with run.lock:
            if run.abandoned or self._closed:
                return False
            assert run.current
            task, started = run.current
            run.results.append(self.store(task, result))
            run.seconds += time.monotonic() - started
            run.current = None
        return True

    def store(self, task: Task, result: Result) -> Result:
        """Put bytes into the task's slot, if it has one that they fit."""
        slot = self._slot(task)
        if not isinstance(result, memoryview) or slot is None or len(result) > len(slot):
            return result
        slot[: len(result)] = result
        return len(result)

    def _slot(self, task: Task) -> memoryview | None:
        slots = self.slots  # `close` may replace it
        return slots[task.read_slot] if 0 <= task.read_slot < len(slots) else None

    def _report(self, run: ReadRun) -> None:
        run.ended = time.monotonic()
        self._finished.append(run)
        if self._awaited:
            self._ring()

    def _ring(self) -> None:
        self._awaited = False
        with self._closing:
            if not self._closed:
                os.write(self._ringer, b".")
