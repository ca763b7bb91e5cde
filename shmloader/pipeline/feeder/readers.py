"""The readers, which fill the read ring. They are threads, or coroutines if `read` is async."""

from __future__ import annotations

import functools
import os
import queue
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ... import system
from ...datasets.readers import AsyncReader, ByteReader, MethodReader, PrefetchReader, Reader
from ...errors import Failure
from ..backends.worker_group import EXIT_CHECK, GRACE
from ..job import Job
from .scheduler import Task

if TYPE_CHECKING:
    import asyncio

# The result of one read. An int is the sample's length: the bytes are at the task's offset, or are
# left to the decoder if it has none. A memoryview holds bytes that are not in the ring.
Result = int | memoryview | Failure

_MOST_OVERFLOW = 32 << 20  # bytes that a run may hold outside the ring; the decoder reads the rest
_UNREAD = array("q", [-1])
_READ_GRACE, _READ_CHECK = GRACE - EXIT_CHECK, 0.002  # seconds; the feeder must have time to exit


@dataclass(slots=True, eq=False)
class Prefetch(Task):
    """The reading of one sample's files into the page cache. It fills no row."""

    key: Any = None
    task: Task | None = None  # that is held back for it


@dataclass(slots=True, eq=False)
class ReadRun:
    """The tasks that one reader reads in order, and their results so far."""

    tasks: list[Task]
    results: list[Result] = field(default_factory=list)
    submitted: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    seconds: float = 0.0  # of reading, without any wait for a thread or the event loop
    current: tuple[Task, float] | None = None  # the task being read, and its start time
    # While one call reads many files: their tasks, and their lengths, which are -1 until known.
    together: tuple[list[Task], Sequence[int]] | None = None
    abandoned: bool = False
    coroutine: asyncio.Task[None] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def lengths(self) -> list[int]:
        """Those of the samples that were read."""
        read = (result for result in self.results if not isinstance(result, Failure))
        return [result if isinstance(result, int) else len(result) for result in read]


def store(task: Task, result: Result) -> Result:
    """Give a result its place in the task's extent and return its length, if there is room.

    Otherwise return `result`. An int must come from a read into that room.
    """
    if task.extent is None or isinstance(result, Failure):
        return result
    offset, room = task.extent.room()
    length = result if isinstance(result, int) else len(result)
    if length > len(room):
        return result
    if isinstance(result, memoryview):
        room[:length] = result
    task.offset, task.length = offset, length
    task.extent.filled += length
    return length


