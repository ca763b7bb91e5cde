"""A block cut into slots of one size."""

from __future__ import annotations

import mmap

from .block import Block

_ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def whole_pages(size: int) -> int:
    """Slots are whole pages, so that each can be given back by itself."""
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


class Ring:
    def __init__(self, fd: int, slots: int, slot_bytes: int) -> None:
        self.block = Block(fd, slots * slot_bytes)
        self.slots = slots
        self.slot_bytes = slot_bytes

    def all_slots(self) -> list[memoryview]:
        """Not slices of one view: with no GIL, Python miscounts the slices that threads share."""
        mapping, size = self.block.mapping, self.slot_bytes
        return [memoryview(mapping)[number * size :][:size] for number in range(self.slots)]
