"""Shows which sample each decoder is on and since when, even after it has died."""

from __future__ import annotations

import mmap
import time

_WORDS_PER_SEAT = 8  # a cache line each


class Board:
    """Made before the workers are forked, so that they share it."""

    def __init__(self, seats: int) -> None:
        self._words = memoryview(mmap.mmap(-1, seats * _WORDS_PER_SEAT * 8)).cast("q")

    def begin(self, seat: int, ticket: int) -> None:
        at = seat * _WORDS_PER_SEAT
        self._words[at] = 0
        self._words[at + 1] = ticket
        self._words[at] = time.monotonic_ns()

    def clear(self, seat: int) -> None:
        self._words[seat * _WORDS_PER_SEAT] = 0

    def current(self, seat: int) -> tuple[int, float] | None:
        """The task's ticket and its start by `time.monotonic`; None between tasks."""
        at = seat * _WORDS_PER_SEAT
        started, ticket = self._words[at], self._words[at + 1]
        # The same start on both sides of the ticket shows that the two belong together.
        return (ticket, started / 1e9) if started and started == self._words[at] else None
