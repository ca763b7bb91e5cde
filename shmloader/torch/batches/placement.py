"""Lets a sample's tensor be made in the batch slot, so that collation need not copy it.

A worker cannot know beforehand what a dataset will do with a tensor. So it learns from each batch
which of the tensors that our hooks made were stacked unchanged, and then dropped. In the next
batch, the same calls get their rows of the slot. A wrong guess only costs the usual copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ... import system
from ...batch.parts import HEADER_BYTES
from ...imaging.lazy import tensors
from ...memory.ring import Ring, aligned


class _Made(NamedTuple):
    """A tensor that `_allocate` returned."""

    storage: StorageWeakRef
    nbytes: int
    start: int | None  # in the slot, or None if it has memory of its own


class Placement:
    """One worker's allocator for the tensors that the hooks in torchvision make."""

    def __init__(self, ring: Ring) -> None:
        """`ring` must be a mapping of the batch ring that nothing else uses."""
        self._slots = [np.frombuffer(slot, np.uint8) for slot in ring.all_slots()]
        self._rows: dict[int, tuple[int, int, int]] = {}  # by call: its stack, row and row count
        self._begin(0)

    @contextmanager
    def filling(self, slot: int) -> Iterator[None]:
        """Load and write one batch within this block, and drop every reference to it."""
        if not self._slots:
            yield
            return
        self._begin(slot)
        token = tensors.allocator.set(self._allocate)
        try:
            yield
        finally:
            tensors.allocator.reset(token)
            self._end()

    def start_of(self, stacked: list[Any]) -> int | None:
        """Note that these tensors are stacked. Returns their start, if they lie in the slot so."""
        calls = [self._calls.pop(each.data_ptr(), -1) for each in stacked]
        if -1 in calls:
            return None
        made, nbytes = [self._made[call] for call in calls], stacked[0].nbytes
        if any(each.nbytes != nbytes or each.storage.expired() for each in made):
            return None
        if not all(each.is_contiguous() for each in stacked):
            return None
        self._stacks.append(calls)
        first = made[0].start
        in_rows = first and all(each.start == first + row * nbytes for row, each in enumerate(made))
        return first if in_rows else None

    def _begin(self, slot: int) -> None:
        self.used = HEADER_BYTES  # of the slot
        self._memory = self._slots[slot]
        self._made: list[_Made] = []
        self._calls: dict[int, int] = {}  # by a tensor's address: its index in `_made`
        self._regions: dict[int, tuple[int, int]] = {}  # by stack: its start, and a row's bytes
        self._stacks: list[list[int]] = []

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        if (start := self._choose_start(nbytes)) is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:  # an array of its own, so that the tensor is no view of another
            tensor = torch.frombuffer(self._memory[start : start + nbytes], dtype=dtype).resize_(
                shape
            )
        self._calls[tensor.data_ptr()] = len(self._made)
        self._made.append(_Made(StorageWeakRef(tensor.untyped_storage()), nbytes, start))
        return tensor

    def _choose_start(self, nbytes: int) -> int | None:
        if len(self._made) not in self._rows:
            return None
        stack, row, rows = self._rows[len(self._made)]
        if stack not in self._regions:
            if self.used + rows * nbytes > len(self._memory):
                return None
            self._regions[stack] = self.used, nbytes
            self.used += aligned(rows * nbytes)
        start, row_bytes = self._regions[stack]
        return start + row * nbytes if nbytes == row_bytes else None

    def _end(self) -> None:
        kept = {call for call, made in enumerate(self._made) if not made.storage.expired()}
        if any(self._made[call].start for call in kept):
            # The dataset has kept a tensor, which must not change when the slot does.
            system.make_private(self._memory.ctypes.data, self.used)
            self._slots, self._calls, self.used = [], {}, HEADER_BYTES
            return
        rows = {
            call: (stack, row, len(calls))
            for stack, calls in enumerate(self._stacks)
            if kept.isdisjoint(calls)
            for row, call in enumerate(calls)
        }
        # An epoch's last batch is often short, and must not shorten the next one's stacks.
        is_shorter = bool(rows) and rows.keys() < self._rows.keys()
        self._rows = self._rows if is_shorter else rows
