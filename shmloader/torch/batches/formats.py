"""The drop-in's batch formats: fixed rows as tensors, and whatever `collate_fn` returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...batch.dtypes import to_torch
from ...batch.formats import BatchFormat, RowFormat, WrittenRows
from ...batch.layout import Columns, Layout
from ...batch.parts import read_parts, write_parts
from ...batch.records import LoadedBatch
from ...memory.leases import Bytes
from ...memory.ring import Ring
from .. import internals
from ..arguments import Arguments
from .placement import Placement
from .pool import TensorPool
from .tensor_parts import Kept, batch_of, parts_of


class TensorRowFormat(RowFormat):
    """Rows of `(image, label)`, yielded as `default_collate` would: as a list of tensors."""

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        batch = super().assemble(columns, rows, copy=copy)
        return batch._replace(data=batch.data and _as_tensors(batch.data))


def _as_tensors(data: Any) -> Any:
    """The image of a row is a list if it has several views. A label may be a string or a tuple."""
    if isinstance(data, np.ndarray):
        return to_torch(data)
    if isinstance(data, dict):
        return {key: _as_tensors(value) for key, value in data.items()}
    is_group = isinstance(data[0], np.ndarray) or type(data[0]) in (list, tuple, dict)
    return list(map(_as_tensors, data)) if is_group else tuple(data)


class CollatedFormat(BatchFormat):
    """A whole batch that a `TorchSource` has collated in a worker. It may have any structure."""

    _placement: Placement  # in a worker

    def __init__(self, loader: Arguments) -> None:
        self._kept = Kept.SHARED_IF_LARGE if loader.is_stream else Kept.SHARED
        if not loader.extras.exact:
            self._kept = Kept.COPIED

    def attach(self, map_again: Callable[[], Ring]) -> None:
        self._placement = Placement(map_again())

    def filling(self, slot: int) -> AbstractContextManager[None]:
        return self._placement.filling(slot)

    def columns(self, slot: Bytes) -> Columns:
        return [slot]

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        held = [_unwrapped(value)]
        parts = parts_of(held, self._placement.start_of, self._kept)
        memory = write_parts(parts, columns[0], self._placement.used)
        return [] if memory is columns[0] else [memory]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        if not rows:
            return LoadedBatch()
        batch: LoadedBatch = batch_of(read_parts(rows[0][0] if rows[0] else columns[0], copy=copy))
        return batch._replace(error=internals.unwrapped_error(batch.error))


class UnsharedFormat(BatchFormat):
    """A collated batch that was loaded in the calling thread, and so needs no slot."""

    layout = Layout.of((), "")

    def __init__(self) -> None:
        self._pool = TensorPool()

    def filling(self, slot: int) -> AbstractContextManager[None]:
        return self._pool.filling()

    def columns(self, slot: Bytes) -> Columns:
        return []

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        return [_unwrapped(value)]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        return rows[0].pop() if rows else LoadedBatch()


def _unwrapped(batch: LoadedBatch) -> LoadedBatch:
    """Take the data out of the list in which a `TorchSource` returns it."""
    return batch._replace(data=batch.data and batch.data.pop())
