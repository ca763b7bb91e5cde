"""Gives the images of Parquet row groups that cannot be read in place.

A row group can only be read from its start. A loader that reads in storage order keeps the latest
few in memory. For any other order, each is unpacked to disk when it is first needed.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import printable, warn
from ...memory.cache import key_of
from ...memory.disk_cache import DiskCache
from ...memory.frozen import freeze
from ...storage.filesystem import FileSystem, is_url
from .opening import naming_errors, open_file
from .scratch import RowStore, scratch_folder
from .table_files import TableFile

_HELD_BYTES = 64 << 20  # two row groups are held even if they are larger
_LARGEST_HELD = 256 << 20  # a larger row group is unpacked in any order
_AT_ONCE = 4  # row groups that one process reads
_FOOTERS = 16


@dataclass
class _ProcessState:
    """What one process remembers. A thread holds a row group's lock while it reads that group."""

    locks: list[Any] = field(default_factory=lambda: [threading.Lock() for _ in range(_AT_ONCE)])
    changing: Any = field(default_factory=threading.Lock)
    held: dict[int, list[memoryview]] = field(default_factory=dict)
    footers: dict[int, Any] = field(default_factory=dict)
    unpacked: set[int] = field(default_factory=set)


class RowGroups:
    """Each row of `groups` has a file's number, a row group's number in it, its rows and bytes."""

    def __init__(
        self,
        filesystem: FileSystem,
        files: list[TableFile],
        image: str,
        groups: NDArray[np.int64],
        cache: DiskCache | None,
    ) -> None:
        self._filesystem, self._files, self._image, self.cache = filesystem, files, image, cache
        self._groups = freeze(groups)
        self._first_rows = freeze(groups[:, 2].cumsum() - groups[:, 2])
        self._store = RowStore(int(groups[:, 2].sum()))
        self._is_sequential = self._has_warned = False
        self._states: dict[int, _ProcessState] = {}  # by process, as a fork may copy a held lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": {}}

    def for_order(self, *, is_sequential: bool) -> RowGroups:
        """Return a reader for one epoch, and say once if it will unpack anything."""
        unpacked = np.flatnonzero(self._groups[:, 3] > _LARGEST_HELD * is_sequential)
        if len(unpacked) and not self._has_warned:
            self._has_warned = True
            if not self._is_cached(int(unpacked[-1]), 0):  # or an earlier run has said it
                warn(self._describe_unpacking(unpacked, is_sequential))
        reader = copy.copy(self)
        reader._is_sequential = is_sequential
        return reader

    def identity(self, group: int, row: int) -> str | None:
        number, group_in_file = self._groups[group, :2].tolist()
        version = self._files[number].version
        return version and f"{version} {self._image!r} {group_in_file} {row}"

    def read(self, group: int, row: int) -> bytes | memoryview:
        """Return the bytes of a row. A null has none."""
        state = self._states.get(pid := os.getpid())
        state = state or self._states.setdefault(pid, _ProcessState())
        if (data := self._find(state, group, row)) is not None:
            return data
        with state.locks[group % _AT_ONCE]:
            if (data := self._find(state, group, row)) is not None:
                return data
            from .parquet import release_memory

            if self._is_sequential and self._groups[group, 3] <= _LARGEST_HELD:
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
            while len(state.held) > 2 and self._groups[list(state.held), 3].sum() > _HELD_BYTES:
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

        number, group_in_file = self._groups[group, :2].tolist()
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
        location = self._files[self._groups[groups[0], 0]].location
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
            f"by one. About {self._groups[groups, 3].sum() / 1e6:,.0f} MB will be unpacked "
            f"{place}. {remedy}."
        )
