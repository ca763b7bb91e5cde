"""Lists the rows of one file or one table in memory.

A listing is an Arrow table with the columns `file`, `group`, `start` and `size` (as in `places`),
`path` for the rows of size 0, and `label 0`, `label 1` and so on. Its metadata has the class names
of each label. A `group` that is not negative is a row group's number in its file.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ... import system
from ...cache.disk import DiskCache
from ...cache.store import key_of
from ...errors import DamagedFile, describe_start, printable
from ...memory import frozen
from ...storage.filesystem import FileSystem, is_url
from . import FILE, IN_COPY, IN_FILE, SIZE, columns
from .files import damaged, explaining_scratch_errors, naming_errors, open_file, scratch_file
from .parquet import ImageColumn, open_parquet

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_STREAM_END = _ARROW_STREAM + bytes(4)


class _Mapping(NamedTuple):
    """A part of a file that is mapped into memory, from address `first` to address `last`."""

    first: int
    last: int
    offset: int
    path: str


class _Part(NamedTuple):
    """The rows of one row group or batch."""

    places: NDArray[np.int64]
    paths: Sequence[str | None]


class Lister:
    """Lists files and tables. Threads may share it. Close it when all are listed."""

    def __init__(
        self, filesystem: FileSystem, image: str, labels: tuple[str, ...], cache: DiskCache | None
    ) -> None:
        self._filesystem, self._image, self._labels, self._cache = filesystem, image, labels, cache
        self._copies: IO[bytes] | None = None
        self._copying = threading.Lock()

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    def copied(self) -> NDArray[np.uint8] | None:
        """Return the images that the listings place IN_COPY."""
        size = self._copies.tell() if self._copies else 0
        return frozen.map_file(self._copies.fileno(), size) if self._copies and size else None

    def schema(self, location: str) -> Any:
        with naming_errors(location), open_file(location, self._filesystem) as stream:
            if (kind := _format_of(stream, location)) == _PARQUET:
                return open_parquet(stream).schema_arrow
            return _open_arrow(stream, kind).schema

    def check_file(self, location: str) -> list[str] | None:
        """Raise unless a file has the columns. Return the class names of the first label."""
        columns.check_schema(schema := self.schema(location), self._image, self._labels, location)
        return columns.class_names(schema, self._labels[0]) if self._labels else None

    def list_file(
        self, location: str, version: str | None, check: Callable[[], None] = lambda: None
    ) -> tuple[Any, int]:
        """Return a file's listing and its digest. `check` raises if the file has changed."""
        with naming_errors(location):
            cache = self._cache if version else None
            key = key_of("table listing 2", repr((version, self._image, self._labels)))
            if cache and (record := cache.get(key)):
                listing = pa.ipc.open_stream(pa.py_buffer(record)).read_all()
            else:
                with open_file(location, self._filesystem) as stream:
                    kind = _format_of(stream, location)
                    list_rows = self._list_parquet if kind == _PARQUET else self._list_arrow
                    listing = list_rows(stream, location, kind)
                check()
                record = _serialized(listing)
                if cache and IN_COPY not in listing["group"].to_numpy():
                    cache.put(key, [record])
        return listing, key_of(record)

    def list_table(self, table: Any) -> tuple[list[str], Any]:
        """Return the files that a table is mapped from, and its listing, which numbers them."""
        columns.check_schema(table.schema, self._image, self._labels, "The table")
        mappings = list(map(_Mapping._make, system.mapped_files()))
        parts = [self._locate(images, mappings) for images in table[self._image].chunks]
        used = sorted({int(places[0, FILE]) for places, _ in parts if len(places)} - {-1})
        for places, _ in parts:
            places[:, FILE] = np.searchsorted(used, places[:, FILE])
        labels = [table[name].chunks for name in self._labels]
        return [mappings[number].path for number in used], self._listing(
            parts, labels, table.schema
        )

    def _list_parquet(self, stream: IO[bytes], location: str, _: bytes) -> Any:
        parquet = open_parquet(stream)
        columns.check_schema(parquet.schema_arrow, self._image, self._labels, location)
        column = ImageColumn(stream, parquet, self._image)
        parts: list[_Part] = []
        for group in range(parquet.num_row_groups):
            if not (rows := parquet.metadata.row_group(group).num_rows):
                continue
            # At a URL, finding each value would take a request of its own.
            if not is_url(location) and (spans := column.spans(group)) is not None:
                places = _places(0, IN_FILE, spans[:, 0], spans[:, 1])
            else:
                sizes = column.rough_sizes(group)
                places = _places(0, group if sizes.any() else IN_FILE, np.arange(rows), sizes)
            paths = [None] * rows if places[:, SIZE].all() else column.paths(group)
            parts.append(_Part(places, paths))
        labels: list[list[Any]] = [
            parquet.read([name], use_threads=False)[name].chunks if parts else []
            for name in self._labels
        ]
        return self._listing(parts, labels, parquet.schema_arrow)

    def _list_arrow(self, stream: Any, location: str, kind: bytes) -> Any:
        parts, mappings = [], []
        labels: list[list[Any]] = [[] for _ in self._labels]
        with ExitStack() as stack:
            if not is_url(location):  # the pages that hold images are then never touched
                whole = stack.enter_context(pa.memory_map(location)).read_buffer()
                mappings = [_Mapping(whole.address, whole.address + whole.size, 0, location)]
                stream = pa.BufferReader(whole)
            reader = _open_arrow(stream, kind)
            columns.check_schema(reader.schema, self._image, self._labels, location)
            for batch in _batches(reader):
                parts.append(self._locate(batch.column(self._image), mappings))
                for name, chunks in zip(self._labels, labels, strict=True):
                    # A copy, as a slice would keep the batch's images in memory.
                    chunks.append(pa.concat_arrays([batch.column(name)]))
            return self._listing(parts, labels, reader.schema)

    def _locate(self, images: Any, mappings: Sequence[_Mapping]) -> _Part:
        """Find an array's images in mapped files, or else copy them. File -1 is no file."""
        data, paths = columns.image_parts(images)
        starts = sizes = np.zeros(len(images), np.int64)
        file, group = -1, IN_FILE
        if data is not None and len(data):
            buffer, starts, sizes = columns.spans_of(data)
        if sizes.any():
            for number, (first, last, offset, _) in enumerate(mappings):
                if first <= buffer.address <= last - buffer.size:
                    file, starts = number, starts + (buffer.address - first + offset)
                    break
            else:
                first, last = int(starts[0]), int((starts + sizes).max())
                group, starts = IN_COPY, starts + (self._copy(buffer[first:last]) - first)
        names = [None] * len(images) if paths is None or sizes.all() else paths.to_pylist()
        return _Part(_places(file, group, starts, sizes), names)

    def _copy(self, data: Any) -> int:
        """Append bytes to the temporary file, and return where they start."""
        with self._copying, explaining_scratch_errors():
            self._copies = self._copies or scratch_file()
            start = self._copies.tell()
            self._copies.write(data)
            self._copies.flush()
            return start

    def _listing(self, parts: list[_Part], labels: list[Any], schema: Any) -> Any:
        places = np.concatenate([np.empty((0, 4), np.int64), *(places for places, _ in parts)])
        paths = pa.array([path for _, paths in parts for path in paths], pa.large_string())
        listing = dict(zip(("file", "group", "start", "size"), places.T, strict=True), path=paths)
        for number, (name, chunks) in enumerate(zip(self._labels, labels, strict=True)):
            column = pa.chunked_array(chunks, schema.field(name).type)
            listing[f"label {number}"] = columns.plain_labels(column)
        classes = json.dumps([columns.class_names(schema, name) for name in self._labels])
        return pa.table(listing, metadata={"classes": classes})


