"""Walks the objects and functions that a dataset refers to, without running any of its code."""

from __future__ import annotations

import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..event_loop import EventLoop

# These limits keep the walk quick on datasets that hold millions of objects.
# Objects that lead to a wanted one do not count. Code is all that lies behind a class or function.
_MOST_DATA, _MOST_CODE = 50_000, 4000
_FIRST_ITEMS = 100  # of a long collection
_LONGEST_COMPARED = 100_000  # items, among which one of each class is looked at too
_PLAIN_PACKAGES = ("numpy", "PIL", "shmloader", "torch", "torchvision")
_ATOMS = (str, bytes, int, float, bool, type(None))
_OPAQUE = (types.CodeType, types.FrameType, EventLoop)


def reachable(
    root: object, is_wanted: Callable[[object], object] = lambda value: False
) -> Iterable[object]:
    """Return the objects that `root` refers to, in an order that never varies.

    Of a long collection it looks at some items, and at all if those lead to a wanted object.
    """
    walk = _Walk(is_wanted)
    walk.search(root)
    return walk.found.values()


class _Walk:
    def __init__(self, is_wanted: Callable[[object], object]) -> None:
        self.found: dict[int, object] = {}
        self._is_wanted = is_wanted
        self._left = [_MOST_DATA, _MOST_CODE]

    def search(self, start: object, is_code: bool = False) -> bool:
        """Visit `start` and all that is new below it, nearest first. Returns if any is wanted."""
        left, has_wanted, queue = self._left.copy(), False, deque([(start, is_code)])
        while queue:
            value, is_code = queue.popleft()
            if type(value) in _ATOMS or id(value) in self.found or not self._left[is_code]:
                continue
            self.found[id(value)] = value
            self._left[is_code] -= 1
            has_wanted |= bool(self._is_wanted(value))
            is_code |= issubclass(type(value), type | types.FunctionType | types.ModuleType)
            items, others = _children(value)
            if len(items) > _FIRST_ITEMS:
                has_wanted |= self._search_long(items, is_code)
                items = ()
            queue += zip(itertools.chain(items, others), itertools.repeat(is_code))
        if has_wanted:
            self._left = left
        return has_wanted

    def _search_long(self, items: Any, is_code: bool) -> bool:
        has_wanted = sum(self.search(item, is_code) for item in _some_of(items)) > 0
        for item in list(items) if has_wanted else ():
            self.search(item, is_code)
        return has_wanted


def _some_of(items: Any) -> list[object]:
    """Return the first items, the last one of each class, and some from all parts."""
    some = list(itertools.islice(items, _FIRST_ITEMS))
    if len(items) <= _LONGEST_COMPARED:
        some += dict(zip(map(type, items), items, strict=True)).values()
        some += itertools.islice(items, 0, None, len(items) // _FIRST_ITEMS)
    return some


def _children(value: Any) -> tuple[Any, Iterable[object]]:
    """Return the items of `value` if it is a collection, and all else that it refers to."""
    kind = type(value)  # isinstance would run the code of proxies that fake __class__
    if kind in (list, tuple, deque):
        return value, ()
    if issubclass(kind, dict):
        return dict.values(value), (kind, *_attributes(value)) if kind is not dict else ()
    if kind is np.ndarray:
        return value.ravel() if value.dtype == object else (), ()
    if kind is types.FunctionType:
        return (), _function_children(value) if is_users(value) else ()
    if issubclass(kind, type):
        return (), (*value.__bases__, *vars(value).values()) if is_users(value) else ()
    if issubclass(kind, types.ModuleType):
        members = list(vars(value).values()) if _is_beside(value, "") else []
        return (), (each for each in members if not issubclass(type(each), types.ModuleType))
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith("numpy.random"):
        return (), ()
    # With the attributes first, the order does not depend on how Python has stored them.
    return [*_attributes(value), *gc.get_referents(value)], (kind,)


def _attributes(value: object) -> Iterable[object]:
    try:
        return list(vars(value).values()) if type(value).__dictoffset__ else ()
    except TypeError:  # some C types keep their dict to themselves
        return ()


def is_users(code: Any) -> bool:
    """Return whether a class or function is the user's, and not from a known library.

    Those libraries are skipped because they are large and keep no generator for augmentation.
    """
    package = str(code.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _PLAIN_PACKAGES


def _function_children(function: types.FunctionType) -> Iterator[object]:
    """Yield a function's defaults and closure, and what it names in its own and other modules."""
    yield from (function.__defaults__, function.__kwdefaults__, *(function.__closure__ or ()))
    names = list(names_in(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in map(namespace.get, names):
            if type(value) is not types.ModuleType:
                yield value
            elif _is_beside(value, function.__module__) and all(
                vars(value) is not n for n in namespaces
            ):
                namespaces.append(vars(value))


def _is_beside(module: types.ModuleType, home: str) -> bool:
    """Return whether a module is the user's own, or in the same package as the module `home`."""
    package = str(vars(module).get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names or package in _PLAIN_PACKAGES:
        return False
    is_installed = "-packages" in str(vars(module).get("__file__"))
    return not is_installed or package == str(home).partition(".")[0]


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension or an inner function
            yield from names_in(constant)
