"""Shared memory that keeps records until it is full, for one loader. Nothing is evicted.

It is one sparse file, so only what has been written takes memory:

    bytes in use | each bucket's newest record | records: length, bucket's next record, key, data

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
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing import context, reduction
from typing import Any

from .. import interrupts, system
from ..errors import OptionError, warn
from ..memory.ring import aligned
from .store import Cache, runs_short_of_memory

_HEADER = struct.Struct("=QQQQ")
_EMPTY = memoryview(bytes(8)).cast("Q")


class MemoryCache(Cache):
    """A hash table of `buckets` lists. A key's bucket is its remainder.

    A fork or an unpickled copy uses the same descriptor. They all lose the contents when the
    original is closed or collected, so the original must outlive its workers.
    """

    def __init__(self, buckets: int, budget: int) -> None:
        self._buckets = max(1, buckets)
        self._first = aligned(8 * (1 + self._buckets))
        self.budget = _within_limits(budget)
        self._short_of_memory = False
        size = aligned(max(self.budget, self._first))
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
        self.fds = (self.fd,)
        free = functools.partial(_free, self.fd, mapping)
        self._finalizer = interrupts.Finalizer(self, free, at_exit=False)

    def __getstate__(self) -> dict[str, Any]:
        # A process that multiprocessing starts gets only the descriptors that it is told of.
        fd = reduction.DupFd(self.fd) if context.get_spawning_popen() else self.fd
        return vars(self) | {"fd": fd, "_words": None, "_locks": None, "_finalizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(fd := state["fd"], int):
            self.fd = fd.detach()
        self._map()

    def _map(self) -> mmap.mmap:
        self._words = memoryview(mapping := mmap.mmap(self.fd, 0)).cast("Q")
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
            self.fd, self.budget, self._words = -1, 0, _EMPTY
            self._finalizer.run()

    @property
    def used(self) -> int:
        """The bytes in use, including the table. It is 0 while the cache is empty."""
        return self._words[0] and self._first + self._words[0]

    def __contains__(self, key: int) -> bool:
        return bool(self._find(self._words, key))

    def get(self, key: int) -> memoryview | None:
        if not (start := self._find(words := self._words, key)):
            return None
        # Make a new view. With no GIL, Python miscounts the slices of a view that threads share.
        return memoryview(words.obj).toreadonly()[start + _HEADER.size :][: words[start // 8]]

    def has_room(self, length: int) -> bool:
        stop = self._first + self._words[0] + aligned(_HEADER.size + length)
        return stop <= self.budget and not self._short_of_memory

    def put(self, key: int, parts: Sequence[bytes | memoryview]) -> None:
        with self._lock:
            length, bucket = sum(map(len, parts)), 1 + key % self._buckets
            if not self.has_room(length) or key in self:
                return
            try:
                if (start := self._reserve(length)) is None:
                    return
                header = _HEADER.pack(length, 0, *divmod(key, 1 << 64))
                if os.pwritev(self.fd, [header, *parts], start) == _HEADER.size + length:
                    with self._other_processes_locked_out():
                        self._words[start // 8 + 1] = self._words[bucket]
                        self._words[bucket] = start
                    return
            except OSError as error:
                warn(f"The cache takes no more samples, because of this error: {error}")
            self._short_of_memory = True

    def _find(self, words: memoryview, key: int) -> int:
        """Return the offset of a key's record, or 0."""
        start = words[0] and words[1 + key % self._buckets]
        while start and words[start // 8 + 2] << 64 | words[start // 8 + 3] != key:
            start = words[start // 8 + 1]
        return start

    def _reserve(self, length: int) -> int | None:
        """Reserve room for a record, and return its offset. Returns None if there is no room."""
        with self._other_processes_locked_out():
            if not self.has_room(length):
                return None
            before, after = self._words[0], self._words[0] + aligned(_HEADER.size + length)
            if runs_short_of_memory(before, after - before):
                self._short_of_memory = True
                return None
            self._words[0] = after
            return self._first + before

    @contextmanager
    def _other_processes_locked_out(self) -> Iterator[None]:
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            yield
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
