"""One way to call any dataset, whichever of the protocol's forms it has."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DatasetError, name_sample
from ..event_loop import EventLoop
from ..storage import files
from ..transforms.compose import is_builtin
from .images import ImageFolder, ImageList
from .sources import Source

PathOf = Callable[[int], Any]  # gives a path, several, or None


class Access:
    whole_batches = False  # whether a "sample" is a batch of any structure, made from a Step's keys

    def __init__(
        self, dataset: Any, path_of: PathOf | None = None, loop: EventLoop | None = None
    ) -> None:
        self.dataset = dataset
        self.splits = _splits(dataset)  # into read and decode, as opposed to __getitem__
        self.has_readers = self.splits or path_of is not None
        self.is_async = self.splits and inspect.iscoroutinefunction(dataset.read)
        self.loop = loop or EventLoop()
        self._path_of = path_of
        # Only then does the pipeline go to the dataset's files itself.
        self._stock_read = self.splits and _is_stock(dataset, "read")
        self._stock_decode = _is_stock(dataset, "decode")
        # A subclass with a length of its own may number its samples differently.
        self.source: Source | None = dataset._source if _is_stock(dataset, "__len__") else None

    @property
    def is_builtin(self) -> bool:
        """Whether loading a sample runs no code from outside this package."""
        return (
            type(self.dataset) in (ImageFolder, ImageList)
            and self._stock_read
            and self._stock_decode
            and self._path_of is None
            and is_builtin(self.dataset.transform)
        )

    @property
    def engine(self) -> str | None:
        return self.dataset._engine if self._stock_decode else None

    @property
    def storage(self) -> str | None:
        """One of "files", "archives" and "URLs", or None if the dataset has its own `read`."""
        return self.dataset._source.kind if self._stock_read else None

    @property
    def mean_bytes(self) -> float | None:
        """Of a file, if the files are in archives."""
        return self.source.mean_bytes if self.source else None

    def position(self, index: int) -> tuple[int, int]:
        return self.source.position(index) if self.source else (0, index)

    def neighbours(self, indices: Sequence[int]) -> int:
        return self.source.neighbours(indices) if self.source else len(indices)

    def stored_order(self) -> NDArray[np.int64] | None:
        return self.source.stored_order() if self.source else None

    def path(self, index: int) -> str | None:
        if self._path_of:
            with suppress(Exception):  # this names another error, and must not hide it
                return os.fsdecode(self._given_paths(index)[0])
        return self.source.paths[index] if self.source else None

    def name(self, index: int) -> str:
        return name_sample(index, self.path(index))

    def read(self, index: int) -> memoryview:
        if self.is_async:
            return self.loop.run(lambda: self.read_async(index))
        if self._stock_read:
            return memoryview(self.dataset._source.read(index, self.dataset._max_file_bytes))
        data = self.dataset.read(index)
        # A decorator may hide that it is async.
        return _as_bytes(self.loop.run(lambda: data) if inspect.isawaitable(data) else data)

    async def read_async(self, index: int) -> memoryview:
        return _as_bytes(await self.dataset.read(index))

    def read_into(self, index: int, buffer: memoryview) -> int | memoryview:
        """The sample's length, if it is in `buffer` now or too long for it. Or else the sample."""
        if not self._stock_read:
            return self.read(index)
        result = self.dataset._source.read_into(index, buffer, self.dataset._max_file_bytes)
        return result if isinstance(result, int) else memoryview(result)

    def read_together(self, indices: Sequence[int]) -> Iterator[memoryview]:
        if not self._stock_read:
            return iter(())
        dataset = self.dataset
        return map(memoryview, dataset._source.read_together(indices, dataset._max_file_bytes))

    def enter_decoder(self, seat: int) -> None:
        """Runs in each decoder before it loads anything."""

    def pull(self, index: int, keys: bytes) -> int:
        """Bring the files that `path_of` names into the page cache, and count their bytes."""
        return sum(map(files.pull, self._given_paths(index)))

    def decode(self, index: int, data: memoryview | None) -> Any:
        """The sample, which may hold Deferred arrays that still need `data`."""
        if data is None:
            return self.dataset[index]
        if self._stock_decode:
            return self.dataset._decode_deferred(index, data)
        return self.dataset.decode(index, bytes(data))  # a copy, as the user may keep it

    def disconnect(self) -> None:
        if self.source:
            self.source.places.close()

    def connections_kept(self) -> AbstractContextManager[None]:
        """Against the `disconnect` of another loader on this dataset."""
        return self.source.places.kept_open() if self.source else nullcontext()

    def _given_paths(self, index: int) -> list[str | bytes]:
        assert self._path_of
        if (given := self._path_of(index)) is None:
            return []
        return list(map(os.fspath, given if isinstance(given, list | tuple) else [given]))


def _as_bytes(data: Any) -> memoryview:
    try:
        return memoryview(data).cast("B")
    except TypeError:
        raise TypeError(f"read() must return bytes, not {type(data).__name__}") from None


def _is_stock(dataset: object, name: str) -> bool:
    method = getattr(dataset, name, None) if isinstance(dataset, ImageList) else None
    return getattr(method, "__func__", None) is getattr(ImageList, name)


def _splits(dataset: object) -> bool:
    kind = type(dataset)
    if isinstance(dataset, str | bytes) or hasattr(kind, "__fspath__"):
        raise DatasetError(f"A loader takes a dataset, not a path: use ImageFolder({dataset!r})")
    # Looked up on the class: a wrapper's __getattr__ would offer the methods of what it wraps.
    read, decode, getitem = (_depth(kind, name) for name in ("read", "decode", "__getitem__"))
    if not hasattr(kind, "__len__") or (getitem is None and None in (read, decode)):
        raise DatasetError(
            f"{kind.__name__} is not a dataset. It needs __len__, and either __getitem__(i) or "
            "both read(i) and decode(i, data)."
        )
    if read is None or decode is None:
        return False
    # A subclass that overrides __getitem__ expects it to run.
    if getitem is not None and getitem < max(read, decode):
        return False
    # Nor is a helper that happens to be called decode, as on a tokenizer, part of the protocol.
    return getitem is None or (_takes(dataset, "decode", 2) and not _takes(dataset, "decode", 1))


def _depth(kind: type, name: str) -> int | None:
    """How far up the class's bases `name` is defined."""
    return next((depth for depth, base in enumerate(kind.__mro__) if name in vars(base)), None)


def _takes(dataset: object, name: str, arguments: int) -> bool:
    try:
        inspect.signature(getattr(dataset, name)).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True
