"""Walks the objects and functions that a dataset refers to, without running any of its code."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ..event_loop import EventLoop

# These limits keep the walk quick on datasets that hold millions of objects.
_MAX_OBJECTS = 5000
_MAX_ITEMS = 100
_PLAIN_PACKAGES = ("numpy", "PIL", "shmloader", "torch", "torchvision")


def reachable(root: object) -> Iterable[object]:
    """Return the objects that `root` refers to, nearest first, in an order that never varies."""
    found = {id(root): root}
    queue = deque([root])
    while queue and len(found) < _MAX_OBJECTS:
        for child in itertools.islice(_children(queue.popleft()), _MAX_ITEMS):
            if id(child) not in found and type(child) not in (str, bytes, int, float):
                found[id(child)] = child
                queue.append(child)
    return found.values()


def _children(value: Any) -> Iterator[object]:
    """Yield the objects that `value` refers to directly."""
    kind = type(value)
    if kind in (list, tuple):
        yield from value
    elif issubclass(kind, dict):
        yield from dict.values(value)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
        yield from (getattr(value, "__self__", None), getattr(value, "__func__", None))
    elif kind is types.FunctionType:
        yield from _function_children(value) if is_users(value) else ()
    elif issubclass(kind, type):
        yield from (*value.__bases__, *vars(value).values()) if is_users(value) else ()
    elif not issubclass(kind, types.ModuleType | EventLoop):
        yield kind
        if kind.__dictoffset__:
            with suppress(TypeError):  # some C types keep their dict to themselves
                yield from vars(value).values()
        yield from _slot_values(value)


def is_users(code: Any) -> bool:
    """Return whether a class or function is the user's, and not from a known library.

    Those libraries are skipped because they are large and keep no generator for augmentation.
    """
    package = str(code.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _PLAIN_PACKAGES


def _slot_values(value: object) -> Iterator[object]:
    """Yield the values of an object's `__slots__`."""
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # not assigned yet
                    yield member.__get__(value)


def _function_children(function: types.FunctionType) -> Iterator[object]:
    """Yield a function's defaults, its closure's values and the globals that it names."""
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    yield from map(function.__globals__.get, function.__code__.co_names)