def _places(file: int, group: int, starts: NDArray[Any], sizes: NDArray[Any]) -> NDArray[np.int64]:
    return np.column_stack(np.broadcast_arrays(file, group, starts, sizes)).astype(np.int64)


def _serialized(listing: Any) -> memoryview:
    with pa.ipc.new_stream(record := pa.BufferOutputStream(), listing.schema) as writer:
        writer.write_table(listing)
    return memoryview(record.getvalue()).cast("B")


def _format_of(stream: IO[bytes], location: str) -> bytes:
    start = stream.read(32)
    if start[:4] not in (_PARQUET, _ARROW_FILE, _ARROW_STREAM):
        problem = f"is not a Parquet or Arrow file: {describe_start(start)}"
        raise DamagedFile(f"{printable(location)} {problem}", location)
    if start[:4] == _ARROW_STREAM:  # pyarrow would take zeros, or a cut, for the end
        stream.seek(-min(len(start), len(_STREAM_END)), os.SEEK_END)
        if stream.read(len(_STREAM_END)) != _STREAM_END:
            raise damaged(location, "It lacks the end marker of an Arrow stream.")
    stream.seek(0)
    return start[:4]


def _open_arrow(stream: Any, kind: bytes) -> Any:
    open_reader = pa.ipc.open_file if kind == _ARROW_FILE else pa.ipc.open_stream
    return open_reader(stream, options=pa.ipc.IpcReadOptions(use_threads=False))


def _batches(reader: Any) -> Iterator[Any]:
    if isinstance(reader, Iterable):
        return iter(reader)
    return map(reader.get_batch, range(reader.num_record_batches))
