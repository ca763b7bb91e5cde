"""Reads the image of each row of a table, wherever it is, and notices when a file has changed."""

from __future__ import annotations

import copy
import functools
import os
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache.disk import DiskCache
from ...cache.store import key_of
from ...errors import DatasetError, ImageError, printable, warn
from ...memory import frozen
from ...storage.extents import RAW
from ...storage.files import check_size
from ...storage.filesystem import FileSystem, is_url
from ..file_tables import ExtentTable, LooseFiles
from ..index import PathTable
from . import AT_PATH, FILE, IN_COPY, IN_FILE, NO_IMAGE, NO_LABEL
from .files import RowStore, naming_errors, open_file, scratch_folder

# After FILE and GROUP, these are the columns of the array that describes the row groups.
_ROWS, _BYTES = 2, 3

_HELD_BYTES = 64 << 20  # two row groups are held even if they are larger
_LARGEST_HELD = 256 << 20  # a larger row group is unpacked in any order
_AT_ONCE = 4  # row groups that one process reads
_FOOTERS = 16


class Listing(NamedTuple):
    """The columns with which a file was listed, and the digest of the result."""

    image: str
    labels: tuple[str, ...]
    digest: int


class TableFile(NamedTuple):
    """A file as it was when it was listed."""

    location: str
    version: str | None  # for the cache's keys
    stamp: object  # unlike the version, it always exists, and survives a chmod or a copy
    node: tuple[int, int] | None = None  # of a local file: its inode, and its time of change
    listing: Listing | None = None

    @classmethod
    def at(cls, location: str, filesystem: FileSystem) -> TableFile:
        return cls(location, filesystem.version(location), *_stamps(location, filesystem, False))

    def check(self, filesystem: FileSystem, *, may_reuse: bool = False) -> None:
        """Raise if the file has changed. Call it after reading, so that no change is missed."""
        stamp, node = _stamps(self.location, filesystem, may_reuse)
        has_changed = stamp != self.stamp and self.stamp is not None
        if not has_changed and self.node and node and node != self.node:
            # A chmod or a copy looks just like a new file with the same size and time.
            if self.listing:
                has_changed = not _lists_alike(self.location, node, self.listing)
            else:
                has_changed = node[0] != self.node[0]
        if has_changed:
            raise DatasetError(
                f"{printable(self.location)} has changed since it was listed, so its rows may "
                "have moved. Make a new ImageTable."
            )


def _stamps(
    location: str, filesystem: FileSystem, may_reuse: bool
) -> tuple[object, tuple[int, int] | None]:
    if is_url(location):
        return filesystem.stamp(location, may_reuse=may_reuse).text, None
    status = os.stat(location)
    return (status.st_size, status.st_mtime_ns), (status.st_ino, status.st_ctime_ns)


@functools.lru_cache(1 << 16)
def _lists_alike(location: str, node: tuple[int, int], listing: Listing) -> bool:
    """Return whether a local file still has its rows in the same places, with the same labels."""
    from .listing import Lister  # it imports pyarrow

    with closing(Lister(FileSystem(None), listing.image, listing.labels, None)) as lister:
        return lister.list_file(location, None)[1] == listing.digest


@dataclass
class _ProcessState:
    """What one process remembers. A thread holds a row group's lock while it reads that group."""

    locks: list[Any] = field(default_factory=lambda: [threading.Lock() for _ in range(_AT_ONCE)])
    changing: Any = field(default_factory=threading.Lock)
    held: dict[int, list[memoryview]] = field(default_factory=dict)
    footers: dict[int, Any] = field(default_factory=dict)
    unpacked: set[int] = field(default_factory=set)


