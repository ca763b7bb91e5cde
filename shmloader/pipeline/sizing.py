"""Chooses the numbers of workers and slots and the length of runs, and checks that a ring fits."""

from __future__ import annotations

import os
import resource
import sys

from .. import system
from ..errors import OptionError, WorkerError
from ..memory.ring import RingSize, allocate, allocate_first_slot, whole_pages
from ..options import Options

_KIB, _MIB = 1 << 10, 1 << 20
_MOST_WAITING_DECODERS = 64  # unless there are many CPUs
_ROWS_PER_DECODER = 8  # enough rows to keep a decoder busy: one run, and one more queued
_LONGEST_RUN = 128
_RUNS_WITH_SLOTS = 3  # for each decoder: it holds two, and one more is read ahead
# Short runs cost more for each sample. So a ring may take this many bytes to allow long ones,
# but at most this share of the free memory.
_LONG_RUN, _BYTES_FOR_LONG_RUNS, _MEMORY_SHARE = 16, 512 * _MIB, 32
# A fitted read ring is for quick reads, which are done long before a decoder has used up its runs.
_FITTED_RUN, _FITTED_RUNS_WITH_SLOTS = 32, 2
# Its slots are this many times as large as the mean file. Outside the range, it is fitted again.
_FITTED, _TIGHTEST, _LOOSEST = 1.2, 1.1, 1.4
_FEWEST_SAMPLES_TO_FIT = 512
_READ_RING_BYTES, _MOST_EXTRA_READ_BYTES = 32 * _MIB, 512 * _MIB
_FIRST_READ_BYTES = 12 * _MIB
_MAX_READERS = 512
_LARGEST_READ_SLOT = 32 * _MIB
_SPARSE_SLOT_BYTES, _SPARE_SLOTS = 1024 * _MIB, 4
_LARGE_BATCH = 8 * _MIB
_PIECE_BYTES = 4 * _MIB
_PREFETCHED_FILES = 256  # how far the readers may get ahead with path_of


