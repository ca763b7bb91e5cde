"""Lends slots to the user for as long as any view of them lives, here or in a fork."""

from __future__ import annotations

import fcntl
import functools
import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from .. import interrupts, system
from .ring import Ring

Bytes = NDArray[np.uint8]


class _Fork:
    """A process that has inherited views. It maps a locked file, so the lock ends when it does.

    A descriptor would not do, because a process that becomes a daemon closes them all.
    """

    def __init__(self) -> None:
        self.mapping: mmap.mmap | None = None
        self._fd: int | None = None  # with no file, the process is taken to live for ever
        system.fill_standard_descriptors()
        with suppress(OSError), tempfile.NamedTemporaryFile() as file:
            file.truncate(1)
            fcntl.flock(file, fcntl.LOCK_EX)
            self.mapping = mmap.mmap(file.fileno(), 1)
            self._fd = os.open(file.name, os.O_RDONLY)
            interrupts.Finalizer(self, functools.partial(os.close, self._fd), at_exit=False)

    def has_ended(self) -> bool:
        if self._fd is not None:
            with suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return True
        return False


class Leases:
    """Tracks which slots of a ring the user still refers to."""

    def __init__(self, ring: Ring, slots: int, *, has_spares: bool) -> None:
        """With `has_spares`, the ring's further slots stand in for those that the user keeps."""
        self.slots = slots  # how many of the ring's slots are in use
        self._spares = ring.slots - slots if has_spares else 0
        self._usually_held = min(2, slots - 1)  # a loop asks for a batch before it drops the last
        self._ring = ring
        self._held: dict[int, weakref.ref[Bytes]] = {}
        self._ended: deque[weakref.ref[Bytes]] = deque()
        self._forks: dict[int, list[_Fork]] = {}  # by slot: those that have a view of it
        _open.append(self)

    @property
    def exhausted(self) -> bool:
        """Whether so many slots are lent that further batches must be copied."""
        # Some slots are never lent for long, so a user who keeps every batch cannot stall the ring.
        if self._spares:
            return len(self._held) >= self._usually_held + self._spares
        return len(self._held) >= self.slots - max(1, self.slots // 4)

    def lend(self, slot: int) -> Bytes:
        """Return a new array over the slot. The lease ends when it and all its views are gone."""
        size = self._ring.slot_bytes
        view = np.frombuffer(self._ring.block.mapping, np.uint8, size, slot * size)
        # The callback is C code: safe in any thread, and no Ctrl-C can be lost inside it.
        self._held[slot] = weakref.ref(view, self._ended.append)
        return view

    def collect(self) -> list[int]:
        """Return the slots whose lease has ended since the last call, and any spares now needed."""
        free = self._returned() if self._ended or self._forks else []
        if self._spares:
            needed = min(self._spares, len(self._held) - self._usually_held)
            added = range(self.slots, self._ring.slots - self._spares + needed)
            free += added
            self.slots += len(added)
        return free

    def _returned(self) -> list[int]:
        self._ended.clear()
        self._forget_ended_forks()
        for slot in [slot for slot, forks in self._forks.copy().items() if not forks]:
            del self._forks[slot]
        unused = (slot for slot, view in self._held.items() if view() is None)
        returned = [slot for slot in unused if slot not in self._forks]
        for slot in returned:
            del self._held[slot]
        return returned

    def _forget_ended_forks(self) -> None:
        for forks in list(self._forks.values()):
            for fork in filter(_Fork.has_ended, forks.copy()):
                with suppress(ValueError):  # another thread may be at it too
                    forks.remove(fork)

    def close(self) -> None:
        """Free the ring's memory. A slot that is still lent is freed when its lease ends.

        One that a fork has inherited is left to the system, which frees it with the last mapping.
        """
        _open.remove(self)
        views = self._views()
        inherited = {s for s, forks in self._forks.items() if not all(map(_Fork.has_ended, forks))}
        self._forks = {}
        mapping, size = self._ring.block.mapping, self._ring.slot_bytes
        for slot in set(range(self._ring.slots)) - inherited:
            release = functools.partial(system.release_pages, mapping, slot * size, size)
            if slot in views:
                release = functools.partial(_unless_forked, _forks_made, release)
                interrupts.Finalizer(views[slot], release, at_exit=False)
            else:
                release()
        self._ring.block.close()

    def _views(self) -> dict[int, Bytes]:
        return {
            slot: view for slot, ref in self._held.copy().items() if (view := ref()) is not None
        }


_open: list[Leases] = []
_forks_made = 0
_forking: dict[int, _Fork] = {}  # by the thread that is making it
_inherited: list[mmap.mmap | None] = []


def _unless_forked(forks_before: int, release: Callable[[], None]) -> None:
    if _forks_made == forks_before:
        release()


def _before_fork() -> None:
    global _forks_made
    _forks_made += 1
    if lent := [(leases, slot) for leases in _open.copy() for slot in leases._views()]:
        fork = _forking[threading.get_ident()] = _Fork()
        for leases, slot in lent:
            leases._forget_ended_forks()  # an idle loader collects nothing
            leases._forks.setdefault(slot, []).append(fork)


def _after_fork_in_parent() -> None:
    if (fork := _forking.pop(threading.get_ident(), None)) and fork.mapping:
        fork.mapping.close()


def _after_fork_in_child() -> None:
    _open.clear()
    _inherited.extend(fork.mapping for fork in _forking.values())
    _forking.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
