"""Keeps track of the free slots of the read ring. It does no I/O."""

from __future__ import annotations

from dataclasses import dataclass

_FREE, _TAKEN = b"\1", b"\0"


@dataclass(slots=True, eq=False)
class Extent:
    """Adjacent read slots, one for each file of a run. The files lie in them end to end.

    A large file can so use the room that small ones leave. The slots become free together.
    """

    block: int  # the number of the block of shared memory that has the slots
    first: int  # in that block
    slots: int
    users: int  # the tasks that still need it
    filled: int = 0  # bytes; only the reader that has the run changes it


class ReadSlots:
    """Gives out extents, the lowest first. There is one slot until the ring's first block comes."""

    def __init__(self) -> None:
        self.total = self.free = 1  # without retired slots
        self.retired_in_use = 0
        self._blocks = {0: bytearray(_FREE)}  # each has a byte for each slot
        self._next_block = 0

    def add_block(self, slots: int) -> None:
        """Add the slots of the ring's next block."""
        block = self._blocks.setdefault(self._next_block, bytearray())
        added = slots - len(block)
        block += _FREE * added
        self._next_block += 1
        self.total += added
        self.free += added

    def retire(self) -> None:
        """Stop giving out the slots of the present blocks."""
        self.retired_in_use += self.total - self.free
        self._blocks, self.total, self.free = {}, 0, 0

    def has_extent(self, slots: int, step: int) -> bool:
        """Return whether this many adjacent slots are free, starting at a multiple of `step`."""
        return self.free >= slots and bool(self._find(slots, step))

    def claim(self, most: int, step: int) -> Extent | None:
        """Take the longest free extent of up to `most` slots, with a user for each slot.

        It starts at a multiple of `step` if it can. Otherwise one short run would shift all later
        ones, and leave a piece at each end of the ring.
        """
        for slots in range(min(most, self.free), 0, -1):
            if found := self._find(slots, step) or self._find(slots, 1):
                number, first = found
                self._blocks[number][first : first + slots] = _TAKEN * slots
                self.free -= slots
                return Extent(number, first, slots, users=slots)
        return None

    def release(self, extent: Extent) -> None:
        """Take back an extent that has no more users."""
        if (block := self._blocks.get(extent.block)) is None:
            self.retired_in_use -= extent.slots
        else:
            block[extent.first : extent.first + extent.slots] = _FREE * extent.slots
            self.free += extent.slots

    def _find(self, slots: int, step: int) -> tuple[int, int] | None:
        wanted = _FREE * slots
        for number, block in self._blocks.items():
            first = block.find(wanted)
            while first > 0 and first % step:
                first = block.find(wanted, first - first % step + step)
            if first >= 0:
                return number, first
        return None
