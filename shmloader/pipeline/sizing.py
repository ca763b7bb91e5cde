"""Chooses the numbers of workers and slots and the length of runs, and checks that a ring fits."""

from __future__ import annotations

import os
import resource
import sys

from ..errors import OptionError, WorkerError
from ..memory.ring import RingSize, allocate, whole_pages
from ..options import Options

_KIB, _MIB = 1 << 10, 1 << 20
_MAX_DECODERS = 64
_ROWS_PER_DECODER = 8  # enough rows to keep a decoder busy: one run, and one more queued
_READ_RING_BYTES, _MOST_EXTRA_READ_BYTES = 32 * _MIB, 512 * _MIB
_MAX_READERS = 512
_LARGEST_READ_SLOT = 32 * _MIB
_SPARSE_SLOT_BYTES = 1024 * _MIB
_PIECE_BYTES = 4 * _MIB
_PREFETCHED_FILES = 256  # how far the readers may get ahead with path_of


def decoders(options: Options, cpus: int, samples: int) -> int:
    """Return the number of decoders to start with."""
    return options.n_decoders or max(1, min(cpus, _MAX_DECODERS, samples))


def most_decoders(n_decoders: int, samples: int) -> int:
    """Return the limit for adding decoders."""
    return min(16 * n_decoders, _MAX_DECODERS, samples, max(n_decoders, _free_descriptors() // 8))


def readers(options: Options, n_decoders: int, *, in_pieces: bool) -> int:
    """Return the number of readers to start with. `in_pieces` means reading archives in pieces."""
    if in_pieces:  # one reads and one waits; more would reach the disk out of order
        return options.n_readers or 2
    return options.n_readers or max(4, min(n_decoders, 32))


def most_readers(options: Options, n_readers: int) -> int:
    """Return the limit for adding readers."""
    most = min(_MAX_READERS, options.read_slots or _MAX_READERS, _free_descriptors() // 3)
    return options.n_readers or max(n_readers, most)


def _free_descriptors() -> int:
    """Return how many more files this process may open. Added workers must leave most of them."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - len(os.listdir("/dev/fd")) if limit > 0 else sys.maxsize


def piece(mean_bytes: float | None) -> int | None:
    """Return how many neighbouring files of an archive to fetch with one request."""
    return None if mean_bytes is None else max(1, min(1024, int(_PIECE_BYTES / max(1, mean_bytes))))


def extra_read_slots(extra_readers: int, slot_bytes: int) -> int:
    """Return how many slots to add to the read ring for added readers.

    Each needs one for its read, and one for what arrives while an earlier read is late.
    """
    return min(2 * extra_readers, _MOST_EXTRA_READ_BYTES // max(1, slot_bytes))


def first_read_slot(length: int) -> int:
    """Return the size of a read slot, from the length of the first file.

    That file may be one of the smallest or largest, so it counts only within limits.
    """
    floor = min(512 * _KIB, max(64 * _KIB, 64 * length))
    return whole_pages(min(max(floor, 2 * length), 4 * _MIB))


class SlotSizer:
    """Notices when many files are too large for the read slots."""

    def __init__(self) -> None:
        self._files = 0
        self._too_large: list[int] = []

    def larger_slot(self, length: int, slot_bytes: int) -> int | None:
        """Count a file. Returns a new size for the slots if more than one in eight do not fit."""
        self._files += 1
        if not slot_bytes < length <= _LARGEST_READ_SLOT:
            return None
        self._too_large.append(length)
        if len(self._too_large) < 4:
            return None
        is_often, typical = self._files < 32, sorted(self._too_large)[2]
        self._files, self._too_large = 0, []
        return whole_pages(min(2 * typical, _LARGEST_READ_SLOT)) if is_often else None


def read_ring(options: Options, n_decoders: int, n_readers: int, slot_bytes: int) -> RingSize:
    """Return the size of the read ring. Slots of no bytes only limit the files prefetched."""
    if not slot_bytes:
        return RingSize(options.read_slots or _PREFETCHED_FILES + 2 * n_readers, 0)
    per_decoder = 3 if slot_bytes > _MIB else 2 * _ROWS_PER_DECODER
    slots = max(_READ_RING_BYTES // slot_bytes, per_decoder * n_decoders + n_readers)
    return RingSize(options.read_slots or slots, slot_bytes)


def batch_ring(options: Options, n_decoders: int, samples: int, batch_bytes: int) -> RingSize:
    """Return the size of a batch ring that keeps all decoders busy."""
    # A `for` loop holds two batches: it asks for the next before it lets go of the last.
    filling = max(2, -(-_ROWS_PER_DECODER * n_decoders // options.batch_size))
    batches = -(-samples // options.batch_size)
    slots = 2 + filling if options.persistent_workers else min(2 + filling, batches + 1)
    return RingSize(options.batch_slots or slots, whole_pages(batch_bytes))


def sparse_ring(slots: int, address_space: int) -> RingSize:
    """Return the size of a sparse batch ring. `address_space` is negative if it has no limit."""
    room = address_space // (8 * slots) if address_space > 0 else _SPARSE_SLOT_BYTES
    return RingSize(slots, whole_pages(min(room, _SPARSE_SLOT_BYTES)))


class RunSizer:
    """Learns how long a sample takes, to make runs that last about `target` seconds.

    Long runs need fewer messages. Short runs share the work evenly and free their slots sooner.
    """

    def __init__(self, target: float) -> None:
        self._target = target
        self.seconds_each = target

    def record(self, samples: int, seconds: float) -> None:
        """Update the moving average with a finished run."""
        self.seconds_each += (seconds / samples - self.seconds_each) / 2

    def run_length(self, most: int) -> int:
        return max(1, min(most, int(self._target / max(self.seconds_each, 1e-7))))


def allocate_ring(name: str, size: RingSize, available: int, options: str) -> int:
    """Return a descriptor for a ring's memory. Errors advise the user to lower `options`."""
    if size.nbytes > available:
        raise OptionError(
            f"The {name} ring needs {size.nbytes:,} bytes ({size.slots} slots of "
            f"{size.slot_bytes:,}), but only {available:,} bytes of memory are available. "
            f"Lower {options}."
        )
    try:
        return allocate(size.nbytes)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}."
        ) from None
