"""Lends slots to the user for as long as any view of them lives."""

from __future__ import annotations

import functools
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

from .. import interrupts, system
from .ring import Ring

Bytes = NDArray[np.uint8]


class Leases:
    """Tracks which slots of a ring the user still refers to."""

    def __init__(self, ring: Ring, slots: int) -> None:
        self.slots = slots  # how many of the ring's slots are in use
        self._ring = ring
        self._held: dict[int, weakref.ref[Bytes]] = {}
        self._ended: deque[weakref.ref[Bytes]] = deque()

    @property
    def exhausted(self) -> bool:
        """Whether so many slots are lent that further batches must be copied."""
        # Some slots are never lent for long, so a user who keeps every batch cannot stall the ring.
        return len(self._held) >= self.slots - max(1, self.slots // 4)

    def lend(self, slot: int) -> Bytes:
        """Return a new array over the slot. The lease ends when it and all its views are gone."""
        size = self._ring.slot_bytes
        view = np.frombuffer(self._ring.block.mapping, np.uint8, size, slot * size)
        # The callback is C code: safe in any thread, and no Ctrl-C can be lost inside it.
        self._held[slot] = weakref.ref(view, self._ended.append)
        return view

    def collect(self) -> list[int]:
        """Return the slots whose lease has ended since the last call."""
        if not self._ended:
            return []
        self._ended.clear()
        returned = [slot for slot, view in self._held.items() if view() is None]
        for slot in returned:
            del self._held[slot]
        return returned

    def close(self) -> None:
        """Free the ring's memory. A slot that is still lent is freed when its lease ends."""
        held = self._held.copy()
        views = {slot: view for slot, ref in held.items() if (view := ref()) is not None}
        mapping, size = self._ring.block.mapping, self._ring.slot_bytes
        for slot in range(self._ring.slots):
            release = functools.partial(system.release_pages, mapping, slot * size, size)
            if slot in views:
                interrupts.Finalizer(views[slot], release, at_exit=False)
            else:
                release()
        self._ring.block.close()
