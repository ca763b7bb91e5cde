"""Finds the texts and numbers that a dataset holds for a sample. It calls none of the user's code.

A route says where one such value is, as steps from the dataset. So a route that was found for one
sample gives the same value of any other.
"""

from __future__ import annotations

import bisect
import enum
import functools
import itertools
import operator
import os
import pathlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..datasets.index import PathTable, SelectedPaths
from ..storage.opens import Key

Route = tuple[Any, ...]  # a step is a Step, a Lookup, or the name or position of a member


class Step(enum.Enum):
    ROW = enum.auto()  # the container's entry for the key
    LABEL = enum.auto()  # the same by a pandas index, and not by position
    INDEX = enum.auto()  # that index
    KEY = enum.auto()  # the key itself


class Lookup(NamedTuple):
    """A step that stays in place, and makes another value the key, as `ids[i]` does."""

    route: Route


_LONGEST_ROUTE, _LONGEST_TEXT = 10, 4096
_MOST_VISITS, _MOST_VISITS_FOR_A_KEY, _MOST_KEYS = 3000, 200, 8
_MOST_POSITIONS, _MOST_NAMES = 32, 256  # a container with more is no record
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath)
_CLASS_DATA = (MemberDescriptorType, str, list, tuple, dict, *_PATHS)
# The modules whose classes are no datasets, and those whose objects need not be searched.
_LIBRARIES = ("builtins", "collections", "numpy", "pandas", "pyarrow")
_NO_PATHS = ("numpy", "pandas", "PIL", "albumentations", "torchvision.transforms", "transformers")


class Values:
    """The values of one dataset. It reads only the storage of containers that it knows."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._columns: dict[tuple[int, Any], tuple[Any, Any]] = {}  # pandas is slow to give one

    def of(self, key: Key, *, with_lookups: bool) -> dict[Route, Key]:
        """Return the values that can be reached for a sample, the nearest first."""
        return dict(self._search(self._dataset, key, _MOST_VISITS, with_lookups))

    def at(self, key: Key, route: Route) -> Key | None:
        """Return one value of a sample, or None if it has no such value."""
        try:
            return self._follow(self._dataset, key, route)
        except Exception:
            return None

    def _follow(self, value: Any, key: Any, route: Route) -> Key | None:
        value, key = _located(value, key)
        for step in route:
            value, key = self._take(value, key, step)
        return _plain(value)

    def _search(
        self, start: Any, key: Any, most: int, with_lookups: bool
    ) -> Iterator[tuple[Route, Key]]:
        queue: deque[tuple[Route, Any, Any]] = deque([((), start, key)])
        seen: dict[tuple[int, Any], Any] = {}  # it keeps the objects, so that no id is reused
        for _ in range(most):
            if not queue:
                return
            route, value, key = queue.popleft()
            with suppress(Exception):  # such as for a container that lacks this key
                value, key = self._take(value, key, route[-1]) if route else _located(value, key)
                if (plain := _plain(value)) is not None:
                    yield route, plain
                elif len(route) < _LONGEST_ROUTE and len(queue) < most:
                    if _attributes(value) and (id(value), key) in seen:
                        continue
                    seen[id(value), key] = value
                    steps = self._steps(value, key, route, with_lookups)
                    queue.extend(((*route, step), value, key) for step in steps)

    def _steps(self, value: Any, key: Any, route: Route, with_lookups: bool) -> Iterator[Any]:
        has_row = _has_row(route)
        if not has_row:
            yield Step.ROW
        is_series = _is_exactly(value, "pandas", "Series")
        if not has_row and (is_series or _is_table(value)) and not _counts_rows(value.index):
            yield Step.INDEX
            yield from [Step.LABEL] * is_series
        yield from _names(value)
        if has_row or not _is_dataset(value):
            return
        yield Step.KEY
        kinds = list(map(type, route))
        if with_lookups and kinds.count(Lookup) < 2 and kinds[-1:] != [Lookup]:
            found = self._search(value, key, _MOST_VISITS_FOR_A_KEY, with_lookups=False)
            lookups = (Lookup(route) for route, _ in found if _has_row(route))
            yield from itertools.islice(lookups, _MOST_KEYS)

    def _take(self, value: Any, key: Any, step: Any) -> tuple[Any, Any]:
        """Return where a step leads, and the key that holds there."""
        if step is Step.ROW:
            return _located(_row(value, key), key)
        if step is Step.LABEL:
            return value.at[key], key
        if step is Step.INDEX:
            return value.index, key
        if step is Step.KEY:
            return key, key
        if type(step) is Lookup:
            return value, self._follow(value, key, step.route)
        if not _is_table(value):
            return _located(_member(value, step), key)
        if (id(value), step) not in self._columns:
            self._columns[id(value), step] = value, value[step]
        return self._columns[id(value), step][1], key


def _is(value: Any, module: str, name: str) -> bool:
    """`isinstance` may call a property of the user's."""
    return getattr(sys.modules.get(module), name, None) in type(value).__mro__


