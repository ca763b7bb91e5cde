"""The structure of a sample: its arrays, numbers and other objects, and their containers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ShmLoaderError
from ..memory.ring import aligned
from .dtypes import to_numpy
from .records import Deferred, Uncollated

Columns = list[NDArray[Any]]

SMALL_SHARE = 1 / 16  # of a sample's bytes; a smaller field is copied, so it holds no slot
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Field(NamedTuple):
    """An array or a number in a sample. It is stacked in the slot."""

    column: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Other(NamedTuple):
    """A string or any other object in a sample. It is pickled, and sent over the socket."""

    column: int


class Group(NamedTuple):
    """A container in a sample."""

    kind: type  # dict, list, tuple or a named tuple
    children: dict[Any, Node]


Node = Field | Other | Group


class Mismatch(ShmLoaderError):
    """A sample differs from the layout."""

    def __init__(self, found: str, expected: str, advice: str = "") -> None:
        super().__init__(found, expected, advice)
        self.keys: list[object] = []
        self.origin = ""

    def __str__(self) -> str:
        found, expected, advice = self.args
        name = "sample" + "".join(f"[{key!r}]" for key in reversed(self.keys))
        return (
            f"{name} is {found}, but in the first to load, {self.origin}, it is {expected}.{advice}"
        )


@dataclass(frozen=True)
class Layout:
    """The structure, shapes and dtypes that all samples of a batch must have."""

    root: Node
    fields: list[Field]
    origin: str  # names the sample that it came from

    @classmethod
    def of(cls, sample: object, origin: str) -> Layout:
        """Take the layout from a sample, which `origin` names."""
        fields: list[Field] = []
        return cls(_node(sample, fields, []), fields, origin).checked(sample)

    def checked(self, sample: object) -> Layout:
        """Return self, or raise if the sample cannot be written: a bad file must set no layout."""
        self.write(sample, self.allocate(1), 0)
        return self

    def allocate(self, rows: int) -> Columns:
        return [np.empty((rows, *field.shape), field.dtype) for field in self.fields]

    def clear(self, columns: Columns, start: int) -> list[object]:
        """Set the rows from `start` on to zero, and return the other objects for such a row."""
        for column in columns:
            column[start:] = np.zeros((), column.dtype)
        return [""] * _count_others(self.root)

    def nbytes(self, rows: int) -> int:
        return sum(aligned(field.nbytes * rows) for field in self.fields)

    def columns(self, memory: NDArray[np.uint8], rows: int) -> Columns:
        """Cut `memory` into one array for each field."""
        columns, start = [], 0
        for field in self.fields:
            size = field.nbytes * rows
            columns.append(
                memory[start : start + size].view(field.dtype).reshape(rows, *field.shape)
            )
            start += aligned(size)
        return columns

    def write(self, sample: object, columns: Columns, row: int) -> list[object]:
        """Store the sample's arrays and numbers in `row`, and return its other objects."""
        others: list[object] = []
        try:
            _write(self.root, sample, columns, row, others)
        except Mismatch as mismatch:
            mismatch.origin = self.origin
            raise
        return others

    def assemble(self, columns: Columns, others: Iterable[list[object]], *, copy: bool) -> Any:
        """Return a batch with the structure of a sample. Small fields are always copied."""
        small = SMALL_SHARE * sum(field.nbytes for field in self.fields)
        arrays = [
            column.copy() if copy or not field.shape or field.nbytes <= small else column
            for field, column in zip(self.fields, columns, strict=True)
        ]
        return _assemble(self.root, arrays, others)


def _stackable(value: object) -> NDArray[Any] | np.generic | Deferred | None:
    """Return the value with a shape and a dtype, or None if it cannot be stacked."""
    if number := _NUMBERS.get(type(value)):
        return number(value)  # type: ignore[no-any-return]
    if isinstance(value, Deferred):
        return value
    if type(value).__name__ == "MaskedArray":
        raise TypeError("a masked array would lose its mask: return .filled() and .mask instead")
    if isinstance(value, np.generic) or hasattr(value, "__array__"):
        array = to_numpy(value)
    elif isinstance(value, int | float | complex):
        return next(to(value) for kind, to in _NUMBERS.items() if isinstance(value, kind))  # type: ignore[no-any-return]
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
    else:
        return None
    return None if array.dtype.hasobject or array.dtype.kind in "UST" else array


