"""The read ring: shared memory in which the files wait for their decoders.

It is one sparse file of small slots, and is never replaced. A run takes adjacent slots for the
bytes that its files are expected to have. The lowest free slots are taken first, and a slot gets
its memory when it is first taken. So the ring uses only about as much memory as it has ever held.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...memory.ring import Ring

SLOT_BYTES = 16 << 10
_UNPLANNED_BYTES = 64 << 20
_FREE, _TAKEN = b"\1", b"\0"


@dataclass(slots=True, eq=False)
class Extent:
    """Adjacent slots, in which the files of a run lie end to end. They become free together.

    A large file can so use the room that small ones leave.
    """

    ring: ReadRing
    first: int
    slots: int
    users: int  # the tasks that still need it
    filled: int = 0  # bytes; only the reader that has the run changes it
    overflow: int = 0  # the bytes of the run's files that have found no room

    def room(self) -> tuple[int, memoryview]:
        """Return the unused end of the extent, after its offset in the ring."""
        offset = self.first * SLOT_BYTES + self.filled
        return offset, self.ring.memory.view(offset, (self.first + self.slots) * SLOT_BYTES)

    def leave(self) -> None:
        """Note that one task needs it no more."""
        self.users -= 1
        if not self.users:
            self.ring.release(self)


class ReadRing:
    """Gives out the extents."""

    def __init__(self, memory: Ring, reserve: Callable[[int, int], None]) -> None:
        """`reserve` takes a start and a length. It gives those bytes memory, or raises OSError."""
        self.memory = memory
        self.planned_bytes = 0  # that the held files should need
        self._reserve = reserve
        self._most_slots = memory.slots
        self._states = bytearray()  # of the slots that have memory

    @property
    def nbytes(self) -> int:
        """How much it can hold."""
        return self._most_slots * SLOT_BYTES

    def claim(self, nbytes: int, users: int) -> Extent | None:
        """Take the lowest free extent for this many bytes. Returns None if there is no room."""
        slots, states = max(1, -(-nbytes // SLOT_BYTES)), self._states
        first = states.find(_FREE * slots)
        if first < 0:
            first = states.rfind(_TAKEN) + 1
            if not self._grow(first + slots):
                return None
        states[first : first + slots] = _TAKEN * slots
        return Extent(self, first, slots, users)

    def release(self, extent: Extent) -> None:
        self._states[extent.first : extent.first + extent.slots] = _FREE * extent.slots

    def _grow(self, slots: int) -> bool:
        """Give memory to the first `slots` slots, and return whether that was possible."""
        # Files may suddenly become far larger, and what the ring has taken it never gives back.
        if slots * SLOT_BYTES > min(self.nbytes, 2 * self.planned_bytes + _UNPLANNED_BYTES):
            return False
        present = len(self._states)
        try:
            self._reserve(present * SLOT_BYTES, (slots - present) * SLOT_BYTES)
        except OSError:  # a ring of any size gives the same batches
            self._most_slots = present
            return False
        self._states += _FREE * (slots - present)
        return True
