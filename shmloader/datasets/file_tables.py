"""Tables that read a dataset's samples by index, from separate files or from inside large ones."""

from __future__ import annotations

import copy
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import ImageError, printable
from ..memory.frozen import freeze
from ..storage import files
from ..storage.extents import Extent, extract
from ..storage.filesystem import FileSystem, is_url
from .index import SelectedPaths, for_native_reads

_Self = TypeVar("_Self", bound="FileTable")

# The first columns of an ExtentTable. After the container's number come the fields of an Extent.
CONTAINER, START, STOP, SIZE, CODEC = range(5)
COLUMNS = 1 + len(Extent._fields)

MAX_GAP = 64 << 10  # reading this many bytes between two files costs less than another request
MAX_RUN_BYTES = 16 << 20  # of the files in one request, after they are decompressed
_TAR_HEADER = 512


class FileTable(ABC):
    """The paths of a dataset's files, and the methods that read them.

    A subset shares the arrays of the whole table, so a subclass must index them with `_rows`.
    """

    _local_kind: str
    _selected: NDArray[np.int64] | None = None  # in a subset, the row of each sample
    mean_bytes: float | None = None
    may_quote_paths = True  # whether a file's name is quoted, if its path is an HTTP URL
    # Saved states need these two. They are cached, as they are slow for millions of files.
    description: str | None = None
    order_checksum: int | None = None

    def __init__(self, filesystem: FileSystem, paths: Sequence[str]) -> None:
        self.filesystem = filesystem
        self.paths = paths

    @property
    def kind(self) -> str:
        """One of "files", "archives" and "URLs"."""
        return "URLs" if len(self.paths) and is_url(self.paths[0]) else self._local_kind

    def select(self: _Self, indices: NDArray[np.int64]) -> _Self:
        """Return the table of a subset of this whole table."""
        part = copy.copy(self)
        part._selected, part.paths = indices, SelectedPaths(self.paths, indices)
        part.description = part.order_checksum = None
        return part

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

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        """Yield as many of the first files as one request can fetch, which may be none."""
        return iter(())

    @abstractmethod
    def identity(self, index: int) -> str | None:
        """Return text that is the same only for the same bytes, without reading them, or None."""

    def for_order(self, *, is_sequential: bool) -> FileTable:
        """Return the table to read one epoch from. A sequential epoch reads in storage order."""
        return self

    def neighbours(self, indices: Sequence[int]) -> int:
        """Return how many of the first `indices` can be read in one sequential run."""
        return len(indices)

    def sizes(self, indices: Sequence[int]) -> list[int]:
        """Return the length of each file, or 0 if that is not known before the file is read."""
        return [0] * len(indices)

    @abstractmethod
    def location(self, index: int) -> tuple[int, int]:
        """Return a sort key for a file. A disk reads fastest in ascending order of these keys."""

    def stored_order(self) -> NDArray[np.int64] | None:
        """Return the indices in storage order, or None if that order depends on the machine.

        It keeps the order's checksum, so that saving a state need not sort.
        """
        keys = [] if self._selected is None else [self._selected]
        keys += self._order_keys()
        if not keys:
            return None
        order = np.lexsort(keys).astype(np.int64, copy=False)
        if self.order_checksum is None:
            self.order_checksum = zlib.crc32(order.astype("<i8").data)
        return order

    def _order_keys(self) -> list[NDArray[np.int64]]:
        """Return the arrays that sort the samples into storage order. The last one counts most."""
        return []

    def _rows(self, indices: Any) -> Any:
        """Return the rows of the whole table for an index, a list of indices or a slice."""
        return indices if self._selected is None else self._selected[indices]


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
        paths, indices = for_native_reads(self.paths, indices)
        return files.read_many_into(self.filesystem.folder, paths, indices, buffer, limit, lengths)

    def identity(self, index: int) -> str | None:
        return self.filesystem.version(self.paths[index])

    def location(self, index: int) -> tuple[int, int]:
        # Files with close inode numbers are usually close on the disk too.
        row = self._rows(index)
        return 0, int(row if self._inodes is None else self._inodes[row])


