"""Gives each sample its own randomness, whichever generator its code draws from."""

from __future__ import annotations

import functools
import itertools
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from .event_loop import EventLoop
from .order import mix

# The search for private generators must stay quick on datasets that hold millions of objects.
_MAX_OBJECTS = 5000
_MAX_ITEMS = 100
_PLAIN_PACKAGES = ("numpy", "PIL", "shmloader", "torch", "torchvision")


class _Current(threading.local):
    seed: int | None = None
    generator: random.Random | None = None


_current = _Current()


def set_sample_seed(seed: int | None) -> None:
    _current.seed, _current.generator = seed, None


def uniform_source() -> Callable[[], float]:
    """What the built-in steps draw from: the sample's own stream if set, or else `random`."""
    if _current.generator is None:
        if _current.seed is None:
            return random.random
        _current.generator = random.Random(_current.seed)
    return _current.generator.random


class _Handle(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class ForeignGenerators:
    """The generators that a user's code may draw from: the global ones and the dataset's own."""

    def __init__(self, dataset: object) -> None:
        self._handles = [_python_handle(random), _numpy_handle(np.random)]
        self._handles += filter(None, map(_private_handle, _reachable(dataset)))
        self._torch: _Handle | None = None
        self.notice_torch()

    def notice_torch(self) -> bool:
        """Take on torch's generator once torch is imported. True if that has just happened."""
        if self._torch is None and hasattr(sys.modules.get("torch"), "default_generator"):
            # Not torch.manual_seed, which is slow and reseeds CUDA too.
            self._torch = _torch_handle(sys.modules["torch"].default_generator)
            return True
        return False

    def seed(self, seed: int) -> None:
        # Different seeds, or generators of one family would give the same numbers.
        for number, handle in enumerate(self._handles[1:]):
            handle.seed(mix(seed + number))
        random.seed(seed)  # the numbers that `set_sample_seed` would give
        if self._torch:
            self._torch.seed(mix(seed - 1))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self.notice_torch()
        saved = [(handle, handle.get_state()) for handle in [*self._handles, self._torch] if handle]
        try:
            yield
        finally:
            for handle, state in saved:
                handle.set_state(state)


def _python_handle(generator: Any) -> _Handle:
    return _Handle(generator.seed, generator.getstate, generator.setstate)


def _numpy_handle(generator: Any) -> _Handle:
    return _Handle(
        lambda seed: generator.seed([seed >> 32, seed & 0xFFFFFFFF]),
        functools.partial(generator.get_state, legacy=False),
        generator.set_state,
    )


def _torch_handle(generator: Any) -> _Handle:
    return _Handle(generator.manual_seed, generator.get_state, generator.set_state)


def _private_handle(value: object) -> _Handle | None:
    kind = type(value)  # isinstance would run the code of proxies that fake __class__
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _python_handle(value)
    if issubclass(kind, np.random.RandomState):
        return _numpy_handle(value)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator  # type: ignore[attr-defined]
        set_state = functools.partial(setattr, bits, "state")
        return _Handle(
            lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state
        )
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return _torch_handle(value)
    return None


def _reachable(root: object) -> Iterable[object]:
    """Objects that `root` refers to, nearest first, in the same order in every process."""
    found = {id(root): root}
    queue = deque([root])
    while queue and len(found) < _MAX_OBJECTS:
        for child in itertools.islice(_children(queue.popleft()), _MAX_ITEMS):
            if id(child) not in found and type(child) not in (str, bytes, int, float):
                found[id(child)] = child
                queue.append(child)
    return found.values()


def _children(value: Any) -> Iterator[object]:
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
        yield from _function_children(value) if _may_keep_generators(value) else ()
    elif issubclass(kind, type):
        yield from (*value.__bases__, *vars(value).values()) if _may_keep_generators(value) else ()
    elif not issubclass(kind, types.ModuleType | EventLoop):
        yield kind
        if kind.__dictoffset__:
            with suppress(TypeError):  # some C types keep their dict to themselves
                yield from vars(value).values()
        yield from _slot_values(value)


def _may_keep_generators(code: Any) -> bool:
    """These libraries' classes and functions have none for augmentation, and much else to walk."""
    package = str(code.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _PLAIN_PACKAGES


def _slot_values(value: object) -> Iterator[object]:
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # not assigned yet
                    yield member.__get__(value)


def _function_children(function: types.FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from map(function.__globals__.get, function.__code__.co_names)
