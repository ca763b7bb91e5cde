"""The messages between the consumer and the workers.

A message is a fixed record of integers. It may end in one `bytes` field, which holds more fixed
records or, where speed does not matter, a pickle. A field named `fd` carries a file descriptor.
"""

from __future__ import annotations

import array
import json
import pickle
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ...batch.records import BatchRequest
from ...diagnostics.timing import Timing
from ...diagnostics.usage import Usage
from ...errors import Failure

NO_SLOT = -1


class Request(NamedTuple):
    """Consumer to feeder: load this batch."""

    batch_id: int
    epoch: int
    start: int
    size: int
    settled: int  # as in BatchRequest
    spares: int  # their number
    rows: bytes  # int64 each: `size` indices, the spares, and then any keys, or turns and places

    @classmethod
    def of(cls, batch_id: int, request: BatchRequest) -> Request:
        epoch, _, start, indices, turns, settled, keys, spares, places = request
        rest = keys if turns is None or places is None else turns.tobytes() + places.tobytes()
        rows = indices.tobytes() + array.array("q", spares).tobytes() + rest
        return cls(batch_id, epoch, start, len(indices), settled, len(spares), rows)

    def unpack(self) -> tuple[Sequence[int], Sequence[int], bytes]:
        """Return the indices, the spares, and either the keys or the turns and places."""
        end = 8 * (self.size + self.spares)
        numbers = memoryview(self.rows)[:end].cast("q")
        return numbers[: self.size], numbers[self.size :], self.rows[end:]


class Release(NamedTuple):
    """Consumer to feeder: this batch slot is free again."""

    slot: int


class Cancel(NamedTuple):
    """Consumer to feeder: no batch requested so far is wanted any more."""


class EpochStarted(NamedTuple):
    """Consumer to feeder: an epoch starts, so measure from here."""

    period: int


class Capacity(NamedTuple):
    """Feeder to consumer: the number of workers or the size of the read ring has changed."""

    n_readers: int
    n_decoders: int
    read_slots: int
    read_slot_bytes: int


class BatchReady(NamedTuple):
    """Feeder to consumer: every row of this batch is written, or has failed."""

    batch_id: int
    slot: int
    native: int  # images that the native engine decoded
    fallbacks: int
    cache_hits: int
    cache_bytes: int
    report: bytes  # empty, or a pickled RowReport


class RowReport(NamedTuple):
    """The results of a batch or a run that are not stored in its slot, by row."""

    failures: dict[int, Failure]
    replaced: dict[int, int]  # failed rows that hold another sample, with its index
    pickled_objects: dict[int, bytes]  # a sample's strings, and all else that is not an array
    full_decodes: list[str]  # as in Decodes
    timings: list[Timing]  # of the few tasks that were timed

    @classmethod
    def empty(cls) -> RowReport:
        return cls({}, {}, {}, [], [])


class ReadRing(NamedTuple):
    """Feeder to decoders: map this block of the read ring. The blocks are numbered from 0."""

    fd: int
    slots: int
    slot_bytes: int
    block: int


class BatchRing(NamedTuple):
    """Feeder to consumer and decoders: map this batch ring, which has this pickled layout."""

    fd: int
    slots: int
    slot_bytes: int
    layout: bytes


class Run(NamedTuple):
    """Feeder to a decoder: load these samples."""

    tasks: bytes  # TASK each


class TaskData(NamedTuple):
    """Feeder to a decoder, ahead of a Run: a task's keys, or bytes that the read ring lacks."""

    task_id: int
    data: bytes


# task_id, epoch, place, index, batch slot, row, and the block, offset and length in the read ring
TASK = struct.Struct("=9q")


class FoundLayout(NamedTuple):
    """Decoder to feeder: the first sample has loaded, and waits for a batch ring."""

    batch_bytes: int
    layout: bytes


class RunDone(NamedTuple):
    """Decoder to feeder: its oldest run is finished."""

    nanoseconds: int
    cpu: int  # of those nanoseconds
    blocked: int  # of those nanoseconds
    disk_bytes: int
    native: int  # images that the native engine decoded
    fallbacks: int
    cache_hits: int
    report: bytes  # from `dump_report`; its rows count from the start of the run


class StartDecoder(NamedTuple):
    """Feeder to supervisor, and on to an adopted decoder: the decoder is to use this socket."""

    fd: int
    worker_id: int


class DecoderWaiting(NamedTuple):
    """Consumer to supervisor: it has started this decoder, which waits on this socket."""

    fd: int
    worker_id: int
    pid: int


class DecoderWanted(NamedTuple):
    """Supervisor to consumer: start a decoder in place of this one, which has ended."""

    worker_id: int


class StatusTable(NamedTuple):
    """Supervisor to an adopted decoder: map this WorkerStatusTable."""

    fd: int


class KillDecoder(NamedTuple):
    """Feeder to supervisor: kill this decoder."""

    worker_id: int


class DecoderExited(NamedTuple):
    """A decoder's parent to the feeder: it has ended, and can no longer write to a slot."""

    worker_id: int
    exit_code: int


class Setup(NamedTuple):
    """Consumer to a supervisor in a fresh interpreter: this is the job."""

    pickled_job: bytes


class Started(NamedTuple):
    """Decoder to feeder, or feeder to consumer: the sender started at this time."""

    monotonic_ns: int


class Notice(NamedTuple):
    """Any worker to the consumer, directly or through the feeder: a warning for the user."""

    text: bytes

    @classmethod
    def of(cls, text: str) -> Notice:
        return cls(text.encode(errors="backslashreplace"))


class FatalError(NamedTuple):
    """Any worker to the consumer, directly or through the feeder: the pipeline cannot go on."""

    error: bytes  # a pickled ShmLoaderError


Message = (
    Request
    | Release
    | Cancel
    | EpochStarted
    | Usage
    | Capacity
    | BatchReady
    | ReadRing
    | BatchRing
    | Run
    | TaskData
    | FoundLayout
    | RunDone
    | StartDecoder
    | DecoderWaiting
    | DecoderWanted
    | StatusTable
    | KillDecoder
    | DecoderExited
    | Setup
    | Started
    | Notice
    | FatalError
)


def dumps(value: object) -> bytes:
    """Pickle a value. Plain pickle is tried first, because cloudpickle may copy a class."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle  # slow to import

        return bytes(cloudpickle.dumps(value))


def dump_report(report: RowReport) -> bytes:
    """An empty report becomes no bytes. One with only timings, as in an ordinary batch, is JSON."""
    if report.failures or report.replaced or report.pickled_objects or report.full_decodes:
        return pickle.dumps(report)
    return json.dumps(report.timings).encode() if report.timings else b""


def load_report(packed: bytes) -> RowReport:
    if packed.startswith(b"["):
        return RowReport.empty()._replace(timings=list(map(Timing._make, json.loads(packed))))
    return pickle.loads(packed) if packed else RowReport.empty()
