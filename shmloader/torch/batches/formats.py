"""The drop-in's batch formats: fixed rows as tensors, and whatever `collate_fn` returns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ...batch.dtypes import to_torch
from ...batch.formats import BatchFormat, RowFormat, WrittenRows
from ...batch.layout import Columns, Layout
from ...batch.parts import read_parts, write_parts
from ...batch.records import LoadedBatch
from ...hooks.tensors import Table
from ...imaging import context
from ...memory.leases import Bytes
from ...memory.ring import Ring, aligned
from ...transforms.values import PlannedArray
from .. import internals
from ..arguments import Arguments
from . import deferred
from .packed import PackedImages, PacketRow
from .placement import Placement
from .pool import TensorPool
from .tensor_parts import Kept, batch_of, parts_of

# Deferring gains nothing if the dataset goes on to use the values, so it is then tried seldom.
_SKIPPED_IF_COMPUTED = 31


class TensorRowFormat(RowFormat):
    """Rows of `(image, label)`, yielded as `default_collate` would: as a list of tensors."""

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        batch = super().assemble(columns, rows, copy=copy)
        return batch._replace(data=batch.data and _as_tensors(batch.data))


class PacketRowFormat(TensorRowFormat):
    """The same, but an RGB image lies in its row as a packet of up to `room` bytes."""

    def __init__(self, rows: int, size: tuple[int, int], table: Table, room: int) -> None:
        super().__init__(rows)
        self.packed_size: tuple[int, int] = size
        self._table, self._room = table, aligned(room)

    def stored(self, value: Any) -> Any:
        image, label = value
        is_rgb = isinstance(image, PlannedArray)  # a step may have made it grey
        return (PacketRow(image.image, self._room, self.span), label) if is_rgb else value

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        batch = super().assemble(columns, rows, copy=copy)
        if batch.data and getattr(images := batch.data[0], "ndim", 0) == 2:  # it may be a list
            starts = np.arange(len(images), dtype=np.int64) * self._room
            data = images.numpy().reshape(-1)
            batch.data[0] = PackedImages(data, starts, self.packed_size, self._table)
        return batch


class WholeBatchFormat(BatchFormat):
    """A task is a collated batch. While there is a `span`, its images' tensors are deferred."""

    _to_skip = 0  # batches in which nothing is deferred

    @contextmanager
    def filling(self, slot: int) -> Iterator[None]:
        self._to_skip -= 1
        defers = self.span and self._to_skip < 0
        with deferred.deferring() if defers else nullcontext(), self._allocating(slot):
            yield

    @abstractmethod
    def _allocating(self, slot: int) -> AbstractContextManager[None]: ...

    def _unwrapped(self, batch: LoadedBatch) -> LoadedBatch:
        """Take the data out of a `TorchSource`'s list, and pack its images."""
        data, found = batch.data and batch.data.pop(), list[PackedImages]()
        if context.current().defer and batch.samples:
            data = deferred.packed(data, self.span, found)
            self._to_skip = 0 if found else _SKIPPED_IF_COMPUTED
        return batch._replace(data=data)


def _as_tensors(data: Any) -> Any:
    """The image of a row is a list if it has several views. A label may be a string or a tuple."""
    if isinstance(data, np.ndarray):
        return to_torch(data)
    if isinstance(data, dict):
        return {key: _as_tensors(value) for key, value in data.items()}
    is_group = isinstance(data[0], np.ndarray) or type(data[0]) in (list, tuple, dict)
    return list(map(_as_tensors, data)) if is_group else tuple(data)


class CollatedFormat(WholeBatchFormat):
    """A whole batch that a `TorchSource` has collated in a worker. It may have any structure."""

    _placement: Placement  # in a worker

    def __init__(self, loader: Arguments) -> None:
        self._kept = Kept.SHARED_IF_LARGE if loader.is_stream else Kept.SHARED
        if not loader.extras.exact:
            self._kept = Kept.COPIED

    def attach(self, map_again: Callable[[], Ring]) -> None:
        self._placement = Placement(map_again())

    def _allocating(self, slot: int) -> AbstractContextManager[None]:
        return self._placement.filling(slot)

    def columns(self, slot: Bytes) -> Columns:
        return [slot]

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        held = [self._unwrapped(value)]
        parts = parts_of(held, self._placement.start_of, self._kept)
        memory = write_parts(parts, columns[0], self._placement.used)
        return [] if memory is columns[0] else [memory]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        if not rows:
            return LoadedBatch()
        batch: LoadedBatch = batch_of(read_parts(rows[0][0] if rows[0] else columns[0], copy=copy))
        return batch._replace(error=internals.unwrapped_error(batch.error))


class UnsharedFormat(WholeBatchFormat):
    """A collated batch that was loaded in the calling thread, and so needs no slot."""

    layout = Layout.of((), "")

    def __init__(self) -> None:
        self._pool = TensorPool()

    def _allocating(self, slot: int) -> AbstractContextManager[None]:
        return self._pool.filling()

    def columns(self, slot: Bytes) -> Columns:
        return []

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        return [self._unwrapped(value)]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        return rows[0].pop() if rows else LoadedBatch()
