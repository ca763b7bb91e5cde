"""Lets a sample's tensor be made in the batch slot, so that collation need not copy it.

A worker cannot know beforehand what a dataset will do with a tensor. So it learns from each batch
which of the tensors that our hooks made were stacked unchanged, and then dropped. In the next
batch, the same calls get their rows of the slot. A wrong guess only costs the usual copy.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ... import system
from ...batch.parts import HEADER_BYTES
from ...imaging import context
from ...memory.ring import Ring, aligned

_LEAST_BYTES = 64 << 10  # copying a smaller tensor costs less than keeping track of it


class _Made(NamedTuple):
    """A tensor that `_allocate` returned."""

    storage: StorageWeakRef
    nbytes: int
    start: int | None  # in the slot, or None if it has memory of its own


class _Row(NamedTuple):
    """Where a call's tensor went in an earlier batch."""

    stack: int
    row: int
    rows: int  # of that stack


class _Region(NamedTuple):
    """The part of the slot that is set aside for a stack."""

    start: int
    end: int
    row_bytes: int


class Placement:
    """One worker's allocator for the tensors that the hooks in torchvision make."""

    def __init__(self, ring: Ring) -> None:
        """`ring` must be a mapping of the batch ring that nothing else uses."""
        self._slots = [np.frombuffer(slot, np.uint8) for slot in ring.all_slots()]
        self._rows: dict[int, _Row] = {}  # by call
        self._calls_made = 0  # in the batch from which `_rows` was learned
        self._thread: int | None = None  # the one that is filling a slot
        self._begin(0)

    @contextmanager
    def filling(self, slot: int) -> Iterator[None]:
        """Load and write one batch within this block, and drop every reference to it."""
        if not self._slots:
            yield
            return
        self._begin(slot)
        self._thread = threading.get_native_id()
        try:
            with context.changed(allocate=self._allocate):
                yield
        finally:
            self._thread = None
            self._end()

    def start_of(self, stacked: list[Any]) -> int | None:
        """Note that these tensors are stacked. Returns their start, if they now lie in the slot so.

        If only some do, and the other rows are unused, the rest are copied there.
        """
        if stacked[0].nbytes < _LEAST_BYTES:
            return None
        calls = [self._call_of(each) for each in stacked]
        if self._thread:
            self._stacks.append(calls)
        starts = [None if call is None else self._made[call].start for call in calls]
        first = next((row for row, start in enumerate(starts) if start), None)
        if first is None:
            return None
        nbytes, region = stacked[0].nbytes, self._regions[self._rows[calls[first] or 0].stack]
        wanted = range(region.start, region.end, nbytes)[: len(stacked)]
        missing = [row for row, start in enumerate(wanted) if starts[row] != start]
        if len(wanted) < len(stacked) or any(wanted[row] in self._taken for row in missing):
            return None
        self._taken.update(wanted)
        for row in missing:
            self._view(wanted[row], stacked[row].shape, stacked[row].dtype).copy_(stacked[row])
        return region.start

    def _call_of(self, tensor: Any) -> int | None:
        """Return the call whose memory holds exactly this tensor's values. Each is found once."""
        call = self._calls.get(address := tensor.data_ptr())
        if call is None or (made := self._made[call]).nbytes != tensor.nbytes:
            return None
        if made.storage.expired() or not tensor.is_contiguous() or tensor.is_conj():
            return None
        return self._calls.pop(address)

    def _begin(self, slot: int) -> None:
        self.used = HEADER_BYTES  # of the slot
        self._memory = self._slots[slot]
        self._made: list[_Made] = []
        self._calls: dict[int, int] = {}  # by a tensor's address: its index in `_made`
        self._regions: dict[int, _Region] = {}  # by stack
        self._taken: set[int] = set()  # the starts of the rows that are in use
        self._stacks: list[list[int | None]] = []

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        # A dataset's own threads and forks may inherit the allocator, but must not use the slot.
        if nbytes < _LEAST_BYTES or threading.get_native_id() != self._thread:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if (start := self._choose_start(nbytes)) is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = self._view(start, shape, dtype)
            self._taken.add(start)
        self._calls[tensor.data_ptr()] = len(self._made)
        self._made.append(_Made(StorageWeakRef(tensor.untyped_storage()), nbytes, start))
        return tensor

    def _view(self, start: int, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a tensor in the slot. It has a storage of its own, and is no view of another."""
        memory = self._memory[start : start + math.prod(shape) * dtype.itemsize]
        return torch.frombuffer(memory, dtype=dtype).resize_(shape)

    def _choose_start(self, nbytes: int) -> int | None:
        if len(self._made) not in self._rows:
            return None
        stack, row, rows = self._rows[len(self._made)]
        if stack not in self._regions:
            if self.used + rows * nbytes > len(self._memory):
                return None
            self._regions[stack] = _Region(self.used, self.used + rows * nbytes, nbytes)
            self.used += aligned(rows * nbytes)
        region = self._regions[stack]
        return region.start + row * nbytes if nbytes == region.row_bytes else None

    def _end(self) -> None:
        kept = {call for call, made in enumerate(self._made) if not made.storage.expired()}
        if any(self._made[call].start for call in kept):
            # The dataset has kept a tensor, which must not change when the slot does.
            system.make_private(self._memory.ctypes.data, self.used)
            self._slots, self._calls, self.used = [], {}, HEADER_BYTES
            return
        # A stream's generator still holds the last sample, so that one gets no row.
        rows = {
            call: _Row(stack, row, len(calls))
            for stack, calls in enumerate(self._stacks)
            for row, call in enumerate(calls)
            if call is not None and call not in kept
        }
        # An epoch's last batch is often short, and must not shorten the next one's stacks.
        is_shorter = rows.keys() <= self._rows.keys() and len(self._made) < self._calls_made
        if rows and not self._rows:  # the memory of this batch's tensors is not needed again
            system.return_freed_memory()
        if not is_shorter:
            self._rows, self._calls_made = rows, len(self._made)
