"""The records of what the workers did, and of how they spent their time."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import NamedTuple

from .timing import Timing


class Usage(NamedTuple):
    """What the workers did in a period of time. The feeder sends one ahead of finished batches.

    "Getting" means waiting for input, and "putting" means waiting for a free slot.
    """

    period: int = 0
    restarts: int = 0
    peak_read_slots: int = 0
    peak_batch_slots: int = 0
    # These are nanoseconds, times the number of workers or slots in that state.
    elapsed: int = 0
    reading: int = 0
    readers_getting: int = 0
    readers_putting: int = 0
    decoding: int = 0
    decoders_getting: int = 0
    decoders_putting: int = 0
    decoders_starved: int = 0  # the part of decoders_getting with a read under way
    read_slots: int = 0
    batch_slots: int = 0
    # These are plain sums.
    bytes_read: int = 0
    disk_bytes: int = 0
    decoders_blocked: int = 0  # nanoseconds of `decoding` that were spent waiting on something

    def plus(self, later: Usage) -> Usage:
        """Return the totals of two records. Their `period` has no meaning."""
        return Usage._make(map(operator.add, self, later))._replace(
            peak_read_slots=max(self.peak_read_slots, later.peak_read_slots),
            peak_batch_slots=max(self.peak_batch_slots, later.peak_batch_slots),
        )


class SlowReads(NamedTuple):
    """What was read in a period in which the samples mostly waited for their files."""

    nanoseconds: int = 0
    files: int = 0
    bytes: int = 0

    @property
    def files_per_second(self) -> float:
        return 1e9 * self.files / self.nanoseconds

    def plus(self, later: SlowReads) -> SlowReads:
        return SlowReads._make(map(operator.add, self, later))


@dataclass(slots=True)
class Tally:
    """What was counted while some tasks were loaded."""

    native: int = 0  # images that the native engine decoded
    pillow: int = 0
    cache_hits: int = 0
    full_decodes: list[str] = field(default_factory=list)  # as in Decodes
    timings: list[Timing] = field(default_factory=list)  # of the few tasks that were timed

    def add(self, other: Tally) -> None:
        self.native += other.native
        self.pillow += other.pillow
        self.cache_hits += other.cache_hits
        self.full_decodes += other.full_decodes
        self.timings += other.timings
