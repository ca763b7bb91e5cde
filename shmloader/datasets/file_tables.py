"""Tables that read a dataset's files by index, from separate files or from archives."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..memory.frozen import freeze
from ..storage import files
from ..storage.filesystem import FileSystem, is_http, is_url
from .index import PathTable
from .old_pickles import moved, renamed

MAX_GAP = 64 << 10  # reading this many bytes between two files costs less than another request
MAX_RUN_BYTES = 16 << 20  # of the files in one request, after they are decompressed
_TAR_HEADER = 512


def without_query(location: str) -> str:
    """Return a location without the query of an HTTP URL, which is often a secret signature."""
    return location.partition("?")[0] if is_http(location) else location


class FileTable(ABC):
    """The paths of a dataset's files, and the methods that read them."""

    _local_kind: str
    mean_bytes: float | None = None
    # Saved states need these two. They are cached, as they are slow for millions of files.
    description: str | None = None
    order_checksum: int | None = None

    def __init__(self, filesystem: FileSystem, paths: Sequence[str]) -> None:
        self.filesystem = filesystem
        self.paths = paths

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state, places="filesystem", layout="order_checksum"))

    @property
    def kind(self) -> str:
        """One of "files", "archives" and "URLs"."""
        return "URLs" if len(self.paths) and is_url(self.paths[0]) else self._local_kind

    @abstractmethod
    def read(self, index: int, limit: int) -> bytes | memoryview:
        """Return a file's bytes. Raises ImageError if there are more than `limit`."""

    def read_into(self, index: int, buffer: memoryview, limit: int) -> int | bytes | memoryview:
        """Read a file into `buffer` and return its length, or else return its bytes.

        A length above that of `buffer` means that the file was not read.
        """
        return self.read(index, limit)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, limit: int, lengths: array[int]
    ) -> int:
        """Read the first files end to end into `buffer`, without the GIL, and return their number.

        That may be 0. Each file's length is stored in `lengths` as soon as the file is read.
        """
        return 0

    def identity(self, index: int) -> str | None:
        """Return text that is the same only for the same bytes, without reading them, or None."""
        return None

    def for_order(self, *, is_sequential: bool) -> FileTable:
        """Return the table to read one epoch from. A sequential epoch reads in storage order."""
        return self

    def neighbours(self, indices: Sequence[int]) -> int:
        """Return how many of the first `indices` can be read in one sequential run."""
        return len(indices)

    def sizes(self, indices: Sequence[int]) -> list[int]:
        """Return the length of each file, or 0 if that is not known before the file is read."""
        return [0] * len(indices)

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        """Yield as many of the first files as one request can fetch, which may be none."""
        return iter(())

    def location(self, index: int) -> tuple[int, int]:
        """Return a sort key for a file. A disk reads fastest in ascending order of these keys."""
        return 0, index

    def stored_order(self) -> NDArray[np.int64] | None:
        """Return the indices in storage order, or None if that order depends on the machine."""
        return None

    def _with_checksum(self, order: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a stored order, and keep its checksum so that saving a state need not sort."""
        if self.order_checksum is None:
            self.order_checksum = zlib.crc32(order.astype("<i8").data)
        return order


class LooseFiles(FileTable):
    """Separate files, each at its own path or URL."""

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

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, limit: int, lengths: array[int]
    ) -> int:
        if isinstance(table := self.paths, PathTable):
            paths = table.buffers()
        else:
            paths, indices = files.encode_paths([table[i] for i in indices]), range(len(indices))
        return files.read_many_into(self.filesystem.folder, paths, indices, buffer, limit, lengths)

    def identity(self, index: int) -> str | None:
        return self.filesystem.version(self.paths[index])

    def location(self, index: int) -> tuple[int, int]:
        # Files with close inode numbers are usually close on the disk too.
        return 0, index if self._inodes is None else int(self._inodes[index])


class ArchiveMembers(FileTable):
    """Files inside archives. Each row of `table` is an archive's number and then an Extent."""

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
        # Saved states of shuffle="blocks" depend on this mean, which counts one header in a tar.
        stored = np.where(table[:, 4] < 0, table[:, 3] + _TAR_HEADER, table[:, 2] - table[:, 1])
        self.mean_bytes = float(stored.mean()) if len(table) else None
        self._paths_lack_queries = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_paths_lack_queries" not in state and any(map(is_http, self._archives)):  # release 1
            pairs = zip(self.archive_of_each(), self.paths, strict=True)
            self.paths = PathTable(without_query(a) + path[len(a) :] for a, path in pairs)
            self.description, self._paths_lack_queries = None, True

    def archive_of_each(self) -> Iterator[str]:
        """Yield the location of each file's archive, with its query."""
        return map(self._archives.__getitem__, self._table[:, 0].tolist())

    def read(self, index: int, limit: int) -> memoryview:
        return next(self._read_rows([self._table[index].tolist()], limit))

    def identity(self, index: int) -> str | None:
        archive, *extent = self._table[index].tolist()
        version = self.filesystem.version(self._archives[archive], may_reuse=True)
        return version and f"{version} {extent}"

    def neighbours(self, indices: Sequence[int]) -> int:
        rows = self._table[list(indices)]
        gaps = rows[1:, 1] - rows[:-1, 2]
        near = (rows[1:, 0] == rows[:-1, 0]) & (gaps >= 0) & (gaps <= MAX_GAP)
        near &= rows[:, 3].cumsum()[1:] <= MAX_RUN_BYTES
        return 1 + int(np.argmin(np.append(near, False)))

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return self._table[list(indices), 3].tolist()  # type: ignore[no-any-return]

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        rows = self._table[list(indices[: self.neighbours(indices)])].tolist()
        # Copy each file, because a view would keep all the bytes of the request in memory.
        return map(bytes, self._read_rows(rows, limit))

    def location(self, index: int) -> tuple[int, int]:
        return int(self._table[index, 0]), int(self._table[index, 1])

    def stored_order(self) -> NDArray[np.int64]:
        order = np.lexsort((self._table[:, 1], self._table[:, 0])).astype(np.int64, copy=False)
        return self._with_checksum(order)

    def _read_rows(self, rows: list[list[int]], limit: int) -> Iterator[memoryview]:
        """Fetch adjacent files of one archive with a single request, and yield each of them."""
        from ..storage import archives, contents

        for _, _, _, size, _, stored_size, _ in rows:
            files.check_size(max(size, stored_size), limit)
        archive, first, last = self._archives[rows[0][0]], rows[0][1], rows[-1][2]
        data = memoryview(self.filesystem.read_range(archive, first, last))
        for _, *row in rows:
            extent = contents.Extent(*row)
            yield archives.extract(extent, data[extent.start - first : extent.stop - first])


moved("datasets.sources", Files=LooseFiles, Members=ArchiveMembers)
moved("storage.places", Places=FileSystem)