class RowGroups:
    """Gives the images of Parquet row groups that cannot be read in place.

    A row group can only be read from its start. A loader that reads in storage order keeps the
    latest few in memory. For any other order, each is unpacked to disk when it is first needed.
    """

    def __init__(
        self,
        filesystem: FileSystem,
        files: list[TableFile],
        image: str,
        groups: NDArray[np.int64],
        cache: DiskCache | None,
    ) -> None:
        self._filesystem, self._files, self._image, self.cache = filesystem, files, image, cache
        self._groups = frozen.freeze(groups)
        self._first_rows = frozen.freeze(groups[:, _ROWS].cumsum() - groups[:, _ROWS])
        self._store = RowStore(int(groups[:, _ROWS].sum()))
        self._has_warned = False
        self._states: dict[int, _ProcessState] = {}  # by process, as a fork may copy a held lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": {}}

    def warn_of_unpacking(self, *, is_sequential: bool) -> None:
        """Say once if an epoch in this order will unpack anything."""
        unpacked = np.flatnonzero(self._groups[:, _BYTES] > _LARGEST_HELD * is_sequential)
        if len(unpacked) and not self._has_warned:
            self._has_warned = True
            if not self._is_cached(int(unpacked[-1]), 0):  # or an earlier run has said it
                warn(self._describe_unpacking(unpacked, is_sequential))

    def identity(self, group: int, row: int) -> str | None:
        number, group_in_file = self._groups[group, :_ROWS].tolist()
        version = self._files[number].version
        return version and f"{version} {self._image!r} {group_in_file} {row}"

    def read(self, group: int, row: int, *, is_sequential: bool) -> bytes | memoryview:
        """Return the bytes of a row. A null has none."""
        state = self._states.get(pid := os.getpid())
        state = state or self._states.setdefault(pid, _ProcessState())
        if (data := self._find(state, group, row)) is not None:
            return data
        with state.locks[group % _AT_ONCE]:
            if (data := self._find(state, group, row)) is not None:
                return data
            from .parquet import release_memory

            if is_sequential and self._groups[group, _BYTES] <= _LARGEST_HELD:
                data = bytes(self._hold(state, group)[row])
            else:
                data = self._unpack(state, group, row)
            release_memory()
            return data

    def _find(self, state: _ProcessState, group: int, row: int) -> bytes | memoryview | None:
        if held := state.held.get(group):
            return bytes(held[row])  # a view would keep the other rows in memory
        if (data := self._store.get(int(self._first_rows[group]) + row)) is not None:
            return data
        key = self._key(group, row)
        return self.cache.get(key) if self.cache and key else None

    def _hold(self, state: _ProcessState, group: int) -> list[memoryview]:
        images = list(self._images(state, group))
        with state.changing:
            state.held[group] = images
            while (
                len(state.held) > 2 and self._groups[list(state.held), _BYTES].sum() > _HELD_BYTES
            ):
                del state.held[next(iter(state.held))]
        return images

    def _unpack(self, state: _ProcessState, group: int, wanted: int) -> bytes:
        """Write a row group's images to the cache or the temporary file, and return one."""
        # If the cache has lost a row of this group before, it may do so again.
        cache = None if group in state.unpacked else self.cache
        result = b""
        for row, data in enumerate(self._images(state, group)):
            key = self._key(group, row)
            if cache and key:
                cache.put(key, [data])
            if not (cache and key and key in cache):
                self._store.put(int(self._first_rows[group]) + row, data)
            if row == wanted:
                result = bytes(data)
        state.unpacked.add(group)
        return result

    def _images(self, state: _ProcessState, group: int) -> Iterator[memoryview]:
        from .parquet import ImageColumn, open_parquet

        number, group_in_file = self._groups[group, :_ROWS].tolist()
        file = self._files[number]
        with naming_errors(file.location), open_file(file.location, self._filesystem) as stream:
            file.check(self._filesystem)
            column = ImageColumn(
                stream, open_parquet(stream, state.footers.get(number)), self._image
            )
            with state.changing:
                state.footers[number] = column.metadata
                if len(state.footers) > _FOOTERS:
                    del state.footers[next(iter(state.footers))]
            checked = None
            for data in column.images(group_in_file):
                if (position := stream.tell()) != checked:  # more of the file has been read
                    file.check(self._filesystem)
                    checked = position
                yield data

    def _key(self, group: int, row: int) -> int | None:
        identity = self.cache and self.identity(group, row)
        # It is CachingReader's key for remote bytes, so that those are not kept twice.
        return key_of("remote", identity) if identity else None

    def _is_cached(self, group: int, row: int) -> bool:
        key = self._key(group, row)
        return bool(self.cache and key and key in self.cache)

    def _describe_unpacking(self, groups: NDArray[Any], is_sequential: bool) -> str:
        location = self._files[self._groups[groups[0], FILE]].location
        reason = "are at a URL" if is_url(location) else "are compressed"
        if self._key(int(groups[0]), 0):
            place = "into cache_dir=, where other ranks and later runs find them"
        elif self.cache:
            place = (
                f"into a temporary file in {printable(scratch_folder())}, as cache_dir= cannot "
                "keep a file whose storage does not say when it changes"
            )
        else:
            place = (
                f"into a temporary file in {printable(scratch_folder())}, by each rank and each "
                "run. To unpack them only once, pass cache_dir="
            )
        remedy = 'shuffle="blocks" needs no unpacking'
        if is_sequential:
            remedy += f" if a row group has under {_LARGEST_HELD >> 20} MiB"
        return (
            f"The row groups of {printable(location)} {reason}, so their images cannot be read one "
            f"by one. About {self._groups[groups, _BYTES].sum() / 1e6:,.0f} MB will be unpacked "
            f"{place}. {remedy}."
        )


