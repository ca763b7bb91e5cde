"""Processes that only sleep, with no loader. A sleep lasts too long, and this shows by how much."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Iterator

from .jobs import Job


def _sleep(times: int, seconds: float) -> None:
    for _ in range(times):
        time.sleep(seconds)


class Sleepers:
    """Each epoch is one batch, which is ready when every process has slept for its share."""

    def __init__(self, root: str, job: Job, samples: int, seconds: float, workers: int) -> None:
        self._pool = multiprocessing.get_context("fork").Pool(workers)
        self._shares = [(len(range(n, samples, workers)), seconds) for n in range(workers)]
        self._samples = samples

    def __iter__(self) -> Iterator[tuple[range, None]]:
        self._pool.starmap(_sleep, self._shares, chunksize=1)
        yield range(self._samples), None
