"""The bytes of a dataset's files, by index: files of their own, or parts of archives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..memory.frozen import freeze
from ..storage import files
from ..storage.filesystem import FileSystem, is_url
from .index import PathTable
from .old_pickles import moved, renamed

_GAP = 64 << 10  # between files that are read as one piece: far cheaper to read than to skip


class FileTable(ABC):
    _local_kind: str
    mean_bytes: float | None = None
    # For saved states. They take seconds for millions of files, so are kept once asked for.
    description: str | None = None
    order_checksum: int | None = None

    def __init__(self, filesystem: FileSystem, paths: Sequence[str]) -> None:
        self.filesystem = filesystem
        self.paths = paths

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state, places="filesystem", layout="order_checksum"))

    @property
    def kind(self) -> str:
        return "URLs" if len(self.paths) and is_url(self.paths[0]) else self._local_kind

    @abstractmethod
    def read(self, index: int, limit: int) -> bytes | memoryview: ...

    def read_into(self, index: int, buffer: memoryview, limit: int) -> int | bytes | memoryview:
        """The file's length, if it is in `buffer` now or too long for it. Or else the file."""
        return self.read(index, limit)

    def neighbours(self, indices: Sequence[int]) -> int:
        """How many of the first belong in one run of reads."""
        return len(indices)

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        """As many of the first as one request can fetch, which may be none."""
        return iter(())

    def position(self, index: int) -> tuple[int, int]:
        """A disk reads fastest in ascending order of these."""
        return 0, index

    def stored_order(self) -> NDArray[np.int64] | None:
        """The indices as their files lie, if that is the same on every machine."""
        return None


class LooseFiles(FileTable):
    _local_kind = "files"

    def __init__(
        self, filesystem: FileSystem, paths: Sequence[str], inodes: NDArray[Any] | None = None
    ) -> None:
        super().__init__(filesystem, paths)
        self._inodes = None if inodes is None else freeze(inodes)

    def read(self, index: int, limit: int) -> bytes:
        return self.filesystem.read(self.paths[index], limit)

    def read_into(self, index: int, buffer: memoryview, limit: int) -> int | bytes:
        if is_url(path := self.paths[index]):
            return self.filesystem.read(path, limit)
        return files.read_into(self.filesystem.local(path), buffer, limit)

    def position(self, index: int) -> tuple[int, int]:
        # File systems put files that were made in turn near each other, and number them so.
        return 0, index if self._inodes is None else int(self._inodes[index])


class ArchiveMembers(FileTable):
    """Each row of `table` is an archive's number, and then an Extent."""

    _local_kind = "archives"

    def __init__(
        self,
        filesystem: FileSystem,
        paths: PathTable,
        archives: list[str],
        table: NDArray[np.int64],
    ) -> None:
        super().__init__(filesystem, paths)
        self._archives = archives
        self._table = freeze(table)
        self.mean_bytes = float((table[:, 2] - table[:, 1]).mean()) if len(table) else None

    def read(self, index: int, limit: int) -> memoryview:
        return next(self._read_rows([self._table[index].tolist()], limit))

    def neighbours(self, indices: Sequence[int]) -> int:
        rows = self._table[list(indices)]
        gaps = rows[1:, 1] - rows[:-1, 2]
        near = (rows[1:, 0] == rows[:-1, 0]) & (gaps >= 0) & (gaps <= _GAP)
        return 1 + int(np.argmin(np.append(near, False)))

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        rows = self._table[list(indices[: self.neighbours(indices)])].tolist()
        # Copies, or the last file to be used would keep the whole piece in memory.
        return map(bytes, self._read_rows(rows, limit))

    def position(self, index: int) -> tuple[int, int]:
        return int(self._table[index, 0]), int(self._table[index, 1])

    def stored_order(self) -> NDArray[np.int64]:
        return np.lexsort((self._table[:, 1], self._table[:, 0])).astype(np.int64, copy=False)

    def _read_rows(self, rows: list[list[int]], limit: int) -> Iterator[memoryview]:
        from ..storage import archives, contents

        for _, _, _, size, _, stored_size, _ in rows:
            files.checked(max(size, stored_size), limit)
        archive, first, last = self._archives[rows[0][0]], rows[0][1], rows[-1][2]
        data = memoryview(self.filesystem.read_range(archive, first, last))
        for _, *row in rows:
            extent = contents.Extent(*row)
            yield archives.extract(extent, data[extent.start - first : extent.stop - first])


moved("datasets.sources", Files=LooseFiles, Members=ArchiveMembers)
moved("storage.places", Places=FileSystem)
