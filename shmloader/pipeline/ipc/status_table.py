"""Shows which sample each decoder is on and since when, even after it has died."""

from __future__ import annotations

import mmap
import time

_WORDS_PER_WORKER = 8  # a cache line each


class WorkerStatusTable:
    """Made before the workers are forked, so that they share it."""

    def __init__(self, workers: int) -> None:
        self._words = memoryview(mmap.mmap(-1, workers * _WORDS_PER_WORKER * 8)).cast("q")

    def begin(self, worker_id: int, task_id: int) -> None:
        at = worker_id * _WORDS_PER_WORKER
        self._words[at] = 0
        self._words[at + 1] = task_id
        self._words[at] = time.monotonic_ns()

    def clear(self, worker_id: int) -> None:
        self._words[worker_id * _WORDS_PER_WORKER] = 0

    def current(self, worker_id: int) -> tuple[int, float] | None:
        """The task's task_id and its start by `time.monotonic`; None between tasks."""
        at = worker_id * _WORDS_PER_WORKER
        started, task_id = self._words[at], self._words[at + 1]
        # The same start on both sides of the task_id shows that the two belong together.
        return (task_id, started / 1e9) if started and started == self._words[at] else None
