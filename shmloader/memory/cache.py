"""Shared memory that keeps some bytes for each sample until it is full. Nothing is evicted.

It is one sparse file, so only what has been written takes memory:

    bytes in use | each sample's offset, or 0 | records: a length, then that many bytes

A record is entered in the table only once it is whole, and the kernel frees a dead process's lock.
So a decoder that is killed at any moment costs at most the room of one record.
"""

from __future__ import annotations

import fcntl
import functools
import mmap
import os
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from .. import interrupts, system
from ..errors import OptionError, warn
from .ring import aligned

_LENGTH = struct.Struct("=q")
_CHECK_EVERY, _LEFT_FREE = 32 << 20, 256 << 20  # bytes of the machine's or container's memory
_EMPTY = memoryview(bytes(8)).cast("q")


class Cache:
    """Bytes by sample index, shared by all workers.

    A fork or an unpickled copy uses the same descriptor. They all lose the contents when the
    original is closed or collected, so the original must outlive its workers.
    """

    def __init__(self, samples: int, budget: int) -> None:
        self._samples = samples
        self._first = aligned(8 * (1 + samples))
        self._budget = _within_limits(budget)
        self._short_of_memory = False
        size = aligned(max(self._budget, self._first))
        try:
            with ExitStack() as undo:
                self.fd = system.nameless_memory(size)
                undo.callback(os.close, self.fd)
                mapping = self._map()
                undo.pop_all()
        except OSError as error:
            raise OptionError(
                f"Cannot make a cache of {size:,} bytes ({error.strerror}). Lower cache=, or "
                "raise the limits that `ulimit -a` shows."
            ) from None
        free = functools.partial(_free, self.fd, mapping)
        self._finalizer = interrupts.Finalizer(self, free, at_exit=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_words": None, "_locks": None, "_finalizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()

    def _map(self) -> mmap.mmap:
        self._words = memoryview(mapping := mmap.mmap(self.fd, 0)).cast("q")
        self._locks: dict[int, threading.RLock] = {}
        return mapping

    @property
    def _lock(self) -> threading.RLock:
        """The lock between this process's threads, which `lockf` does not keep apart.

        Each process has its own, because a fork may inherit a lock that is held.
        """
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def close(self) -> None:
        """Close the cache. A stuck decoder thread that uses it later finds no data and no room."""
        with self._lock:
            self.fd, self._budget, self._words = -1, 0, _EMPTY
            self._finalizer.run()

    @property
    def used(self) -> int:
        """The bytes in use, including the table. It is 0 while the cache is empty."""
        return self._words[0] and self._first + self._words[0]

    def __contains__(self, index: Any) -> bool:
        return bool(self.used and 0 <= index < self._samples and self._words[1 + index])

    def get(self, index: int) -> memoryview | None:
        """Return a read-only view of a sample's bytes, or None if they are not cached."""
        if index not in self:
            return None
        start = self._words[1 + index]
        # Make a new view. With no GIL, Python miscounts the slices of a view that threads share.
        return memoryview(self._words.obj).toreadonly()[start + 8 :][: self._words[start // 8]]

    def has_room(self, length: int) -> bool:
        stop = self._first + self._words[0] + aligned(8 + length)
        return stop <= self._budget and not self._short_of_memory

    def put(self, index: int, parts: Sequence[bytes | memoryview]) -> None:
        """Store `parts` as one record, unless the sample is cached or there is no room."""
        with self._lock:
            length = sum(map(len, parts))
            if not self.has_room(length) or index in self or not 0 <= index < self._samples:
                return
            try:
                if (start := self._reserve(length)) is None:
                    return
                written = os.pwritev(self.fd, [_LENGTH.pack(length), *parts], start)
            except OSError as error:
                warn(f"The cache takes no more samples, because of this error: {error}")
            else:
                if written == 8 + length:
                    self._words[1 + index] = start
                    return
            self._short_of_memory = True

    def _reserve(self, length: int) -> int | None:
        """Reserve room for a record, and return its offset. Returns None if there is no room."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            if not self.has_room(length):
                return None
            before, after = self._words[0], self._words[0] + aligned(8 + length)
            if before // _CHECK_EVERY != after // _CHECK_EVERY:
                self._short_of_memory = system.available_memory() < _LEFT_FREE + length
                if self._short_of_memory:
                    return None
            self._words[0] = after
            return self._first + before
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)


def _within_limits(budget: int) -> int:
    """Return the budget, lowered to the machine's memory and to half of the free address space."""
    budget = min(budget, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    if budget > (room := system.free_address_space() / 2):
        budget = int(room)
        warn(
            f"The cache is limited to {budget:,} bytes, which is half of the address space that "
            "`ulimit -v` leaves. Raise that limit, or lower cache=."
        )
    return budget


def _free(fd: int, mapping: mmap.mmap) -> None:
    """Free the pages too, because later forks of this process hold the file open."""
    system.release_pages(mapping, 0, len(mapping))
    os.close(fd)
