"""Reuses the memory of a loader's tensors, where there is no batch slot to make them in.

malloc gives large blocks back to the system, so each new batch would cost a page fault for every
page. Our workers change malloc's settings to avoid that, but a user's process is not ours.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...imaging import context
from .. import internals

_LEAST_BYTES = 128 << 10  # malloc reuses smaller blocks by itself
_MOST_BYTES = 1 << 30
_BATCHES_WATCHED = 4  # a tensor that lives for longer is left to its owner
_NEWEST = 4  # of a batch's own tensors, so many are looked at again: they may be temporaries


class TensorPool:
    """One iterator's allocator. It lends a storage again once nothing else refers to it."""

    def __init__(self) -> None:
        self._lent: deque[list[Any]] = deque(maxlen=_BATCHES_WATCHED)  # storages, by batch
        self._free: dict[int, list[Any]] = {}  # by size, for this batch's sizes and the last one's
        self._sizes: set[int] = set()  # that this batch has asked for
        self._bytes = 0
        self._thread: int | None = None  # the one that is loading a batch

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorPool, ()

    @property
    def is_in_use(self) -> bool:
        """Whether the hooks have made a large tensor for this batch."""
        return bool(self._sizes)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Load and collate one batch within this block."""
        self._free = {size: self._free[size] for size in self._sizes}
        self._sizes = set()
        for storages in self._lent:
            self._collect(storages, len(storages))
        self._lent.append([])
        self._bytes = sum(
            each.nbytes() for group in (*self._lent, *self._free.values()) for each in group
        )
        self._thread = threading.get_ident()
        try:
            with context.changed(allocate=self._allocate):
                yield
        finally:
            self._thread = None

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        size = math.prod(shape) * dtype.itemsize
        # A dataset's own threads may inherit the allocator.
        is_pooled = size >= _LEAST_BYTES and threading.get_ident() == self._thread
        if not is_pooled or (storage := self._storage_of(size)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        self._lent[-1].append(storage)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)

    def _storage_of(self, size: int) -> Any:
        """Return a storage to lend, or None if one of this size is not worth keeping."""
        is_new = size not in self._free  # it may never come again
        free = self._free.setdefault(size, [])
        self._sizes.add(size)
        self._collect(self._lent[-1], _NEWEST)
        if free:
            return free.pop()
        if is_new or self._bytes + size > _MOST_BYTES or not internals.counts_references():
            return None
        self._bytes += size
        return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()

    def _collect(self, storages: list[Any], count: int) -> None:
        """Take those of the last `count` storages out of the list that are no longer in use."""
        for index in reversed(range(len(storages))[-count:]):
            if internals.is_only_in(storages, index):
                storage = storages.pop(index)
                if storage.nbytes() in self._free and _is_as_new(storage):
                    self._free[storage.nbytes()].append(storage)


def _is_as_new(storage: Any) -> bool:
    """`numpy()` makes a storage unresizable for good, and `share_memory_()` moves it."""
    return bool(storage.resizable() and not storage.is_shared() and not vars(storage))