def decoders(options: Options, cpus: int, samples: int) -> int:
    """Return the number of decoders to start with."""
    return options.n_decoders or max(1, min(cpus, samples, _free_descriptors() // 8))


def most_decoders(n_decoders: int, samples: int) -> int:
    """Return the limit for adding decoders."""
    most = min(16 * n_decoders, max(2 * n_decoders, _MOST_WAITING_DECODERS), samples)
    return min(most, max(n_decoders, _free_descriptors() // 8))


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
    """Chooses the size of the read slots from the lengths of the files that have been read."""

    def __init__(self) -> None:
        self._too_large: list[int] = []
        self._files_to_grow = 0  # since the last decision of `larger_slot`
        self._files = self._bytes = 0  # since the last decision of `fitted_slot`
        self._files_to_fit = 64

    def record(self, files: int, total_bytes: int) -> None:
        self._files_to_grow += files
        self._files += files
        self._bytes += total_bytes

    def fitted_slot(self, slot_bytes: int, run: int, samples: int) -> int | None:
        """Return a better size for the slots, if runs of this length share theirs, or None."""
        if self._files < self._files_to_fit or run < _LONG_RUN or samples < _FEWEST_SAMPLES_TO_FIT:
            return None
        mean, self._files, self._bytes = self._bytes / self._files, 0, 0
        fitted = whole_pages(int(_FITTED * mean))
        is_good = _TIGHTEST * mean <= slot_bytes <= max(fitted, _LOOSEST * mean)
        # Each new ring makes the next decision wait longer, so uneven data replaces few rings.
        self._files_to_fit = max(512, self._files_to_fit * (1 if is_good else 4))
        return None if is_good or fitted > 512 * _KIB else fitted

    def larger_slot(self, length: int, slot_bytes: int, is_fitted: bool) -> int | None:
        """Note a file that found no room. Returns a new size if more than one in eight do not."""
        if not slot_bytes < length <= _LARGEST_READ_SLOT:
            return None
        self._too_large.append(length)
        enough = 32 if is_fitted else 4  # with fitted slots, they come in groups at a run's end
        if len(self._too_large) < enough:
            return None
        is_often, typical = self._files_to_grow < 8 * enough, sorted(self._too_large)[enough // 2]
        self._files_to_grow, self._too_large = 0, []
        return whole_pages(min(2 * typical, _LARGEST_READ_SLOT)) if is_often else None


def _bytes_for_long_runs() -> int:
    return min(_BYTES_FOR_LONG_RUNS, system.available_memory() // _MEMORY_SHARE)


def _rows_for_long_runs(n_decoders: int, samples: int, row_bytes: int) -> int:
    """Return how many rows or read slots allow long runs, as far as they are cheap and of use."""
    affordable = _bytes_for_long_runs() // max(1, row_bytes)
    return min(_RUNS_WITH_SLOTS * _LONG_RUN * n_decoders, samples, affordable)


def read_ring(
    options: Options, n_decoders: int, n_readers: int, samples: int, slot_bytes: int
) -> RingSize:
    """Return the size of the read ring. Slots of no bytes only limit the files prefetched."""
    if not slot_bytes:
        return RingSize(options.read_slots or _PREFETCHED_FILES + 2 * n_readers, 0)
    per_decoder = 3 if slot_bytes > _MIB else 2 * _ROWS_PER_DECODER
    slots = max(_READ_RING_BYTES // slot_bytes, per_decoder * n_decoders + n_readers)
    if slot_bytes <= 512 * _KIB:  # small files decode quickly, so their runs must be long
        slots = max(slots, _rows_for_long_runs(n_decoders, samples, slot_bytes))
    return RingSize(options.read_slots or slots, slot_bytes)


def first_read_block(ring: RingSize, n_decoders: int, n_readers: int) -> RingSize:
    """Return the part of a read ring that the first batch must wait for."""
    slots = max(_FIRST_READ_BYTES // ring.slot_bytes, 4 * n_decoders + n_readers)
    return ring._replace(slots=min(ring.slots, slots))


def fitted_read_ring(slots: int, n_decoders: int, slot_bytes: int) -> RingSize:
    """Return the size of the ring with fitted slots that replaces one of this many `slots`."""
    wanted = _FITTED_RUNS_WITH_SLOTS * _FITTED_RUN * n_decoders
    return RingSize(max(slots, min(wanted, _bytes_for_long_runs() // slot_bytes)), slot_bytes)


def batch_ring(options: Options, n_decoders: int, samples: int, batch_bytes: int) -> RingSize:
    """Return the size of a batch ring that keeps all decoders busy."""
    # A `for` loop holds two batches: it asks for the next before it lets go of the last.
    filling = max(2, -(-_ROWS_PER_DECODER * n_decoders // options.batch_size))
    rows = _rows_for_long_runs(n_decoders, samples, batch_bytes // options.batch_size)
    filling = max(filling, min(rows // options.batch_size, n_decoders // 2))
    batches = -(-samples // options.batch_size)
    slots = 2 + filling if options.persistent_workers else min(2 + filling, batches + 1)
    return RingSize(options.batch_slots or slots, whole_pages(batch_bytes))


def grows(options: Options, ring: RingSize) -> bool:
    """Return whether a batch ring starts with one slot, to which the consumer adds the others."""
    is_large = ring.slots >= 4 and ring.slot_bytes >= _LARGE_BATCH
    return is_large and not options.batch_slots and system.LINUX  # others cannot reserve a slot


def sparse_ring(slots: int) -> RingSize:
    """Return the size of a sparse batch ring, which `ulimit -v` and `ulimit -f` may lower.

    It has spare slots, to stand in for those that the loop keeps or a fork has inherited.
    """
    slots += _SPARE_SLOTS
    room = _SPARSE_SLOT_BYTES
    for kind, share in (resource.RLIMIT_AS, 8), (resource.RLIMIT_FSIZE, 2):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit // (share * slots))
    return RingSize(slots, whole_pages(room))


def longest_run(slots: int, n_decoders: int, *, fitted: bool = False) -> int:
    """Return the longest run for which each decoder has enough of these read slots or rows."""
    runs = _FITTED_RUNS_WITH_SLOTS if fitted else _RUNS_WITH_SLOTS
    return max(1, min(_LONGEST_RUN, slots // (runs * n_decoders)))


def even_run(longest: int, rows: int) -> int:
    """Return the length of at most `longest` that cuts a batch into the fewest, even runs."""
    return -(-rows // -(-rows // longest))


class RunSizer:
    """Learns how long a sample takes, to make runs that last about `target` seconds.

    Long runs need fewer messages. Short runs share the work evenly and free their slots sooner.
    """

    def __init__(self, target: float) -> None:
        self._target = target
        self.seconds_each = target
        self._samples = 2.0  # that the average stands for

    def record(self, samples: int, seconds: float) -> None:
        """Update the moving average with a finished run. A longer run counts for more."""
        self._samples = self._samples / 2 + samples
        self.seconds_each += (seconds - samples * self.seconds_each) / self._samples

    def run_length(self, most: int) -> int:
        return max(1, min(most, int(self._target / max(self.seconds_each, 1e-7))))


def allocate_ring(
    name: str, size: RingSize, available: int, options: str, *, growing: bool = False
) -> int:
    """Return a descriptor for a ring's memory. Errors advise the user to lower `options`."""
    if size.nbytes > available:
        raise OptionError(
            f"The {name} ring needs {size.nbytes:,} bytes ({size.slots} slots of "
            f"{size.slot_bytes:,}), but only {available:,} bytes of memory are available. "
            f"Lower {options}."
        )
    try:
        return allocate_first_slot(size) if growing else allocate(size.nbytes)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}, or raise the limits that `ulimit -a` shows."
        ) from None
