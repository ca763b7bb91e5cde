"""Reads the image column of a Parquet file."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from . import columns, pages

_ROWS_AT_ONCE = 32  # a row group may be larger than the memory
_READ_BYTES = 4 << 20


def open_parquet(file: IO[bytes], metadata: Any = None) -> Any:
    """Return a ParquetFile. `metadata` saves reading the footer again."""
    # pyarrow's own threads stay unused, so that the process can still be forked.
    return pq.ParquetFile(file, metadata=metadata, buffer_size=_READ_BYTES, pre_buffer=False)


def release_memory() -> None:
    """Return freed memory to the system. pyarrow would keep a row group's worth for each thread."""
    pa.default_memory_pool().release_unused()


class ImageColumn:
    """The images of an open file, for which `open_parquet` returned `parquet`."""

    def __init__(self, file: IO[bytes], parquet: Any, image: str) -> None:
        self._file, self._parquet, self._image = file, parquet, image
        self.metadata = parquet.metadata
        schema = self._parquet.schema
        leaves = {schema.column(n).path: n for n in range(len(schema))}
        data, paths = columns.empty_parts(self._parquet.schema_arrow, image)
        self._bytes = self._paths = None
        if data is not None:
            self._bytes = leaves.get(image, leaves.get(f"{image}.bytes"))
        if paths is not None:
            self._paths = leaves.get(image, leaves.get(f"{image}.path"))

    def images(self, group: int) -> Iterator[memoryview]:
        """Yield the bytes of each row of a row group. A null has none."""
        for data in self._read(group, self._bytes, 0, _ROWS_AT_ONCE):
            buffer, starts, sizes = columns.spans_of(data)
            view = memoryview(buffer).cast("B")
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                yield view[start : start + size]

    def paths(self, group: int) -> list[str | None]:
        """Return the path in each row of a row group."""
        if self._paths is None:
            return [None] * self._rows(group)
        arrays = self._read(group, self._paths, 1, 1 << 16)
        return list(itertools.chain.from_iterable(array.to_pylist() for array in arrays))

    def spans(self, group: int) -> NDArray[np.int64] | None:
        """Return each row's start and size in this local file, or None if they are compressed."""
        if self._bytes is None:
            return None
        chunk = self.metadata.row_group(group).column(self._bytes)
        if chunk.compression != "UNCOMPRESSED" or chunk.file_path:
            return None
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
        level = self._parquet.schema.column(self._bytes).max_definition_level
        with open(self._file.fileno(), "rb", 256, closefd=False) as file:
            size = chunk.total_compressed_size
            spans = pages.value_spans(file, start, size, self._rows(group), level)
        return None if spans is None else np.array(spans, np.int64)

    def rough_sizes(self, group: int) -> NDArray[np.int64]:
        """Return about how many bytes each row has. It is 0 for each row that has only a path."""
        rows = self._rows(group)
        if self._bytes is None:
            return np.zeros(rows, np.int64)
        chunk, nulls = self.metadata.row_group(group).column(self._bytes), None
        with contextlib.suppress(AttributeError):  # statistics are optional
            nulls = chunk.statistics.null_count
        if nulls == rows:
            return np.zeros(rows, np.int64)
        if nulls != 0 and any(self.paths(group)):
            return np.fromiter(map(len, self.images(group)), np.int64)
        return np.full(rows, max(1, chunk.total_uncompressed_size // rows))

    def _rows(self, group: int) -> int:
        return int(self.metadata.row_group(group).num_rows)

    def _read(self, group: int, leaf: int | None, part: int, rows: int) -> Iterator[Any]:
        name = self._parquet.schema.column(leaf).path
        for batch in self._parquet.iter_batches(rows, [group], [name], use_threads=False):
            yield columns.image_parts(batch.column(self._image))[part]
