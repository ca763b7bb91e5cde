"""Gives each sample its own randomness, whichever generator a user's code draws from."""

from __future__ import annotations

import dis
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from .reachable import is_users, reachable
from .seeds import mix

_RESEEDING = [
    ("random", "seed"),
    ("random", "setstate"),
    ("random", "set_state"),
    ("random", "manual_seed"),
    ("random", "set_rng_state"),
    ("torch", "manual_seed"),
    ("torch", "set_rng_state"),
]


class _Handle(NamedTuple):
    """The functions that seed, save and restore one generator."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class UserGenerators:
    """The generators that a user's code may draw from: the global ones and the dataset's own."""

    def __init__(self, dataset: object) -> None:
        self._handles = [_python_handle(random), _numpy_handle(np.random)]
        self._handles += filter(None, map(_private_handle, reachable(dataset)))
        self._torch: _Handle | None = None
        self.notice_torch()

    def notice_torch(self) -> bool:
        """Add torch's generator once torch is imported. Returns True if this call added it."""
        if self._torch is None and hasattr(sys.modules.get("torch"), "default_generator"):
            # torch.manual_seed is not used, because it is slow and reseeds CUDA too.
            self._torch = _torch_handle(sys.modules["torch"].default_generator)
            return True
        return False

    def seed(self, seed: int) -> None:
        """Seed all the generators from one sample's seed."""
        # Each gets a different seed. Otherwise generators of one kind would give the same numbers.
        for number, handle in enumerate(self._handles[1:]):
            handle.seed(mix(seed + number))
        random.seed(seed)  # the numbers that `set_sample_seed` would give
        if self._torch:
            self._torch.seed(mix(seed - 1))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the state of all the generators when the block ends."""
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
    """Return a handle if `value` is a generator that can be seeded, or else None."""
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


def warn_if_reseeding(dataset: object) -> None:
    """Warn if the dataset's code reseeds a global generator.

    That is a common way to crop an image and its mask alike. In threads it fails silently.
    """
    for found in reachable(dataset):
        if type(found) is types.FunctionType and (call := _reseeding_in(found)):
            warn(
                f"{found.__qualname__} calls {call}(), but threads share that generator. If this "
                "should give an image and its mask the same transform, they will not match. "
                'Draw the random parameters once, or use backend="process".'
            )
            return


def _reseeding_in(function: types.FunctionType) -> str | None:
    """Return the name of a reseeding call in a user's function, or None if it has none."""
    if is_users(function) and function.__name__ != "__init__":
        for owner, member in itertools.pairwise(dis.get_instructions(function)):
            if member.opcode in dis.hasname and (owner.argval, member.argval) in _RESEEDING:
                return f"{owner.argval}.{member.argval}"
    return None
