"""Shared memory that keeps some bytes for each sample until it is full. Nothing is evicted.

It is one sparse file, so only what has been written takes memory:

    bytes in use | each sample's offset, or 0 | records: a length, then that many bytes

A record is entered in the table only once it is whole, and the kernel frees a dead process's lock.
So a decoder that is killed at any moment costs at most the room of one record.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

from .. import system
from .ring import aligned

_LENGTH = struct.Struct("=q")
_CHECK_EVERY, _LEFT_FREE = 32 << 20, 256 << 20  # bytes of the machine's or container's memory
_EMPTY = memoryview(bytes(8)).cast("q")


class Cache:
    """Bytes by sample index, shared by all workers.

    The process that made it must close it. A fork or an unpickled copy uses the same descriptor.
    """

    def __init__(self, samples: int, budget: int) -> None:
        self._first = aligned(8 * (1 + samples))
        self._budget = min(budget, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._short_of_memory = False
        self.fd = system.nameless_memory(aligned(max(self._budget, self._first)))
        self._map()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_words": None, "_locks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()

    def _map(self) -> None:
        self._words = memoryview(mmap.mmap(self.fd, 0)).cast("q")
        self._locks: dict[int, threading.RLock] = {}

    @property
    def _lock(self) -> threading.RLock:
        """The lock between this process's threads, which `lockf` does not keep apart.

        Each process has its own, because a fork may inherit a lock that is held.
        """
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def close(self) -> None:
        """Close the cache. A stuck decoder thread that uses it later finds no data and no room."""
        with self._lock:
            fd, self.fd, self._budget, self._words = self.fd, -1, 0, _EMPTY
            os.close(fd)

    @property
    def used(self) -> int:
        """The bytes in use, including the table. It is 0 while the cache is empty."""
        return self._words[0] and self._first + self._words[0]

    def __contains__(self, index: Any) -> bool:
        return bool(self.used and self._words[1 + index])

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
            if not self.has_room(length) or index in self:
                return
            if (start := self._reserve(length)) is None:
                return
            try:
                written = os.pwritev(self.fd, [_LENGTH.pack(length), *parts], start)
            except OSError:
                written = 0
            if written == 8 + length:
                self._words[1 + index] = start
            else:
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
