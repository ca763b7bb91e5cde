"""The FileTable of an ImageTable, which knows where the image of each row is."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError, ImageError
from ...memory.frozen import freeze
from ...storage import files
from ...storage.filesystem import FileSystem
from ..file_tables import MAX_GAP, MAX_RUN_BYTES, LooseFiles
from ..index import PathTable
from .places import AT_PATH, FILE, GROUP, IN_COPY, IN_FILE, NO_LABEL, SIZE, START
from .row_groups import RowGroups
from .table_files import TableFile


class TableRows(LooseFiles):
    """The images of a table. `copied` holds those that are in no file that can be read again."""

    _local_kind = "archives"

    def __init__(
        self,
        filesystem: FileSystem,
        paths: PathTable,
        places: NDArray[np.int64],
        table_files: list[TableFile],
        row_groups: RowGroups | None,
        copied: NDArray[np.uint8] | None,
    ) -> None:
        super().__init__(filesystem, paths)
        self._places = freeze(places)
        self._table_files = table_files
        self.row_groups, self._copied = row_groups, copied
        self.mean_bytes = float(places[:, SIZE].mean()) or None

    def for_order(self, *, is_sequential: bool) -> TableRows:
        if not self.row_groups:
            return self
        table = copy.copy(self)
        table.row_groups = self.row_groups.for_order(is_sequential=is_sequential)
        return table

    def read(self, index: int, limit: int) -> bytes | memoryview:  # type: ignore[override]
        file, group, start, size = self._places[index].tolist()
        if group == AT_PATH:
            return super().read(index, limit)
        if group == NO_LABEL:
            raise DatasetError("its label is null. To load the images alone, pass label=None.")
        data: bytes | memoryview = b""
        if group == IN_FILE:
            data = self._read_range(file, start, start + files.check_size(size, limit))
        elif group == IN_COPY and self._copied is not None:
            data = self._copied[start : start + size].data
        elif group >= 0 and self.row_groups:
            data = self.row_groups.read(group, start)
            self._table_files[file].check(self.filesystem, may_reuse=True)
        if not files.check_size(len(data), limit):
            raise ImageError("its image is null or empty")
        return data

    def read_into(self, index: int, buffer: memoryview, limit: int) -> int | bytes | memoryview:  # type: ignore[override]
        if self._places[index, GROUP] == AT_PATH:
            return super().read_into(index, buffer, limit)
        return self.read(index, limit)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, limit: int, lengths: array[int]
    ) -> int:
        if (self._places[list(indices), GROUP] == AT_PATH).all():
            return super().read_many_into(indices, buffer, limit, lengths)
        return 0

    def identity(self, index: int) -> str | None:
        file, group, start, size = self._places[index].tolist()
        if group == AT_PATH:
            return super().identity(index)
        if group != IN_FILE and group < 0:
            return None
        location, version, *_ = self._table_files[file]
        if not version or self.filesystem.version(location, may_reuse=True) != version:
            return None  # so the row is read, which reports a change
        if self.row_groups and group >= 0:
            return self.row_groups.identity(group, start)
        return f"{version} {start} {size}"

    def neighbours(self, indices: Sequence[int]) -> int:
        places = self._places[list(indices)]
        before, after = places[:-1], places[1:]
        gaps = after[:, START] - before[:, START] - before[:, SIZE]
        near = (before[:, :START] == after[:, :START]).all(axis=1)
        near &= (after[:, GROUP] != IN_FILE) | ((gaps >= 0) & (gaps <= MAX_GAP))
        near &= places[:, SIZE].cumsum()[1:] <= MAX_RUN_BYTES
        return 1 + int(np.argmin(np.append(near, False)))

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return self._places[list(indices), SIZE].tolist()  # type: ignore[no-any-return]

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        places = self._places[list(indices[: self.neighbours(indices)])]
        file, group, first, _ = places[0].tolist()
        if group == IN_FILE and places[:, SIZE].max() <= limit:
            data = self._read_range(file, first, int(places[-1, START:].sum()))
            for start, size in places[:, START:].tolist():
                yield data[start - first : start - first + size]

    def location(self, index: int) -> tuple[int, int]:
        file, group, start, _ = self._places[index].tolist()
        return file, start if group < 0 else (group << 32) + start

    def stored_order(self) -> NDArray[np.int64]:
        keys = self._places[:, START], self._places[:, GROUP], self._places[:, FILE]
        order = np.lexsort(keys).astype(np.int64, copy=False)
        return self._with_checksum(order)

    def _read_range(self, number: int, start: int, stop: int) -> bytes:
        file = self._table_files[number]
        data = self.filesystem.read_range(file.location, start, stop)
        file.check(self.filesystem)
        return data