class ExtentTable(FileTable):
    """Samples that lie inside containers, such as archives, shards and Parquet files.

    A container is a path or a URL, unless a subclass reads it in another way.

    `extents` has the shape (samples, parts, COLUMNS). A sample's bytes are those of all its parts,
    which share a container. The first part is the image, and any others are labels. `extensions`
    names the parts in error messages. The extent of a missing part has no bytes.
    """

    _local_kind = "archives"
    may_quote_paths = False

    def __init__(
        self,
        filesystem: FileSystem,
        paths: Sequence[str],
        containers: list[Any],
        extents: NDArray[np.int64],
        extensions: Sequence[str | None] = (None,),
    ) -> None:
        super().__init__(filesystem, paths)
        self._containers, self._extents, self._extensions = containers, freeze(extents), extensions
        # Saved states of shuffle="blocks" depend on this mean, which counts one header in a tar.
        images = extents[:, 0]
        spans = images[:, STOP] - images[:, START]
        stored = np.where(images[:, CODEC] < 0, images[:, SIZE] + _TAR_HEADER, spans)
        self.mean_bytes = float(stored.mean()) if len(images) else None

    def read(self, index: int, limit: int) -> bytes | memoryview:
        container, extents = self._whole_sample(index)
        parts = list(self._fetch(container, extents, limit))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        samples = list(map(self._whole_sample, indices[: self.neighbours(indices)]))
        every = [extent for _, extents in samples for extent in extents]
        parts = self._fetch(samples[0][0], every, limit)
        for _, extents in samples:
            # This copies the parts. A view would keep all the bytes of the request in memory.
            yield b"".join([next(parts) for _ in extents])

    def read_labels(self, index: int, limit: int) -> list[bytes | None]:
        """Return the bytes of each label without reading the image. A missing one is None."""
        container, (_, *labels) = self._sample(index)
        parts = self._fetch(container, [e for e in labels if e.start < e.stop], limit)
        return [bytes(next(parts)) if e.start < e.stop else None for e in labels]

    def identity(self, index: int) -> str | None:
        rows = self._extents[self._rows(index)]
        version = self.filesystem.version(self._containers[rows[0, CONTAINER]], may_reuse=True)
        return version and f"{version} {rows[:, START:].tolist()}"

    def neighbours(self, indices: Sequence[int]) -> int:
        images = self._extents[self._rows(list(indices)), 0]
        before, after = images[:-1], images[1:]
        gaps = after[:, START] - before[:, STOP]
        near = (after[:, CONTAINER] == before[:, CONTAINER]) & (gaps >= 0) & (gaps <= MAX_GAP)
        near &= images[:, SIZE].cumsum()[1:] <= MAX_RUN_BYTES
        return 1 + int(np.argmin(np.append(near, False)))

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return self._extents[self._rows(list(indices)), :, SIZE].sum(axis=1).tolist()  # type: ignore[no-any-return]

    def part_sizes(self, index: int) -> list[int]:
        return self._extents[self._rows(index), :, SIZE].tolist()  # type: ignore[no-any-return]

    def location(self, index: int) -> tuple[int, int]:
        row = self._rows(index)
        return self._extents.item(row, 0, CONTAINER), self._extents.item(row, 0, START)

    def locations(self) -> list[str]:
        """Return the path or URL of each sample's container."""
        return [self._containers[number] for number in self._column(CONTAINER).tolist()]

    def _order_keys(self) -> list[NDArray[np.int64]]:
        return [self._column(START), self._column(CONTAINER)]

    def _column(self, column: int) -> Any:
        return self._extents[self._rows(slice(None)), 0, column]

    def _sample(self, index: int) -> tuple[int, list[Extent]]:
        """Return the number of a sample's container, and the extent of each part."""
        rows = self._extents[self._rows(index)].tolist()
        return rows[0][CONTAINER], [Extent._make(row[START:]) for row in rows]

    def _whole_sample(self, index: int) -> tuple[int, list[Extent]]:
        """Return what `_sample` does, or raise ImageError if a part is missing."""
        container, extents = self._sample(index)
        for extent, extension in zip(extents, self._extensions, strict=True):
            if extent.start == extent.stop:
                name = f".{printable(extension)}" if extension else "image"
                raise ImageError(f"the sample has no {name} member in its shard")
        return container, extents

    def _fetch(self, container: int, extents: list[Extent], limit: int) -> Iterator[memoryview]:
        """Yield the file of each extent. Those that lie close together share a request."""
        runs: list[list[Extent]] = []
        for extent in sorted(extents):
            files.check_size(max(extent.size, extent.stored_size), limit)
            if not runs or extent.start - runs[-1][-1].stop > MAX_GAP:
                runs.append([])
            runs[-1].append(extent)
        stored = {}
        for run in runs:
            first = run[0].start
            data = memoryview(self._read_range(container, first, run[-1].stop))
            for extent in run:
                stored[extent] = data[extent.start - first : extent.stop - first]
        return (extract(extent, stored[extent]) for extent in extents)

    def _read_range(self, container: int, start: int, stop: int) -> bytes | memoryview:
        return self.filesystem.read_range(self._containers[container], start, stop)
