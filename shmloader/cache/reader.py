"""Reads a dataset's files for a cache, and leaves out those that it makes unnecessary."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from ..datasets.readers import ByteReader, FileReader
from ..storage.files import check_size
from .store import Cache, key_of


class CachingReader(ByteReader):
    """Reads as a FileReader does, but puts the key of a sample's pixels before its bytes.

    The key comes from the file's identity. Only the reader can know which file the bytes are from,
    because a folder may be replaced before they reach a decoder. A key of zero means that there is
    no identity. The key alone, with no bytes, means that the cache has the pixels.

    It never reads many files in one call: an identity is checked just before and after each read.
    """

    HEAD = added_bytes = 16

    def __init__(
        self, files: FileReader, cache: Cache, recipe: Callable[[int], str | None]
    ) -> None:
        """`recipe` says what else decides a sample's pixels. If it gives None, none are kept."""
        self._files, self._table = files, files.table
        self._cache, self._recipe = cache, recipe
        self.is_remote = files.table.kind == "URLs"

    def unpack(self, data: memoryview) -> tuple[int | None, memoryview]:
        """Split the result of a read into the key, if there is one, and the file's bytes."""
        return int.from_bytes(data[: self.HEAD], "little") or None, data[self.HEAD :]

    def read(self, index: int, *, always: bool = False) -> memoryview:
        """With `always`, the bytes are included even if the cache has the pixels."""
        identity = self._identity(index)
        if (cached := self._cached(index, identity, always)) is not None:
            return cached
        return self._packed(index, identity, self._files.read(index))

    def read_into(self, index: int, buffer: memoryview) -> int | memoryview:
        identity = self._identity(index)
        if (cached := self._cached(index, identity)) is not None:
            return cached
        result = self._files.read_into(index, buffer[self.HEAD :])
        if not isinstance(result, int):
            return self._packed(index, identity, result)
        if self.HEAD + result <= len(buffer):
            buffer[: self.HEAD] = self._head(index, self._confirmed(index, identity))
        return self.HEAD + result

    def read_together(self, indices: Sequence[int]) -> Iterator[memoryview]:
        if self._table.mean_bytes is None:  # separate files, each of which needs its own request
            return
        identities = {index: self._identity(index) for index in indices}
        cached = {index: self._cached(index, identities[index]) for index in indices}
        for is_missing, group in itertools.groupby(indices, lambda index: cached[index] is None):
            run = list(group)
            files = self._files.read_together(run) if is_missing else iter(())
            for index in run:
                if (data := cached[index]) is not None:
                    yield data
                elif (data := next(files, None)) is not None:
                    yield self._packed(index, identities[index], data)
                else:
                    return

    def _identity(self, index: int) -> str | None:
        return self._table.identity(index) if self.is_remote or self._recipe(index) else None

    def _confirmed(self, index: int, identity: str | None) -> str | None:
        """Return the identity from before a read, or None if the file has changed meanwhile."""
        return identity if self.is_remote or self._identity(index) == identity else None

    def _key(self, index: int, identity: str | None) -> int:
        recipe = self._recipe(index)
        return key_of(recipe, "file", identity) if identity and recipe else 0

    def _head(self, index: int, identity: str | None) -> bytes:
        return self._key(index, identity).to_bytes(self.HEAD, "little")

    def _cached(self, index: int, identity: str | None, always: bool = False) -> memoryview | None:
        """Return the result of a read if the cache can give it, or None."""
        if not identity:
            return None
        if not always and (key := self._key(index, identity)) and key in self._cache:
            return memoryview(key.to_bytes(self.HEAD, "little"))
        if self.is_remote and (data := self._cache.get(key_of("remote", identity))) is not None:
            check_size(len(data), self._files.max_file_bytes)
            return memoryview(self._head(index, identity) + data)
        return None

    def _packed(self, index: int, identity: str | None, data: memoryview) -> memoryview:
        if identity and self.is_remote:
            self._cache.put(key_of("remote", identity), [data])
        return memoryview(self._head(index, self._confirmed(index, identity)) + data)