def _is_exactly(value: Any, module: str, name: str) -> bool:
    """A subclass may have methods of the user's."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def _is_table(value: Any) -> bool:
    return _is_exactly(value, "pandas", "DataFrame")


def _counts_rows(index: Any) -> bool:
    return _is(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)


def _has_row(route: Route) -> bool:
    return Step.ROW in route or Step.LABEL in route


def _base(value: Any) -> Any:
    return next((kind for kind in (list, tuple, dict) if issubclass(type(value), kind)), None)


def _is_dataset(value: Any) -> bool:
    methods = "__getitem__", "decode"
    has_method = any(name in vars(kind) for kind in type(value).__mro__ for name in methods)
    return has_method and type(value).__module__.partition(".")[0] not in _LIBRARIES


def _located(value: Any, key: Any) -> tuple[Any, Any]:
    """Return the dataset within any of PyTorch's Subsets and ConcatDatasets, and the key there."""
    for _ in range(_LONGEST_ROUTE if "torch.utils.data" in sys.modules else 0):
        if _is(value, "torch.utils.data", "Subset"):
            value, key = vars(value)["dataset"], _plain(_row(vars(value)["indices"], key))
        elif _is(value, "torch.utils.data", "ConcatDataset"):
            ends = vars(value)["cumulative_sizes"]
            part = bisect.bisect_right(ends, key % ends[-1])
            value, key = vars(value)["datasets"][part], key % ends[-1] - (part and ends[part - 1])
        else:
            break
    return value, key


def _plain(value: Any) -> Key | None:
    kind = type(value)
    if (kind in (str, np.str_, bytes, np.bytes_) and len(value) <= _LONGEST_TEXT) or kind in _PATHS:
        return str(os.fsdecode(value))
    is_tensor = _is_exactly(value, "torch", "Tensor")
    if kind is int or issubclass(kind, np.integer) or (is_tensor and not value.ndim):
        return number if abs(number := operator.index(value)) < 1 << 64 else None
    is_whole = (kind is float or issubclass(kind, np.floating)) and float(value).is_integer()
    return int(value) if is_whole and abs(value) < 1 << 53 else None


def _row(value: Any, key: Any) -> Any:
    """Return a container's entry for a key. A dataset may repeat its files, so indices wrap."""
    base, kind = _base(value), type(value)
    if base is dict:
        return dict.get(value, key)  # a defaultdict must not grow
    if base:
        return base.__getitem__(value, key % base.__len__(value))
    if issubclass(kind, np.ndarray):
        return np.asarray(value)[key % np.ndarray.__len__(value)]
    if _is_exactly(value, "pandas", "Series"):
        return value.array[key % len(value)]
    library = kind.__module__.partition(".")[0]
    if library == "pyarrow" and _is(value, "pyarrow", "ChunkedArray"):
        return value[key].as_py()
    is_pandas = library == "pandas" and getattr(value, "ndim", 0) == 1
    is_tensor = _is_exactly(value, "torch", "Tensor") and value.is_cpu
    if is_pandas or is_tensor or kind in (range, PathTable, SelectedPaths):
        return value[key % len(value)]
    return None


def _names(value: Any) -> list[Any]:
    """Return the names or positions of a value's members."""
    base, kind = _base(value), type(value)
    if base is dict:
        return list(dict.keys(value)) if dict.__len__(value) <= _MOST_NAMES else []
    if base:
        return list(range(count if (count := base.__len__(value)) <= _MOST_POSITIONS else 0))
    if kind in (np.ndarray, np.void, np.record, np.recarray):
        is_record = value.ndim == 1 and len(value) <= _MOST_POSITIONS
        return list(value.dtype.names or range(len(value) if is_record else 0))
    if _is_table(value):
        return list(value.columns[:_MOST_NAMES])
    if _is_exactly(value, "pyarrow", "Table"):
        return list(value.column_names[:_MOST_NAMES])
    return list(itertools.islice(_namespace(value), _MOST_NAMES))


def _member(value: Any, name: Any) -> Any:
    if (base := _base(value)) is dict:
        return dict.get(value, name)
    if base:
        return base.__getitem__(value, name)
    if type(value).__module__.startswith(("numpy", "pyarrow")):
        return value[name]
    own = _attributes(value)
    return own[name] if name in own else _namespace(value)[name]


def _attributes(value: Any) -> Mapping[str, Any]:
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def _namespace(value: Any) -> dict[str, Any]:
    """Return an object's attributes. A dataset's code may also use globals, as in a notebook."""
    kind: Any = type(value)
    if issubclass(kind, type | ModuleType | enum.Enum) or kind.__module__.startswith(_NO_PATHS):
        return {}
    if kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = (name for name in value.__code__.co_names if name in value.__globals__)
        found = {name: value.__globals__[name] for name in used}
        return found | {name: cell.cell_contents for name, cell in cells}
    found = dict(_attributes(value))
    for name, member in _class_members(kind).items():
        with suppress(AttributeError):  # a slot may be empty
            is_slot = type(member) is MemberDescriptorType
            found.setdefault(name, member.__get__(value) if is_slot else member)
    return found


@functools.lru_cache(64)
def _class_members(kind: type) -> dict[str, Any]:
    """Return a class's slots, its `__getitem__`, and the texts and containers that it holds."""
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {
        name: each
        for name, each in members.items()
        if name == "__getitem__" or (not name.startswith("__") and type(each) in _CLASS_DATA)
    }
