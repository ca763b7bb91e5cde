"""Rings: blocks of shared memory, cut into slots. They have no name, so none can be left behind."""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import closing
from multiprocessing.shared_memory import SharedMemory
from typing import NamedTuple

from .. import system

_ALIGNMENT = 64


def allocate(size: int) -> int:
    """A descriptor for `size` bytes that are really there, readable by their owner alone."""
    try:
        return _reserved(_unlinked(size), size)
    except (OSError, ValueError):  # /dev/shm is full, read-only or absent
        return _reserved(system.nameless_memory(size), size)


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


def _reserved(fd: int, size: int) -> int:
    try:
        system.reserve(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


class Block(SharedMemory):
    """A SharedMemory opened from a descriptor, which stays the caller's to close.

    The base class opens by name and registers it with the resource tracker, a process that
    outlives the loader. It also refuses to close while views live; here the last view unmaps.
    """

    def __init__(self, fd: int, size: int) -> None:
        self._size = size
        self._mmap: mmap.mmap | None = mmap.mmap(fd, size)
        self._buf: memoryview | None = memoryview(self._mmap)

    @property
    def mapping(self) -> mmap.mmap:
        assert self._mmap is not None
        return self._mmap

    def close(self) -> None:
        self._buf = self._mmap = None

    # The mapping closes itself. Even an empty Python method here could swallow a Ctrl-C.
    __del__ = tuple  # type: ignore[assignment]


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def whole_pages(size: int) -> int:
    """Slots are whole pages, so that each can be given back by itself."""
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


class RingSize(NamedTuple):
    slots: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes


class Ring:
    def __init__(self, fd: int, slots: int, slot_bytes: int) -> None:
        self.block = Block(fd, slots * slot_bytes)
        self.slots = slots
        self.slot_bytes = slot_bytes

    def all_slots(self) -> list[memoryview]:
        """Not slices of one view: with no GIL, Python miscounts the slices that threads share."""
        mapping, size = self.block.mapping, self.slot_bytes
        return [memoryview(mapping)[number * size :][:size] for number in range(self.slots)]