class Readers:
    """Runs reads in the background, and wakes the feeder through a pipe when they finish."""

    def __init__(self, job: Job, reader: Reader) -> None:
        self._reader = reader
        self._async = reader if isinstance(reader, AsyncReader) else None
        self._reads_ahead = job.options.shuffle == "blocks"
        self._runs_user_code = isinstance(job.source.reader, MethodReader | PrefetchReader)
        self._resources = job.resources
        self._may_give_up = job.options.sample_timeout is not None
        self._under_way: set[ReadRun] = set()
        self._queue: queue.SimpleQueue[ReadRun | None] = queue.SimpleQueue()
        self._finished: deque[ReadRun] = deque()
        self._wakeup_read_fd, self._wakeup_write_fd = os.pipe()
        self._threads = self.count = 0
        self._closed = False
        self._closing = threading.Lock()  # or a late reader might write to a reused descriptor

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when a run has finished."""
        return self._wakeup_read_fd

    @property
    def busy(self) -> int:
        return len(self._under_way)

    @property
    def idle(self) -> int:
        return max(0, self.count - self.busy)

    def resize(self, count: int) -> None:
        """Set the number of reads at once. Threads that are no longer needed stay, and sleep."""
        while self._threads < count and not self._async:
            self._start_thread()
            self._threads += 1
        self.count = count

    def submit(self, groups: list[list[Task]]) -> None:
        """Start a run for each group of tasks."""
        runs = list(map(ReadRun, groups))
        self._under_way.update(runs)
        if not self._async:
            for run in runs:
                self._queue.put(run)
        elif runs:
            self._async.loop.call(functools.partial(self._start_coroutines, runs))

    def clear_wakeup(self) -> None:
        """Empty the wake-up pipe."""
        os.read(self._wakeup_read_fd, 4096)

    def collect(self) -> list[ReadRun]:
        """Return the runs that have finished since the last call."""
        runs = [self._finished.popleft() for _ in range(len(self._finished))]
        self._under_way.difference_update(runs)
        return runs

    def in_progress(self) -> Iterator[tuple[Task, float]]:
        """Return each task that is being read, with its start time."""
        for run in self._under_way:
            if current := run.current:
                pairs = zip(*run.together or (), strict=True)
                unread = (task for task, length in pairs if length < 0)
                yield next(unread, current[0]), current[1]

    def give_up(self, task: Task, failure: Failure) -> None:
        """Fail a task that is being read, and submit the rest of its run again.

        A coroutine is cancelled. A thread cannot be stopped, so it is abandoned and replaced.
        """
        run = next(run for run in self._under_way if task in run.tasks)
        with run.lock:
            if run.current is None or run.current[0] is not task:
                return  # it finished after all
            run.abandoned, run.current = True, None
        run.results.append(failure)
        run.tasks, rest = run.tasks[: len(run.results)], run.tasks[len(run.results) :]
        self._report(run)
        if self._async and run.coroutine:
            self._async.loop.call(run.coroutine.cancel)
        else:
            self._start_thread()
        if rest:
            self.submit([rest])

    def close(self) -> None:
        """Stop the readers. Each thread ends after its current read.

        It waits only for a user's `read`, which may be writing a file or holding a lock.
        """
        with self._closing:
            self._closed = True
            os.close(self._wakeup_read_fd)
            os.close(self._wakeup_write_fd)
        for _ in range(self._threads):
            self._queue.put(None)
        if self._runs_user_code:
            deadline = time.monotonic() + _READ_GRACE
            while any(run.current for run in self._under_way) and time.monotonic() < deadline:
                time.sleep(_READ_CHECK)
        if self._async and self._under_way:
            self._async.loop.call(self._cancel_coroutines)

    def _start_thread(self) -> None:
        is_extra = self.count > 0  # it is not one of the first readers
        self._resources.start_thread("reader", functools.partial(self._work, is_extra), "n_readers")

    def _work(self, is_extra: bool) -> None:
        """Read runs in this thread until the readers close, or until its run is abandoned."""
        if is_extra:
            system.wake_gently()
        while (run := self._queue.get()) and not self._closed:
            if not self._read_run(run):
                return
            self._report(run)

    def _read_run(self, run: ReadRun) -> bool:
        """Get the result of each task. Returns False if the reader must stop."""
        while rest := run.tasks[len(run.results) :]:
            if done := self._read_many(run, rest):
                rest = rest[done : done + 1]  # only the file at which it stopped is read alone
            results = self._read(rest)
            for task in rest:
                run.current = task, time.monotonic()
                if not self._record(run, next(results)):
                    return False
        return True

    def _read_many(self, run: ReadRun, tasks: list[Task]) -> int:
        """Read the first of these tasks into their extent in one call, and return their number."""
        reader, extent = self._reader, tasks[0].extent
        if self._may_give_up or not (extent and isinstance(reader, ByteReader)):
            return 0
        offset, room = extent.room()
        started, lengths = time.monotonic(), _UNREAD * len(tasks)
        run.current, run.together = (tasks[0], started), (tasks, lengths)
        try:
            done = reader.read_many_into([task.index for task in tasks], room, lengths)
        except Exception:  # the bad sample raises it again when it is read alone
            done = 0
        run.current = run.together = None
        found = lengths[:done].tolist()
        if sum(found) > len(room):  # the last file was longer than its size said
            found.pop()
        run.results += found
        for task, length in zip(tasks, found, strict=False):
            task.offset, task.length = offset, length
            offset += length
        extent.filled += sum(found)
        run.seconds += time.monotonic() - started
        return len(found)

    def _start_coroutines(self, runs: list[ReadRun]) -> None:
        import asyncio

        for run in runs:
            run.coroutine = asyncio.create_task(self._read_async(run))

    def _cancel_coroutines(self) -> None:
        for run in self._under_way:
            if run.coroutine:
                run.coroutine.cancel()

    async def _read_async(self, run: ReadRun) -> None:
        assert self._async
        for task in () if self._closed else run.tasks:
            run.current = task, time.monotonic()
            result: Result
            try:
                result = await self._async.read_async(task.index)
            except BaseException as error:
                result = Failure.of(error)
            if not self._record(run, result):
                return
        self._report(run)

    def _read(self, tasks: list[Task]) -> Iterator[Result]:
        """Yield the result for each task. Neighbouring files are read together if possible."""
        done = 0
        if self._reads_ahead and isinstance(self._reader, ByteReader):  # so they are neighbours
            with suppress(Exception):  # the bad sample raises it again below, when it is read alone
                for data in self._reader.read_together([task.index for task in tasks]):
                    done += 1
                    yield data
        for task in tasks[done:]:
            # If `close` broke the request, a new request would open the connection again.
            yield Failure("the loader was closed") if self._closed else self._read_one(task)

    def _read_one(self, task: Task) -> Result:
        try:
            if isinstance(reader := self._reader, PrefetchReader):
                assert isinstance(task, Prefetch)
                return reader.prefetch(task.key)
            # A read that may time out must not write to the ring, which is reused after a timeout.
            if self._may_give_up or not task.extent:
                return reader.read(task.index)
            _, room = task.extent.room()
            result = reader.read_into(task.index, room)
            if isinstance(result, int) and result > len(room):
                task.extent.overflow += result
                if task.extent.overflow <= _MOST_OVERFLOW:
                    return reader.read(task.index)
            return result
        except BaseException as error:  # even SystemExit, which would end this thread silently
            return Failure.of(error)

    def _record(self, run: ReadRun, result: Result) -> bool:
        """Store the result of the run's current task. Returns False if the reader must stop."""
        with run.lock:
            if run.abandoned or self._closed:
                run.current = None
                return False
            assert run.current
            task, started = run.current
            run.results.append(store(task, result))
            run.seconds += time.monotonic() - started
            run.current = None
        return True

    def _report(self, run: ReadRun) -> None:
        """Queue a finished run for `collect`, and wake the feeder."""
        run.ended = time.monotonic()
        self._finished.append(run)
        with self._closing:
            if not self._closed:
                os.write(self._wakeup_write_fd, b".")
