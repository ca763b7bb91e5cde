"""Compact sequences for paths and labels.

Reading a Python list writes to the reference counts of its items. A forked worker would therefore
copy a list of paths, page by page. Flat arrays stay shared.
"""

from __future__ import annotations

import itertools
import operator
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ..memory.frozen import freeze
from ..storage.files import EncodedPaths

Item = TypeVar("Item")

_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_AT_ONCE = 10_000  # paths that are Python objects at one time


class PathTable(Sequence[str]):
    """A read-only sequence of paths, stored as one array of bytes and one array of offsets."""

    def __init__(self, paths: Iterable[str]) -> None:
        text, lengths, rest = bytearray(), array("q", [0]), iter(paths)
        while some := [path.encode(*_ENCODING) for path in itertools.islice(rest, _AT_ONCE)]:
            text += b"".join(some)
            lengths.extend(map(len, some))
        self._text = freeze(np.frombuffer(text, np.uint8))
        self._offsets = freeze(np.frombuffer(lengths, np.int64).cumsum())

    @classmethod
    def from_encoded(cls, text: NDArray[np.uint8], lengths: NDArray[np.int64]) -> PathTable:
        """Return the table of paths that are already encoded and joined, given their lengths."""
        table = cls(())
        table._text = freeze(text)
        table._offsets = freeze(np.append(0, lengths.cumsum()))
        return table

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _AT_ONCE):
            offsets = self._offsets[first : first + _AT_ONCE + 1]
            text = self._text[offsets[0] : offsets[-1]].tobytes()
            for start, stop in itertools.pairwise((offsets - offsets[0]).tolist()):
                yield text[start:stop].decode(*_ENCODING)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        start, stop = self._offsets[index : index + 2].tolist()
        return self._text[start:stop].tobytes().decode(*_ENCODING)

    def buffers(self) -> EncodedPaths:
        """Return the bytes of all paths and their offsets, for native code."""
        return self._text.data, self._offsets.data


class SelectedPaths(Sequence[str]):
    """The paths of a subset. Path number i is `paths[indices[i]]`."""

    def __init__(self, paths: Sequence[str], indices: NDArray[np.int64]) -> None:
        self.paths, self.indices = paths, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        return self.paths[self.indices.item(index)]


def for_native_reads(
    paths: Sequence[str], indices: Sequence[int]
) -> tuple[EncodedPaths, Sequence[int]]:
    """Return encoded paths, and the indices in them of some of these paths."""
    if isinstance(paths, SelectedPaths):
        return for_native_reads(paths.paths, list(map(paths.indices.item, indices)))
    if isinstance(paths, PathTable):
        return paths.buffers(), indices
    # A PathTable would be slow to make for so few.
    encoded = [paths[index].encode(*_ENCODING) for index in indices]
    offsets = array("q", itertools.accumulate(map(len, encoded), initial=0))
    return (memoryview(b"".join(encoded)), memoryview(offsets)), range(len(indices))


class LazyList(Sequence[Item]):
    """A read-only list that computes each item when it is accessed."""

    def __init__(self, length: int, item: Callable[[int], Item]) -> None:
        self._indices = range(length)
        self._item = item

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self._item(i) for i in self._indices[index]]
        return self._item(self._indices[index])

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, list | LazyList):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        shown = repr(self[:10])
        return shown if len(self) <= 10 else f"{shown[:-1]}, ... {len(self) - 10} more]"
