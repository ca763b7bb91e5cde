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
from collections.abc import Sequence
from typing import Any

from .. import system
from .ring import aligned

_LENGTH = struct.Struct("=q")
_CHECK_EVERY, _LEFT_FREE = 32 << 20, 256 << 20  # bytes of the machine's or container's memory


class Cache:
    """The descriptor is its maker's to close. Each process maps it when it first needs to."""

    def __init__(self, samples: int, budget: int) -> None:
        self._first = aligned(8 * (1 + samples))
        self._budget = min(budget, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._short_of_memory = False
        self.fd = system.nameless_memory()
        os.ftruncate(self.fd, aligned(max(self._budget, self._first)))

    @functools.cached_property
    def _words(self) -> memoryview:
        return memoryview(mmap.mmap(self.fd, 0)).cast("q")

    @functools.cached_property
    def _bytes(self) -> memoryview:
        return self._words.cast("B").toreadonly()

    @property
    def used(self) -> int:
        return self._words[0] and self._first + self._words[0]

    def __contains__(self, index: Any) -> bool:
        return bool(self.used and self._words[1 + index])

    def get(self, index: int) -> memoryview | None:
        if index not in self:
            return None
        start = self._words[1 + index]
        return self._bytes[start + 8 : start + 8 + self._words[start // 8]]

    def has_room(self, length: int) -> bool:
        stop = self._first + self._words[0] + aligned(8 + length)
        return stop <= self._budget and not self._short_of_memory

    def put(self, index: int, parts: Sequence[bytes | memoryview]) -> None:
        length = sum(map(len, parts))
        if index in self or (start := self._reserve(length)) is None:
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
