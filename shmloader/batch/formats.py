"""The interface that says how samples lie in a batch slot, and its usual implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..memory.leases import Bytes
from ..memory.ring import Ring
from .layout import Columns, Layout
from .records import LoadedBatch

WrittenRows = dict[int, list[Any]]  # each row that was written, with what `write` returned for it


class BatchFormat(ABC):
    """How a decoder writes to a slot, and how the training process makes a batch of that slot.

    It is `RowFormat`, or `CollatedFormat` in the drop-in. A task is the work that fills one row.

    The format also decides who renders the pixels. `RowFormat` has each `Deferred` image computed
    into its row. The drop-in's formats may store it as a packet, for a device to render.
    """

    rows = 1  # in a slot
    layout: Layout | None = None  # of a row, once a sample has shown it
    packed_size: tuple[int, int] | None = None  # of the images, if rows hold them as packets
    span: int = 0  # as for `packets.write`; it may change at any time

    def stored(self, value: Any) -> Any:
        """Return a task's value in the form in which the layout and `write` are to see it."""
        return value

    def attach(self, map_again: Callable[[], Ring]) -> None:  # noqa: B027
        """Prepare a decoder for the batch ring. `map_again` gives it a mapping of its own."""

    def filling(self, slot: int) -> AbstractContextManager[None]:
        """A decoder loads and writes each run for this slot within this block."""
        return nullcontext()

    @abstractmethod
    def columns(self, slot: Bytes) -> Columns:
        """Cut a slot into arrays that each have `rows` rows."""

    @abstractmethod
    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        """Store a task's value in `row`. Returns the objects that have to be pickled instead."""

    @abstractmethod
    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        """Make a batch. It refers to the memory of `columns`, unless `copy` is True."""


class RowFormat(BatchFormat):
    """All samples have one structure and shape, and each is written straight to its own row."""

    def __init__(self, rows: int, *, pads: bool = False) -> None:
        """With `pads`, a short batch is filled up to `rows` with zeros and empty strings."""
        self.rows, self._pads = rows, pads

    def columns(self, slot: Bytes) -> Columns:
        assert self.layout
        return self.layout.columns(slot, self.rows)

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        assert self.layout
        return self.layout.write(value, columns, row)

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        if not self.layout:  # no sample has loaded yet
            return LoadedBatch()
        if rows and max(rows) >= len(rows):  # close the gaps that failed samples left
            for column in columns:
                column[: len(rows)] = column[list(rows)]
        length, objects = self.rows if self._pads else len(rows), list(rows.values())
        columns = [column[:length] for column in columns] if rows else self.layout.allocate(length)
        if len(rows) < length:
            objects += [self.layout.clear(columns, len(rows))] * (length - len(rows))
        return LoadedBatch(self.layout.assemble(columns, objects, copy=copy), len(rows))
