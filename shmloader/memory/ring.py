"""Rings: blocks of shared memory, divided into slots. They have no name, so they cannot leak."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory
from typing import NamedTuple

from .. import system
from ..errors import WorkerError

_ALIGNMENT = 64
_MOST_RANKS = 16  # that are likely to share /dev/shm


def allocate(size: RingSize, reserved: int) -> int:
    """Return a descriptor for a ring that only this user can read, or raise OSError.

    The first `reserved` slots have memory. Reserve any other before its first use.
    """

    def reserve_in(fd: int) -> int:
        with _closed_on_error(fd):
            if reserved == size.slots:
                system.reserve(fd, 0, size.nbytes)
            else:
                for slot in range(reserved):
                    reserve_slot(fd, slot, size.slot_bytes)
        return fd

    with suppress(OSError, ValueError):  # /dev/shm may be full, read-only or absent
        free = system.free_shared_memory()
        if reserved == size.slots or free is None or free >= _MOST_RANKS * size.nbytes:
            return reserve_in(_unlinked(size.nbytes))
    return reserve_in(system.nameless_memory(size.nbytes))


def reserve_slot(fd: int, slot: int, slot_bytes: int) -> None:
    """Reserve the memory of a slot that has not been used yet, or raise OSError."""
    system.use_huge_pages(fd, slot * slot_bytes, slot_bytes)
    system.reserve(fd, slot * slot_bytes, slot_bytes)


if sys.version_info >= (3, 13):  # posix_ipc would turn a free-threaded Python's GIL on

    def _unlinked(size: int) -> int:
        with closing(SharedMemory(create=True, size=size, track=False)) as named:
            named.unlink()
            return os.dup(named._fd)  # type: ignore[attr-defined]

else:  # SharedMemory would start the resource tracker
    import posix_ipc

    def _unlinked(size: int) -> int:
        try:
            named = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, mode=0o600, size=size)
        except posix_ipc.Error as error:
            raise OSError(str(error)) from None
        named.unlink()
        return int(named.fd)


@contextmanager
def _closed_on_error(fd: int) -> Iterator[None]:
    """Close the descriptor if the block raises."""
    try:
        yield
    except BaseException:
        os.close(fd)
        raise


class Block(SharedMemory):
    """A SharedMemory that is opened from a descriptor. The caller must close the descriptor.

    The base class opens by name, and registers the name with the resource tracker, a process that
    outlives the loader. It also refuses to close while views exist. Here the last view unmaps it.
    """

    def __init__(self, fd: int, size: int) -> None:
        self._size = size
        system.fill_standard_descriptors()
        try:
            self._mmap: mmap.mmap | None = mmap.mmap(fd, size)
        except OSError as error:
            raise WorkerError(
                f"Cannot map a ring of {size:,} bytes ({error.strerror}). Lower batch_size, "
                "batch_slots or read_slots, or raise the limits that `ulimit -a` shows."
            ) from None
        self._buf: memoryview | None = memoryview(self._mmap)

    @property
    def mapping(self) -> mmap.mmap:
        assert self._mmap is not None
        return self._mmap

    def release(self) -> None:
        """Free the pages, even if a fork has inherited them. A closed block is left as it is."""
        if self._mmap is not None:
            system.release_pages(self._mmap, 0, self._size)

    def close(self) -> None:
        self._buf = self._mmap = None

    # The mapping closes itself. Even an empty Python method here could swallow a Ctrl-C.
    __del__ = tuple  # type: ignore[assignment]


def aligned(size: int) -> int:
    """Round a size up to a multiple of the cache line size."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def whole_pages(size: int) -> int:
    """Round a size up to whole pages, so that each slot's memory can be freed separately."""
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


class RingSize(NamedTuple):
    """The number of slots in a ring, and the size of each."""

    slots: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes


class Ring:
    """A mapped block of shared memory, divided into slots of equal size."""

    def __init__(self, fd: int, slots: int, slot_bytes: int) -> None:
        self.block = Block(fd, slots * slot_bytes)
        self.slots = slots
        self.slot_bytes = slot_bytes
        self._mapped: set[int] = set()

    def map_pages(self, slot: int) -> None:
        """Map all pages of a reserved slot before its first use, so that none of them faults."""
        if slot not in self._mapped:
            self._mapped.add(slot)
            system.map_pages(self.block.mapping, slot * self.slot_bytes, self.slot_bytes)

    def view(self, start: int, stop: int) -> memoryview:
        """Return a view of some bytes.

        Each starts from a new view. With no GIL, Python miscounts the slices of a shared view.
        """
        return memoryview(self.block.mapping)[start:stop]

    def all_slots(self) -> list[memoryview]:
        """Return a view of each slot."""
        size = self.slot_bytes
        return [self.view(number * size, (number + 1) * size) for number in range(self.slots)]
