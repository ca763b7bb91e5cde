"""The FileTable of a subset, which reads through the table of the whole dataset."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..file_tables import FileTable


class _SelectedPaths(Sequence[str]):
    def __init__(self, paths: Sequence[str], indices: NDArray[np.int64]) -> None:
        self._paths, self._indices = paths, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        return self._paths[self._indices.item(index)]


class SelectedFiles(FileTable):
    """File number i is file number `indices[i]` of `whole`."""

    def __init__(self, whole: FileTable, indices: NDArray[np.int64]) -> None:
        super().__init__(whole.filesystem, _SelectedPaths(whole.paths, indices))
        self._whole, self._indices = whole, indices
        self._local_kind, self.mean_bytes = whole._local_kind, whole.mean_bytes

    def read(self, index: int, limit: int) -> bytes | memoryview:
        return self._whole.read(self._indices.item(index), limit)

    def read_into(self, index: int, buffer: memoryview, limit: int) -> int | bytes | memoryview:
        return self._whole.read_into(self._indices.item(index), buffer, limit)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, limit: int, lengths: array[int]
    ) -> int:
        return self._whole.read_many_into(self._in_whole(indices), buffer, limit, lengths)

    def identity(self, index: int) -> str | None:
        return self._whole.identity(self._indices.item(index))

    def for_order(self, *, is_sequential: bool) -> FileTable:
        # A subset with shuffled indices jumps through the files, even if its loader does not.
        is_sequential = is_sequential and bool((np.diff(self._indices) >= 0).all())
        whole = self._whole.for_order(is_sequential=is_sequential)
        return self if whole is self._whole else SelectedFiles(whole, self._indices)

    def neighbours(self, indices: Sequence[int]) -> int:
        return self._whole.neighbours(self._in_whole(indices))

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return self._whole.sizes(self._in_whole(indices))

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        return self._whole.read_together(self._in_whole(indices), limit)

    def location(self, index: int) -> tuple[int, int]:
        return self._whole.location(self._indices.item(index))

    def stored_order(self) -> NDArray[np.int64]:
        stored = self._whole.stored_order()
        places = self._indices if stored is None else np.argsort(stored)[self._indices]
        order = np.argsort(places, kind="stable").astype(np.int64, copy=False)
        return self._with_checksum(order)

    def _in_whole(self, indices: Sequence[int]) -> list[int]:
        return list(map(self._indices.item, indices))
