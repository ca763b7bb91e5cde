"""Reads the image column of a Parquet file, or finds where its values lie if it is uncompressed.

pyarrow does not tell where they lie. The layout is that of parquet.thrift and Encodings.md in the
Parquet format. Only the headers of pages and the lengths of values are read.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from . import columns

Span = tuple[int, int]  # the start and the size of a value

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # Thrift's compact types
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
            spans = _value_spans(file, start, size, self._rows(group), level)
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


def _value_spans(
    file: IO[bytes], start: int, size: int, rows: int, level: int
) -> list[Span] | None:
    """Return the span of each row in a column chunk of byte arrays. That of a null is (0, 0).

    `level` is the column's highest definition level. Returns None for a chunk with another
    encoding, or a damaged one. pyarrow must then read it.
    """
    spans: list[Span] = []
    dictionary: list[Span] = []
    file.seek(start)
    try:
        while len(spans) < rows:
            header = _read_struct(file)
            stop = file.tell() + header[3]
            if not file.tell() <= stop <= start + size:
                return None
            if header[1] == _DICTIONARY_PAGE:
                dictionary = _plain_values(file, header[7][1], stop)
            else:
                spans += _data_page(file, header, stop, level, dictionary, rows - len(spans))
            file.seek(stop)
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
    return spans


def _data_page(
    file: IO[bytes], header: Any, stop: int, level: int, dictionary: list[Span], most: int
) -> list[Span]:
    if header[1] == _DATA_PAGE and (not level or header[5][3] == _RLE):
        count, encoding = header[5][1], header[5][2]
        level_bytes = int.from_bytes(file.read(4), "little") if level else 0
    elif header[1] == _DATA_PAGE_V2:
        count, encoding, level_bytes = header[8][1], header[8][4], header[8][5]
        file.seek(max(0, header[8][6]), os.SEEK_CUR)  # the repetition levels
    else:
        raise ValueError("an unknown kind of page")
    if not (0 <= count <= most and 0 <= level_bytes <= stop - file.tell()):
        raise ValueError("a damaged page")
    levels = file.read(level_bytes)
    defined = _unpack_runs(levels, level.bit_length(), count) if level else [0] * count
    present = defined.count(level)
    if encoding == _PLAIN or not present:
        values = _plain_values(file, present, stop)
    elif encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY):
        data = file.read(stop - file.tell())
        values = [dictionary[number] for number in _unpack_runs(data[1:], data[0], present)]
    else:
        raise ValueError("an unknown encoding")
    rest = iter(values)
    return [next(rest) if each == level else (0, 0) for each in defined]


def _plain_values(file: IO[bytes], count: int, stop: int) -> list[Span]:
    """Return the spans of values that each follow their length, and that end at `stop`."""
    spans: list[Span] = []
    position = file.tell()
    while len(spans) < count and position + 4 <= stop:
        size = int.from_bytes(os.pread(file.fileno(), 4, position), "little")
        spans.append((position + 4, size))
        position += 4 + size
    if count and (len(spans), position) != (count, stop):
        raise ValueError("the values do not fill their page")
    return spans


def _unpack_runs(data: bytes, width: int, count: int) -> list[int]:
    """Decode `count` numbers of `width` bits, from a mix of repeated and bit-packed runs."""
    stream = io.BytesIO(data)
    numbers: list[int] = []
    while left := count - len(numbers):
        length, is_packed = divmod(_read_varint(stream), 2)
        if not is_packed:
            numbers += [int.from_bytes(stream.read(-(-width // 8)), "little")] * min(length, left)
            continue
        for _ in range(min(length, -(-left // 8))):
            eight = int.from_bytes(stream.read(width), "little")
            numbers += [eight >> n * width & (1 << width) - 1 for n in range(8)]
        del numbers[count:]
    return numbers


def _read_struct(file: IO[bytes]) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol. Return its numbers and structs, by field."""
    fields: dict[int, Any] = {}
    field = 0
    while first := file.read(1)[0]:
        step, kind = divmod(first, 16)
        field = field + step if step else _read_signed(file)
        if kind in (_I32, _I64):
            fields[field] = _read_signed(file)
        elif kind == _STRUCT:
            fields[field] = _read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file), os.SEEK_CUR)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a type that no page header has")
    return fields


def _read_signed(file: IO[bytes]) -> int:
    number = _read_varint(file)
    return number >> 1 ^ -(number & 1)


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 42, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number that is too long")
