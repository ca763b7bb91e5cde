"""Stores an object of any structure in a slot: its arrays as they are, and a pickle of the rest.

The slot holds the number of parts, then the length of each, and then the parts, aligned. The first
part is the pickle.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..memory.leases import Bytes
from ..memory.ring import aligned
from .layout import SMALL_SHARE

_TINY = 4096  # bytes; like any small part, it is copied so that keeping it holds no slot


class Part(NamedTuple):
    """A number of bytes, and the function that writes them."""

    nbytes: int
    write: Callable[[Bytes], object]


def part_of(data: bytes | Bytes) -> Part:
    source = np.frombuffer(data, np.uint8)
    return Part(len(source), lambda out: np.copyto(out, source))


class _Unpickler(pickle.Unpickler):
    """A persistent id in the pickle is a part's number, a function, and its further arguments."""

    def __init__(self, parts: list[Bytes]) -> None:
        super().__init__(io.BytesIO(parts[0].data))
        self._parts = parts
        self._built: dict[int, Any] = {}

    def persistent_load(self, pid: Any) -> Any:
        number, build, *arguments = pid
        if number not in self._built:
            self._built[number] = build(self._parts[number], *arguments)
        return self._built[number]


def write_parts(parts: list[Part], slot: Bytes) -> Bytes:
    """Write the parts to `slot`, or to new memory if they do not fit. Returns the one used."""
    lengths = [part.nbytes for part in parts]
    *starts, size = _starts(lengths)
    memory = slot if size <= len(slot) else np.empty(size, np.uint8)
    memory[: 8 * (1 + len(parts))].view(np.int64)[:] = len(parts), *lengths
    for start, part in zip(starts, parts, strict=True):
        part.write(memory[start : start + part.nbytes])
    return memory


def read_parts(memory: Bytes, *, copy: bool) -> Any:
    """Rebuild the object. Its large arrays are views of `memory`, unless `copy` is True."""
    lengths = memory[8:][: 8 * int(memory[:8].view(np.int64)[0])].view(np.int64).tolist()
    *starts, size = _starts(lengths)
    small = max(_TINY, SMALL_SHARE * size / max(1, len(lengths) // 2))
    parts = (memory[start:][:length] for start, length in zip(starts, lengths, strict=True))
    return _Unpickler([p.copy() if copy or len(p) <= small else p for p in parts]).load()


def _starts(lengths: list[int]) -> list[int]:
    """Return the offset of each part, followed by the total size."""
    starts = [aligned(8 * (1 + len(lengths)))]
    for length in lengths:
        starts.append(starts[-1] + aligned(length))
    return starts
