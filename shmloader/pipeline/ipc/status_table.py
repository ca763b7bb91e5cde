"""Shows which task each decoder is working on and since when, even after it has died."""

from __future__ import annotations

import mmap
import time

STARTING = -1  # the task id of a decoder that is running the dataset's code for a new worker
_WORDS_PER_WORKER = 8  # a cache line each


class WorkerStatusTable:
    """Shared memory with one entry for each decoder. Its last word tells them all to stop."""

    def __init__(self, workers: int, fd: int = -1) -> None:
        """With no `fd`, only threads and later forks share it."""
        self._words = memoryview(mmap.mmap(fd, self.nbytes(workers))).cast("q")

    @staticmethod
    def nbytes(workers: int) -> int:
        return (workers + 1) * _WORDS_PER_WORKER * 8

    def stop(self) -> None:
        """Tell the decoders to begin no further task."""
        self._words[-1] = 1

    @property
    def is_stopped(self) -> bool:
        return bool(self._words[-1])

    def begin(self, worker_id: int, task_id: int) -> None:
        """Record that a decoder starts this task now."""
        at = worker_id * _WORDS_PER_WORKER
        self._words[at] = 0
        self._words[at + 1] = task_id
        self._words[at] = time.monotonic_ns()

    def entry(self, worker_id: int) -> memoryview:
        """Return a decoder's start time and task id, for native code that does `begin` itself."""
        return self._words[worker_id * _WORDS_PER_WORKER :][:2]

    def clear(self, worker_id: int) -> None:
        """Record that a decoder is between tasks."""
        self._words[worker_id * _WORDS_PER_WORKER] = 0

    def current(self, worker_id: int) -> tuple[int, float] | None:
        """Return a decoder's task id and its `time.monotonic` start, or None between tasks."""
        at = worker_id * _WORDS_PER_WORKER
        started, task_id = self._words[at], self._words[at + 1]
        # There is no lock. If the start time is unchanged, it belongs to the id that was read.
        return (task_id, started / 1e9) if started and started == self._words[at] else None
