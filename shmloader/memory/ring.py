"""A block cut into slots of one size."""

from __future__ import annotations

import mmap

from .block import Block


def whole_pages(size: int) -> int:
    """Slots are whole pages, so that each can be given back by itself."""
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


class Ring:
    def __init__(self, fd: int, slots: int, slot_bytes: int) -> None:
        self.block = Block(fd, slots * slot_bytes)
        self.slots = slots
        self.slot_bytes = slot_bytes

    def slot(self, number: int) -> memoryview:
        start = number * self.slot_bytes
        return memoryview(self.block.mapping)[start : start + self.slot_bytes]
