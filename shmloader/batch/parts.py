"""Stores a list of byte strings, called parts, in a slot.

The slot begins with the place of a table and the number of parts. The table has the start and the
length of each part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..memory.leases import Bytes
from ..memory.ring import aligned
from .layout import SMALL_SHARE

HEADER_BYTES = aligned(16)
_TINY = 4096  # bytes; like any small part, it is copied so that keeping it holds no slot


class Part(NamedTuple):
    """A number of bytes, and the function that writes them."""

    nbytes: int
    write: Callable[[Bytes], object]
    start: int | None = None  # in the slot, if the bytes are there already


def part_of(data: bytes | Bytes) -> Part:
    source = np.frombuffer(data, np.uint8)
    return Part(len(source), lambda out: np.copyto(out, source))


def write_parts(parts: list[Part], slot: Bytes, used: int = HEADER_BYTES) -> Bytes:
    """Write the parts to `slot`, or to new memory if they do not fit. Returns the one used.

    The slot's first `used` bytes hold the parts that have a `start`.
    """
    table, size = _table(parts, used)
    memory = slot
    if size > len(slot):
        parts, used = [part._replace(start=None) for part in parts], HEADER_BYTES
        table, size = _table(parts, used)
        memory = np.empty(size, np.uint8)
    memory[:16].view(np.int64)[:] = used, len(parts)
    memory[used:][: 16 * len(parts)].view(np.int64)[:] = np.ravel(table)
    for (start, length), part in zip(table, parts, strict=True):
        if part.start is None:
            part.write(memory[start : start + length])
    return memory


def read_parts(memory: Bytes, *, copy: bool) -> list[Bytes]:
    """Return the parts. The large ones are views of `memory`, unless `copy` is True."""
    at, count = memory[:16].view(np.int64).tolist()
    table = memory[at:][: 16 * count].view(np.int64).reshape(count, 2).tolist()
    parts = [memory[start:][:length] for start, length in table]
    small = max(_TINY, SMALL_SHARE * sum(map(len, parts)) / max(1, (count - 1) // 2))
    return [part.copy() if copy or len(part) <= small else part for part in parts]


def _table(parts: list[Part], used: int) -> tuple[list[tuple[int, int]], int]:
    """Return the start and length of each part, and the total size."""
    table, end = [], used + aligned(16 * len(parts))
    for part in parts:
        table.append((end if part.start is None else part.start, part.nbytes))
        end += aligned(part.nbytes) if part.start is None else 0
    return table, end