class _Container(NamedTuple):
    file: int
    group: int


class RowTable(ExtentTable):
    """The images of a table. The rows of one file with the same GROUP form a container.

    `copied` holds the images that are in no file that can be read again.
    """

    may_quote_paths = True
    _containers: list[_Container]
    _is_sequential = False

    def __init__(
        self,
        filesystem: FileSystem,
        paths: PathTable,
        places: NDArray[np.int64],
        files: list[TableFile],
        row_groups: RowGroups | None,
        copied: NDArray[np.uint8] | None,
    ) -> None:
        file, group, start, size = places.T
        keys = (file << 32) + group
        _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
        containers = list(map(_Container, file[firsts].tolist(), group[firsts].tolist()))
        stop = start + np.where(group < 0, size, 0)
        extents = np.column_stack(np.broadcast_arrays(numbers, start, stop, size, RAW, size, 0))
        super().__init__(filesystem, paths, containers, extents[:, None])
        self._files, self.row_groups, self._copied = files, row_groups, copied
        self.mean_bytes = float(size.mean()) or None

    def for_order(self, *, is_sequential: bool) -> RowTable:
        if not self.row_groups:
            return self
        table = copy.copy(self)
        # A subset with shuffled indices jumps through the files, even if its loader does not.
        jumps = self._selected is not None and (np.diff(self._selected) < 0).any()
        table._is_sequential = is_sequential and not jumps
        self.row_groups.warn_of_unpacking(is_sequential=table._is_sequential)
        return table

    def read(self, index: int, limit: int) -> bytes | memoryview:
        container, start = self.location(index)
        file, group = self._containers[container]
        if group in (IN_FILE, IN_COPY):
            return super().read(index, limit)
        if group == AT_PATH:
            return self._at_paths.read(index, limit)
        if group == NO_LABEL:
            raise DatasetError("its label is null. To load the images alone, pass label=None.")
        data: bytes | memoryview = b""
        if group != NO_IMAGE and self.row_groups:
            data = self.row_groups.read(group, start, is_sequential=self._is_sequential)
            self._files[file].check(self.filesystem, may_reuse=True)
        if not check_size(len(data), limit):
            raise ImageError("its image is null or empty")
        return data

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, limit: int, lengths: array[int]
    ) -> int:
        if all(self._group(index) == AT_PATH for index in indices):
            return self._at_paths.read_many_into(indices, buffer, limit, lengths)
        return 0

    def read_together(self, indices: Sequence[int], limit: int) -> Iterator[bytes]:
        is_in_file = self._group(indices[0]) == IN_FILE
        return super().read_together(indices, limit) if is_in_file else iter(())

    def identity(self, index: int) -> str | None:
        container, start = self.location(index)
        file, group = self._containers[container]
        if group == AT_PATH:
            return self._at_paths.identity(index)
        if group != IN_FILE and group < 0:
            return None
        location, version, *_ = self._files[file]
        if not version or self.filesystem.version(location, may_reuse=True) != version:
            return None  # so the row is read, which reports a change
        if self.row_groups and group >= 0:
            return self.row_groups.identity(group, start)
        return f"{version} {start} {self.part_sizes(index)[0]}"

    @property
    def _at_paths(self) -> LooseFiles:
        return LooseFiles(self.filesystem, self.paths)

    def _group(self, index: int) -> int:
        return self._containers[self.location(index)[0]].group

    def _read_range(self, container: int, start: int, stop: int) -> bytes | memoryview:
        number, group = self._containers[container]
        if group == IN_COPY and self._copied is not None:
            return self._copied[start:stop].data
        data = self.filesystem.read_range(self._files[number].location, start, stop)
        self._files[number].check(self.filesystem)
        return data
