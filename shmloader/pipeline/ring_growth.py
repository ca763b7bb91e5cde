"""Brings the slots of a large batch ring into use one by one. This runs in the training process."""

from __future__ import annotations

import functools
import os

from .. import interrupts
from ..diagnostics.usage import Usage
from ..memory.ring import reserve_slot
from .ipc.messages import BatchRing

# With these, three late batches in a row are enough for the last slot, and so is one in four.
_DECAY, _ENOUGH = 0.9, 2.5
_MOSTLY = 0.8  # a loop that waits for more than this share of the time is clearly faster


class _Descriptor:
    """A copy of a descriptor. It stays open while referred to, even if the loader is closed."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        interrupts.Finalizer(self, functools.partial(os.close, self.fd), at_exit=False)


class RingGrowth:
    """Decides how many slots are wanted, and reserves their memory. Close it after use.

    The feeder reserves only the first slot, so that the first batch does not wait for the others.
    The last slot is a spare. A loop that is clearly faster or slower than the decoders gains
    nothing from it, but one that is about as fast, or uneven, does.
    """

    def __init__(self, ring: BatchRing) -> None:
        self.slots = 1  # that are reserved
        self.waited = 0  # nanoseconds for which the loop has waited since the last `note`
        self._most, self._slot_bytes = ring.slots, ring.slot_bytes
        self._late_batches = 0.0
        self._file: _Descriptor | None = _Descriptor(ring.fd)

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
