"""Everything that the batcher and the workers say to each other.

A message is a fixed record of integers. It may end in one `bytes` field, which holds further
fixed records or, off the hot path, a pickle. A field named `fd` carries a file descriptor.
"""

from __future__ import annotations

import pickle
import struct
from typing import NamedTuple

import cloudpickle

from ..errors import Failure

NO_SLOT = -1


class Request(NamedTuple):
    """Batcher to feeder: load this batch."""

    serial: int
    epoch: int
    start: int
    size: int
    settled: int  # as in Step
    rows: bytes  # int64 each: `size` indices, and then any turns or keys


class Release(NamedTuple):
    """Batcher to feeder: this batch slot is free again."""

    slot: int


class Cancel(NamedTuple):
    """Batcher to feeder: no batch requested so far is wanted any more."""


class Mark(NamedTuple):
    """Batcher to feeder: an epoch starts, so measure from here."""

    mark: int


class Usage(NamedTuple):
    """Feeder to batcher: since the last Usage or Mark."""

    mark: int = 0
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
    decoders_cpu: int = 0  # and those that were spent on a CPU


class Capacity(NamedTuple):
    """Feeder to batcher: whenever one of these changes."""

    n_readers: int
    n_decoders: int
    read_slots: int
    read_slot_bytes: int


class Filled(NamedTuple):
    """Feeder to batcher: every row of this batch is written, or has failed."""

    serial: int
    slot: int
    fallbacks: int
    cache_hits: int
    cache_bytes: int
    notes: bytes  # empty, or a pickled Notes


class Notes(NamedTuple):
    """What a batch or a run has besides its slot, by row."""

    failures: dict[int, Failure]
    replaced: set[int]  # failed rows that hold another sample
    others: dict[int, bytes]  # a sample's strings and other objects, pickled

    @classmethod
    def empty(cls) -> Notes:
        return cls({}, set(), {})


class ReadRing(NamedTuple):
    """Feeder to decoders: these slots follow any that were announced before."""

    fd: int
    slots: int
    slot_bytes: int
    first_slot: int


class BatchRing(NamedTuple):
    """Feeder to batcher and decoders."""

    fd: int
    slots: int
    slot_bytes: int
    layout: bytes


class Run(NamedTuple):
    """Feeder to a decoder: load these samples."""

    tasks: bytes  # TASK each


class Spill(NamedTuple):
    """Feeder to a decoder, ahead of a Run: a task's keys, or bytes too long for its read slot."""

    ticket: int
    data: bytes


# ticket, epoch, position, index, read slot, length, batch slot, row
TASK = struct.Struct("=8q")


class FoundLayout(NamedTuple):
    """Decoder to feeder: the first sample has loaded, and waits for a batch ring."""

    batch_bytes: int
    layout: bytes


class Done(NamedTuple):
    """Decoder to feeder: its oldest run is finished."""

    nanoseconds: int
    cpu: int  # of those nanoseconds
    blocked: int  # of those nanoseconds
    disk_bytes: int
    fallbacks: int
    cache_hits: int
    notes: bytes  # empty, or a pickled Notes whose rows count from the start of the run


class StartDecoder(NamedTuple):
    """Feeder to supervisor."""

    fd: int
    seat: int


class KillDecoder(NamedTuple):
    """Feeder to supervisor."""

    seat: int


class DecoderExited(NamedTuple):
    """Supervisor to feeder."""

    seat: int
    exit_code: int


class Setup(NamedTuple):
    """Batcher to a supervisor that is a fresh interpreter."""

    parcel: bytes


class Started(NamedTuple):
    """Feeder to batcher."""

    monotonic_ns: int


class Stuck(NamedTuple):
    """Feeder to batcher: this sample has been under way for a long time."""

    sample: int
    reading: int
    seconds: int


class Notice(NamedTuple):
    """Feeder to batcher: a warning for the user."""

    text: bytes


class Broken(NamedTuple):
    """Towards the batcher: the pipeline cannot go on."""

    error: bytes  # a pickled ShmLoaderError


Message = (
    Request
    | Release
    | Cancel
    | Mark
    | Usage
    | Capacity
    | Filled
    | ReadRing
    | BatchRing
    | Run
    | Spill
    | FoundLayout
    | Done
    | StartDecoder
    | KillDecoder
    | DecoderExited
    | Setup
    | Started
    | Stuck
    | Notice
    | Broken
)


def dumps(value: object) -> bytes:
    """Pickle by reference where that works, so that a class arrives as itself and not a copy."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))


def pack_notes(notes: Notes) -> bytes:
    return pickle.dumps(notes) if any(notes) else b""


def unpack_notes(packed: bytes) -> Notes:
    return pickle.loads(packed) if packed else Notes.empty()
