"""Chooses the numbers of workers and slots and the length of runs, and gives a ring its memory."""

from __future__ import annotations

import functools
import os
import resource
import sys

from .. import interrupts, system
from ..diagnostics.usage import Usage
from ..errors import OptionError, WorkerError
from ..memory.ring import RingSize, allocate, reserve_slot, whole_pages
from ..options import Options

_MIB = 1 << 20
_MOST_WAITING_DECODERS = 64  # unless there are many CPUs
_MAX_READERS = 512

_LONG_RUN, _LONGEST_RUN = 16, 128
_RUNS_WITH_ROWS = 3  # for each decoder: it holds two, and one more waits for it
_ROWS_PER_DECODER = 8  # enough rows to keep a decoder busy: one run, and one more queued
_BYTES_FOR_LONG_RUNS = 512 * _MIB
_LARGE_BATCH = 8 * _MIB
_SPARSE_SLOT_BYTES, _SPARE_SLOTS = 1024 * _MIB, 4

# These allow each decoder two runs of 32 photographs, and longer runs of tiny files.
_HELD_BYTES_PER_DECODER, _HELD_FILES_PER_DECODER, _HELD_TINY_FILES = 9 * _MIB, 64, 512
_HELD_BYTES_FOR_READERS = 512 * _MIB  # for all those that are added while storage is slow
_PIECE_BYTES = 4 * _MIB
_PREFETCHED_FILES = 256

# With these, three late batches in a row are enough for the last slot, and so is one in four.
_DECAY, _ENOUGH = 0.9, 2.5
_MOSTLY = 0.8  # a loop that waits for more than this share of the time is clearly faster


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


def prefetching_readers(options: Options, n_decoders: int) -> int:
    """Return the number to start with if they only prefetch, which takes no memory of ours."""
    most = most_readers(options, 4, loads_batches=True)
    return options.n_readers or min(max(16, n_decoders), most)


