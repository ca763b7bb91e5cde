"""Simulated storage. It is slow until `warm_up`, and forked workers share its state."""

from __future__ import annotations

import mmap
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager

LATENCY = 0.030
SEEK, BYTES_PER_SECOND = 0.008, 150e6

_WARM, _FREE_AT, _HEAD = range(3)
_state = memoryview(mmap.mmap(-1, 24)).cast("d")
_arm = multiprocessing.get_context("fork").Lock()


def warm_up() -> None:
    _state[_WARM] = True


def latency() -> float:
    return 0.0 if _state[_WARM] else LATENCY


@contextmanager
def hard_disk(start: int | None, length: int) -> Iterator[None]:
    """Lasts for the requests before this one, a seek unless it follows the last, and the bytes.

    `start` is None for a file of its own. Its inode and its folder cost no further seeks here.
    """
    if _state[_WARM]:
        yield
        return
    with _arm:
        seconds = SEEK * (start != _state[_HEAD]) + length / BYTES_PER_SECOND
        _state[_FREE_AT] = done = max(time.monotonic(), _state[_FREE_AT]) + seconds
        _state[_HEAD] = -1 if start is None else start + length
    yield
    time.sleep(max(0.0, done - time.monotonic()))
