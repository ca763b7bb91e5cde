"""The table that reads a sample's image and label members from a shard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...errors import ImageError, printable
from ...memory.frozen import freeze
from ...storage import archives, files
from ...storage.contents import Extent
from ...storage.filesystem import FileSystem
from ..file_tables import MAX_GAP, ArchiveMembers
from ..index import PathTable


class ShardMembers(ArchiveMembers):
    """The samples of shards. A sample's bytes are those of its image and then of each label.

    `table` has the images, and `labels` has an Extent for each sample and label. The extent of a
    missing member has no bytes. `extensions` has the image's, which may be None, and the labels'.
    """

    def __init__(
        self,
        filesystem: FileSystem,
        paths: PathTable,
        shards: list[str],
        table: NDArray[np.int64],
        labels: NDArray[np.int64],
        extensions: Sequence[str | None],
    ) -> None:
        super().__init__(filesystem, paths, shards, table)
        self._label_extents = freeze(labels)
        self._extensions = extensions

    def read(self, index: int, limit: int) -> memoryview:
        return memoryview(next(self._read_samples([index], limit)))

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        return self._read_samples(indices[: self.neighbours(indices)], limit)

    def identity(self, index: int) -> str | None:
        image = super().identity(index)  # with links, two samples may share it
        return image and f"{image} {self._label_extents[index].tolist()}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        rows = list(indices)
        return (self._table[rows, 3] + self._label_extents[rows, :, 2].sum(1)).tolist()  # type: ignore[no-any-return]

    def image_size(self, index: int) -> int:
        return int(self._table[index, 3])

    def label_sizes(self, index: int) -> list[int]:
        return self._label_extents[index, :, 2].tolist()  # type: ignore[no-any-return]

    def read_labels(self, index: int, limit: int) -> list[bytes | None]:
        """Return the bytes of each label without reading the image. A missing one is None."""
        extents = list(map(Extent._make, self._label_extents[index].tolist()))
        present = [extent for extent in extents if extent.start < extent.stop]
        found = self._fetch(self._archives[self._table[index, 0]], present, limit)
        return [bytes(archives.extract(e, found[e])) if e in found else None for e in extents]

    def _read_samples(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        """Yield samples that lie in one shard."""
        samples = [self._extents(index) for index in indices]
        shard = self._archives[self._table[indices[0], 0]]
        found = self._fetch(shard, [extent for sample in samples for extent in sample], limit)
        for sample in samples:
            yield b"".join([archives.extract(extent, found[extent]) for extent in sample])

    def _extents(self, index: int) -> list[Extent]:
        """Return where a sample's members are. Raises ImageError if it lacks one."""
        rows = [self._table[index].tolist()[1:], *self._label_extents[index].tolist()]
        for row, extension in zip(rows, self._extensions, strict=True):
            if row[0] == row[1]:
                name = f".{printable(extension)}" if extension else "image"
                raise ImageError(f"the sample has no {name} member in its shard")
        return list(map(Extent._make, rows))

    def _fetch(self, shard: str, extents: list[Extent], limit: int) -> dict[Extent, memoryview]:
        """Return the stored bytes of each extent. Those that lie close share a request."""
        runs: list[list[Extent]] = []
        for extent in sorted(extents):
            files.check_size(max(extent.size, extent.stored_size), limit)
            if not runs or extent.start - runs[-1][-1].stop > MAX_GAP:
                runs.append([])
            runs[-1].append(extent)
        found = {}
        for run in runs:
            first = run[0].start
            data = memoryview(self.filesystem.read_range(shard, first, run[-1].stop))
            for extent in run:
                found[extent] = data[extent.start - first : extent.stop - first]
        return found