def most_readers(options: Options, n_readers: int, *, loads_batches: bool) -> int:
    """Return the limit for adding readers. With `loads_batches`, a read slot has many files."""
    files = None if loads_batches else options.read_slots
    most = min(_MAX_READERS, files or _MAX_READERS, _free_descriptors() // 3)
    return options.n_readers or max(n_readers, most)


def _free_descriptors() -> int:
    """Return how many more files this process may open. Added workers must leave most of them."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - len(os.listdir("/dev/fd")) if limit > 0 else sys.maxsize


def piece(mean_bytes: float | None) -> int | None:
    """Return how many neighbouring files of an archive to fetch with one request."""
    return None if mean_bytes is None else max(1, min(1024, int(_PIECE_BYTES / max(1, mean_bytes))))


def prefetched_files(n_readers: int) -> int:
    """Return how far the readers may get ahead with `path_of`."""
    return _PREFETCHED_FILES + 2 * n_readers


def held_files(n_decoders: int, first_readers: int, n_readers: int, bytes_each: int) -> int:
    """Return how many files may wait in the read ring."""
    most = max(_HELD_TINY_FILES, _HELD_FILES_PER_DECODER * n_decoders)
    files = min(most, _HELD_BYTES_PER_DECODER * n_decoders // bytes_each)
    least = _RUNS_WITH_ROWS * n_decoders + first_readers
    # An added reader needs room for its read, and for what arrives while an earlier read is late.
    added = 2 * (n_readers - first_readers)
    return max(least, files) + min(added, _HELD_BYTES_FOR_READERS // bytes_each)


def read_ring_bytes(options: Options, n_decoders: int) -> int:
    """Return the size of the read ring's sparse file, which is the most that it can ever hold."""
    wanted = max(
        2 * _HELD_BYTES_FOR_READERS + 32 * _MIB * n_decoders, (options.read_slots or 0) * _MIB
    )
    return _mappable(min(wanted, system.available_memory() // 2))


def batch_ring(options: Options, n_decoders: int, samples: int, batch_bytes: int) -> RingSize:
    """Return the size of a batch ring that keeps all decoders busy."""
    rows = options.batch_size
    # Short runs cost more for each sample, so there are rows for long ones while that is cheap.
    affordable = min(_BYTES_FOR_LONG_RUNS, system.available_memory() // 32) // max(1, batch_bytes)
    for_long_runs = min(_RUNS_WITH_ROWS * _LONG_RUN * n_decoders, samples) // rows
    least = max(2, -(-_ROWS_PER_DECODER * n_decoders // rows))
    filling = max(least, min(for_long_runs, affordable, n_decoders // 2))
    # A `for` loop holds two batches: it asks for the next before it lets go of the last.
    slots = 2 + filling
    if not options.persistent_workers:
        slots = min(slots, -(-samples // rows) + 1)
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
    return RingSize(slots, whole_pages(_mappable(slots * _SPARSE_SLOT_BYTES) // slots))


def _mappable(nbytes: int) -> int:
    """Lower the size of a sparse file to a share of what `ulimit -v` and `ulimit -f` allow."""
    for kind, share in (resource.RLIMIT_AS, 8), (resource.RLIMIT_FSIZE, 2):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            nbytes = min(nbytes, limit // share)
    return nbytes


def longest_run(batch_rows: int, read_slots: int, n_decoders: int) -> int:
    """Return the longest run for which each decoder has enough rows, and any read slots."""
    longest = min(_LONGEST_RUN, batch_rows // (_RUNS_WITH_ROWS * n_decoders))
    if read_slots:  # a run's files are read while the run before it is decoded
        longest = min(longest, read_slots // (2 * n_decoders))
    return max(1, longest)


def even_run(longest: int, rows: int) -> int:
    """Return the length of at most `longest` that cuts a batch into the fewest, even runs."""
    return -(-rows // -(-rows // longest))


def check_fits(name: str, size: RingSize, options: str) -> None:
    """Raise OptionError, with the advice to lower `options`, if a ring exceeds the free memory."""
    if size.nbytes > (available := system.available_memory()):
        raise OptionError(
            f"The {name} ring needs {size.nbytes:,} bytes ({size.slots} slots of "
            f"{size.slot_bytes:,}), but only {available:,} bytes of memory are available. "
            f"Lower {options}."
        )


def allocate_ring(name: str, size: RingSize, options: str, *, reserved: int) -> int:
    """Return a descriptor for a ring whose first `reserved` slots have memory."""
    try:
        return allocate(size, reserved)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}, or raise the limits that `ulimit -a` shows."
        ) from None


class _Descriptor:
    """A copy of a descriptor. It stays open while referred to, even if the loader is closed."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        interrupts.Finalizer(self, functools.partial(os.close, self.fd), at_exit=False)


class RingGrowth:
    """Brings the slots of a large batch ring into use, in the training process. Close it after use.

    The feeder reserves only the first slot, so that the first batch does not wait for the others.
    The last slot is a spare. A loop that is clearly faster or slower than the decoders gains
    nothing from it, but one that is about as fast, or uneven, does.
    """

    def __init__(self, fd: int, ring: RingSize) -> None:
        self.slots = 1  # that are reserved
        self.waited = 0  # nanoseconds for which the loop has waited since the last `note`
        self._most, self._slot_bytes = ring.slots, ring.slot_bytes
        self._late_batches = 0.0
        self._file: _Descriptor | None = _Descriptor(fd)

    def note(self, usage: Usage, *, was_awaited: bool) -> None:
        """Note whether the loop had to wait for a batch because the decoders lacked a slot."""
        is_faster, self.waited = self.waited > _MOSTLY * usage.elapsed, 0
        if self.slots == self._most - 1:
            lacked_a_slot = usage.decoders_putting > usage.decoding / 20
            was_late = was_awaited and lacked_a_slot and not is_faster
            self._late_batches = _DECAY * self._late_batches + was_late

    def wanted(self, batches: int) -> int:
        """Return how many slots should be in use once the loop has had this many batches."""
        if self._late_batches > _ENOUGH:  # one late batch proves nothing: it follows any pause
            return self._most
        return min(2 * (batches + 1), self._most - 1)

    def add_slot(self) -> bool:
        """Reserve the next slot. Returns False if there is none, or no memory for it."""
        if self.slots == self._most or not (file := self._file):
            return False
        try:
            reserve_slot(file.fd, self.slots, self._slot_bytes)
        except OSError:  # a ring of any size gives the same batches
            self._most = self.slots
            return False
        self.slots += 1
        return True

    def close(self) -> None:
        self._file = None
