"""One way to call any dataset, whichever of the protocol's forms it has."""

from __future__ import annotations

import inspect
from typing import Any

from ..errors import DatasetError, name_sample
from ..transforms.compose import is_builtin
from .images import ImageFolder, ImageList


class Access:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.splits = _splits(dataset)  # into read and decode, as opposed to __getitem__
        self._stock_read = _is_stock(dataset, "read")
        self._stock_decode = _is_stock(dataset, "decode")

    @property
    def is_builtin(self) -> bool:
        """Whether loading a sample runs no code from outside this package."""
        return (
            type(self.dataset) in (ImageFolder, ImageList)
            and self._stock_read
            and self._stock_decode
            and is_builtin(self.dataset.transform)
        )

    @property
    def engine(self) -> str | None:
        return self.dataset._engine if self._stock_decode else None

    def path(self, index: int) -> str | None:
        # A subclass with a length of its own may number its samples differently.
        return self.dataset._paths[index] if _is_stock(self.dataset, "__len__") else None

    def name(self, index: int) -> str:
        return name_sample(index, self.path(index))

    def read(self, index: int) -> memoryview:
        data = self.dataset.read(index)
        try:
            return memoryview(data).cast("B")
        except TypeError:
            raise TypeError(f"read() must return bytes, not {type(data).__name__}") from None

    def read_into(self, index: int, buffer: memoryview) -> int:
        """The sample's length in bytes. It is in `buffer` only if that is no more than fits."""
        if self._stock_read:
            return int(self.dataset._read_into(index, buffer))
        return store(self.read(index), buffer)

    def decode(self, index: int, data: memoryview | None) -> Any:
        """The sample, which may hold Deferred arrays that still need `data`."""
        if data is None:
            return self.dataset[index]
        if self._stock_decode:
            return self.dataset._decode_deferred(index, data)
        return self.dataset.decode(index, bytes(data))  # a copy, as the user may keep it


def store(data: memoryview, buffer: memoryview) -> int:
    if len(data) <= len(buffer):
        buffer[: len(data)] = data
    return len(data)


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
    if getitem is not None and (_takes(dataset, "decode", 1) or not _takes(dataset, "decode", 2)):
        return False
    if inspect.iscoroutinefunction(dataset.read):  # type: ignore[attr-defined]
        raise DatasetError(f"{kind.__name__}.read must be a plain `def`, not `async def`")
    return True


def _depth(kind: type, name: str) -> int | None:
    """How far up the class's bases `name` is defined."""
    return next((depth for depth, base in enumerate(kind.__mro__) if name in vars(base)), None)


def _takes(dataset: object, name: str, arguments: int) -> bool:
    try:
        inspect.signature(getattr(dataset, name)).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True
