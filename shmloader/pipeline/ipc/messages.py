"""The messages between the consumer and the workers.

A message is a fixed record of integers. It may end in `bytes` fields, which hold more fixed
records or, where speed does not matter, a pickle. A field named `fd` carries a file descriptor.
"""

from __future__ import annotations

import array
import pickle
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ...batch.records import BatchRequest
from ...diagnostics.usage import SlowReads, Usage
from ...errors import ShmLoaderError, WorkerError

NO_SLOT = -1
NOT_STORED = -1  # the offset of a file that is not in the read ring


class Request(NamedTuple):
    """Consumer to feeder: load this batch. See `BatchRequest`. Its arrays are int64."""

    batch_id: int
    epoch: int
    start: int
    settled: int
    indices: bytes
    spares: bytes
    turns: bytes
    places: bytes
    keys: bytes

    @classmethod
    def of(cls, batch_id: int, request: BatchRequest) -> Request:
        return cls(
            batch_id=batch_id,
            epoch=request.epoch,
            start=request.start,
            settled=request.settled,
            indices=request.indices.tobytes(),
            spares=array.array("q", request.spares).tobytes(),
            turns=b"" if request.turns is None else request.turns.tobytes(),
            places=b"" if request.places is None else request.places.tobytes(),
            keys=request.keys,
        )


class Paths(NamedTuple):
    """Consumer to feeder: this batch will probably open these files."""

    batch_id: int
    joined: bytes  # by NULs


class Pause(NamedTuple):
    """Consumer to feeder, and on to the decoders: leave the storage alone, or go on again."""

    is_paused: int


class Span(NamedTuple):
    """Consumer to feeder, and on to the decoders: this is the batch format's `span` from now on."""

    bits: int


class OpenedFiles(NamedTuple):
    """A decoder through the feeder to the consumer: these samples have waited."""

    pickled: bytes  # a list of `Opened`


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
    cache_bytes: int
    report: bytes  # from `Report.dumps`


class ReadRing(NamedTuple):
    """Feeder to decoders: map the read ring."""

    fd: int
    slots: int
    slot_bytes: int


class BatchRing(NamedTuple):
    """Feeder to consumer and decoders: map this batch ring, which has this pickled layout."""

    fd: int
    slots: int
    slot_bytes: int
    layout: bytes


class Run(NamedTuple):
    """Feeder to a decoder: load these samples."""

    epoch: int
    slot: int
    tasks: bytes  # TASK each
    keys: bytes  # if the batch is one task


# The fields of a task: its id, place, index and row, and its offset and length in the read ring.
TASK = struct.Struct("=6q")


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
    report: bytes  # from `Report.dumps`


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

    pickled: bytes

    @classmethod
    def of(cls, error: ShmLoaderError | str) -> FatalError:
        return cls(pickle.dumps(WorkerError(error) if isinstance(error, str) else error))

    def error(self) -> ShmLoaderError:
        return pickle.loads(self.pickled)  # type: ignore[no-any-return]


Message = (
    Request
    | Paths
    | Pause
    | Span
    | OpenedFiles
    | SlowReads
    | Release
    | Cancel
    | EpochStarted
    | Usage
    | Capacity
    | BatchReady
    | ReadRing
    | BatchRing
    | Run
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


def integers(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("q")


def dumps(value: object) -> bytes:
    """Pickle a value. Plain pickle is tried first, because cloudpickle may copy a class."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle  # slow to import

        return bytes(cloudpickle.dumps(value))
