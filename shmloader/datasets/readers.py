"""Readers, which get a sample's files before its decoder needs them. Many threads call one at once.

A source has no reader, a `PrefetchReader` or a `ByteReader`.
"""

from __future__ import annotations

import inspect
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..errors import OptionError
from ..event_loop import EventLoop
from ..storage import files
from .file_tables import FileTable
from .positions import PositionLock

PathOf = Callable[[Any], Any]  # returns a sample's path, several paths, or None


def check_path_of(path_of: object) -> None:
    if path_of is not None and not callable(path_of):
        raise OptionError(
            "path_of must be a function from an index to a path, such as paths.__getitem__"
        )


def given_paths(path_of: PathOf, key: Any) -> list[str | bytes]:
    """Return the paths that `path_of` gives for a sample."""
    given = path_of(key)
    if given is None:
        return []
    return list(map(os.fspath, given if isinstance(given, list | tuple) else [given]))


class PrefetchReader:
    """Brings files into the page cache, for a dataset that opens them itself."""

    def __init__(self, path_of: PathOf) -> None:
        self._path_of = path_of

    def prefetch(self, key: Any) -> int:
        """Read the files of a sample, and count their bytes."""
        return sum(map(files.pull, given_paths(self._path_of, key)))


class ByteReader(ABC):
    """Gets the bytes that the source's `decode` is given. Only `read` must be implemented."""

    added_bytes = 0  # that it puts before each file

    @abstractmethod
    def read(self, index: int) -> memoryview:
        """Return the bytes of a sample."""

    def read_into(self, index: int, buffer: memoryview) -> int | memoryview:
        """Read a sample into `buffer` and return its length, or else return its bytes.

        A length above that of `buffer` means that the sample was not read.
        """
        return self.read(index)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, lengths: array[int]
    ) -> int:
        """Read as many of the first samples as one call can, as a FileTable does."""
        return 0

    def read_together(self, indices: Sequence[int]) -> Iterator[memoryview]:
        """Yield as many of the first samples as one request can fetch, which may be none."""
        return iter(())


class FileReader(ByteReader):
    """Reads the files of a table, and calls no code of the user's."""

    def __init__(self, table: FileTable, max_file_bytes: int) -> None:
        self.table = table
        self.max_file_bytes = max_file_bytes

    def read(self, index: int) -> memoryview:
        return memoryview(self.table.read(index, self.max_file_bytes))

    def read_into(self, index: int, buffer: memoryview) -> int | memoryview:
        result = self.table.read_into(index, buffer, self.max_file_bytes)
        return result if isinstance(result, int) else memoryview(result)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, lengths: array[int]
    ) -> int:
        return self.table.read_many_into(indices, buffer, self.max_file_bytes, lengths)

    def read_together(self, indices: Sequence[int]) -> Iterator[memoryview]:
        for data in self.table.read_together(indices, self.max_file_bytes):
            yield memoryview(data)


class MethodReader(ByteReader):
    """Calls the dataset's own `read`."""

    def __init__(self, dataset: Any, loop: EventLoop) -> None:
        self.loop = loop
        self._dataset = dataset
        self._position_lock = PositionLock(dataset)

    def read(self, index: int) -> memoryview:
        data = self._position_lock.call(self._dataset.read, index)
        # A decorator may hide that the method is async.
        return _as_bytes(self.loop.run(lambda: data) if inspect.isawaitable(data) else data)


class AsyncReader(MethodReader):
    """Awaits the dataset's own `read`. The feeder runs it in coroutines, and not in threads."""

    def read(self, index: int) -> memoryview:
        return self.loop.run(lambda: self.read_async(index))

    async def read_async(self, index: int) -> memoryview:
        return _as_bytes(await self._dataset.read(index))


Reader = PrefetchReader | ByteReader


def _as_bytes(data: Any) -> memoryview:
    try:
        return memoryview(data).cast("B")
    except TypeError:
        raise TypeError(f"read() must return bytes, not {type(data).__name__}") from None