def _items(value: object) -> Iterator[tuple[Any, object]] | None:
    if isinstance(value, Uncollated):
        return None
    if isinstance(value, tuple | list):
        return enumerate(value)
    return iter(value.items()) if isinstance(value, Mapping) else None


def _kind(value: object) -> type:
    if isinstance(value, tuple):
        return type(value) if hasattr(value, "_fields") else tuple
    return list if isinstance(value, list) else dict


def _node(value: object, fields: list[Field], others: list[Other]) -> Node:
    if (items := _items(value)) is not None:
        return Group(_kind(value), {key: _node(item, fields, others) for key, item in items})
    if (array := _stackable(value)) is None:
        others.append(Other(len(others)))
        return others[-1]
    fields.append(Field(len(fields), array.shape, array.dtype))
    return fields[-1]


def _count_others(node: Node) -> int:
    if isinstance(node, Group):
        return sum(map(_count_others, node.children.values()))
    return isinstance(node, Other)


def _write(node: Node, value: Any, columns: Columns, row: int, others: list[object]) -> None:
    if isinstance(node, Field):
        if _NUMBERS.get(type(value)) is node.dtype.type and not node.shape:  # as most labels are
            columns[node.column][row] = value
            return
        array = None if isinstance(value, tuple | list) else _stackable(value)
        if array is None or array.shape != node.shape or array.dtype != node.dtype:
            raise _mismatch(node, value)
        if isinstance(array, Deferred):
            array.write(columns[node.column][row])
        else:
            columns[node.column][row] = array
    elif isinstance(node, Other):
        if _items(value) is not None or _stackable(value) is not None:
            raise _mismatch(node, value)
        others.append(value)
    else:
        if not _same_group(node, value):
            raise _mismatch(node, value)
        for key, child in node.children.items():
            try:
                _write(child, value[key], columns, row, others)
            except Mismatch as mismatch:
                mismatch.keys.append(key)
                raise


def _same_group(node: Group, value: Any) -> bool:
    if type(value) is node.kind is tuple:
        return len(value) == len(node.children)
    if node.kind is dict:
        return isinstance(value, Mapping) and node.children.keys() == set(value)
    return (
        isinstance(value, tuple | list)
        and len(value) == len(node.children)
        and _kind(value).__name__ == node.kind.__name__  # pickling may have copied the class
    )


def _mismatch(expected: Node, value: object) -> Mismatch:
    found = _node(value, [], [])
    advice = ""
    if isinstance(found, Field) and isinstance(expected, Field):
        advice = " Convert it in the dataset: nothing is cast silently."
        if found.shape != expected.shape:
            advice = (
                " A batch needs one shape: give images one size with a transform such as "
                "Resize((height, width)), CenterCrop or RandomResizedCrop, and pad other arrays."
            )
    description = (
        f"of type {type(value).__name__}" if isinstance(found, Other) else _describe(found)
    )
    return Mismatch(description, _describe(expected), advice)


def _describe(node: Node) -> str:
    if isinstance(node, Field):
        return f"{node.dtype} of shape {node.shape}"
    if isinstance(node, Other):
        return "a string or other object"
    if node.kind is dict:
        return f"a dict with keys {list(node.children)}"
    return f"a {node.kind.__name__} of {len(node.children)}"


def _assemble(node: Node, arrays: Columns, others: Iterable[list[object]]) -> Any:
    if isinstance(node, Field):
        return arrays[node.column]
    if isinstance(node, Other):
        return [row[node.column] for row in others]
    values = [_assemble(child, arrays, others) for child in node.children.values()]
    if node.kind is dict:
        return dict(zip(node.children, values, strict=True))
    return node.kind(values) if node.kind in (list, tuple) else node.kind(*values)
