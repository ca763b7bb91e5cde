"""The threads that fill the read ring."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections import deque
from typing import NamedTuple

from ..datasets.access import Access
from ..errors import Failure
from ..memory.ring import Ring
from .scheduler import Task


class Report(NamedTuple):
    run: list[Task]
    # For each task: its length, or its bytes while there is no ring yet, or why it failed.
    results: list[int | memoryview | Failure]
    seconds: float


class Readers:
    def __init__(self, access: Access, count: int) -> None:
        self.ring: Ring | None = None
        self.idle = count
        self._access = access
        self._runs: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()
        self._reports: deque[Report] = deque()
        self._bell, self._ringer = os.pipe()
        for _ in range(count):
            threading.Thread(target=self._work, name="shmloader-reader", daemon=True).start()

    def fileno(self) -> int:
        """Readable when there are reports to collect."""
        return self._bell

    def submit(self, run: list[Task]) -> None:
        self.idle -= 1
        self._runs.put(run)

    def collect(self) -> list[Report]:
        reports = [self._reports.popleft() for _ in os.read(self._bell, 4096)]
        self.idle += len(reports)
        return reports

    def _work(self) -> None:
        while True:
            run = self._runs.get()
            started = time.monotonic()
            results = [self._read(task) for task in run]
            self._reports.append(Report(run, results, time.monotonic() - started))
            os.write(self._ringer, b".")

    def _read(self, task: Task) -> int | memoryview | Failure:
        try:
            if self.ring is None:
                return self._access.read(task.index)
            return self._access.read_into(task.index, self.ring.slot(task.read_slot))
        except BaseException as error:  # even SystemExit, which would end this thread unseen
            return Failure.of(error)
