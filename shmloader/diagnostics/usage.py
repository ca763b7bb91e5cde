"""The record of how the workers spent their time."""

from __future__ import annotations

from typing import NamedTuple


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
