"""Warns of users' code that seeds a generator in a way that cannot have its usual effect."""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import warn
from .generators import UserGenerators
from .reachable import is_users, reachable

_SEEDING = {"seed", "setstate", "set_state", "manual_seed", "set_rng_state", "fork_rng"}


def reseeding_calls(root: object) -> Iterator[tuple[str, str]]:
    """Yield each function under `root` that reseeds a global generator, and that call's name."""
    for function in _functions(root):
        for name in _names(function) if function.__name__ != "__init__" else ():
            owner, _, member = name.rpartition(".")
            if member in _SEEDING and owner in ("random", "torch", "numpy.random", "torch.random"):
                yield function.__qualname__, name


def warn_if_threads_share_reseeding(dataset: object) -> None:
    """Reseeding is a common way to crop an image and its mask alike. In threads it fails."""
    for function, call in itertools.islice(reseeding_calls(dataset), 1):
        warn(
            f"{function} calls {call}(), but threads share that generator. If this "
            "should give an image and its mask the same transform, they will not match. "
            'Draw the random parameters once, or use backend="process".'
        )


def warn_if_steps_miss_reseeding(dataset: object) -> None:
    """Our steps draw from `random`, so reseeding only another generator does not repeat them."""
    if not any(map(_is_random_step, reachable(dataset))):
        return
    calls = list(reseeding_calls(dataset))
    if calls and not any(call.startswith("random.") for _, call in calls):
        warn(
            f"{calls[0][0]} calls {calls[0][1]}(), but shmloader's transforms draw from Python's "
            "`random`. If this should give an image and its mask the same transform, they will "
            "not match. Call random.seed() with the same seed as well."
        )


@contextmanager
def warning_of_fixed_seed(worker_init_fn: object, dataset: object) -> Iterator[None]:
    """Warn if the block, which calls `worker_init_fn`, sets a seed of the user's own choice."""
    generators = UserGenerators(dataset)
    before = generators.states()
    yield
    # A seed that is derived from the worker's seed is only meant to make the workers differ.
    derived = ("initial_seed", "get_state", "get_worker_info.seed")
    names = (name for function in _functions(worker_init_fn) for name in _names(function))
    if generators.states() != before and not any(name.endswith(derived) for name in names):
        warn(
            "The seed that worker_init_fn sets has no effect, because the loader seeds the "
            "generators for each batch. To repeat a run, call torch.manual_seed() or pass "
            "generator=."
        )


def _is_random_step(value: object) -> bool:
    is_ours = str(type(value).__module__).startswith("shmloader.transforms")
    only_holds_steps = type(value).__name__ in ("Compose", "MultiCrop")
    return is_ours and getattr(value, "_is_random", False) and not only_holds_steps


def _functions(root: object) -> Iterator[types.FunctionType]:
    return (f for f in reachable(root) if type(f) is types.FunctionType and is_users(f))


def _names(function: types.FunctionType) -> Iterator[str]:
    """Yield the dotted names that a function uses, with the real name of each imported module."""
    codes = [function.__code__]
    for code in codes:
        codes += (value for value in code.co_consts if isinstance(value, types.CodeType))
        name = ""
        for instruction in dis.get_instructions(code):
            word = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                name = f"{name}.{word}"
                if word == "seed" and name.count(".") == 1 and "get_worker_info" in code.co_names:
                    yield "get_worker_info.seed" if name != "random.seed" else name
            elif instruction.opname.startswith("LOAD_") and isinstance(word, str | tuple) and word:
                word = word[-1] if isinstance(word, tuple) else word
                name = _real_name(function.__globals__.get(str(word)), str(word))
            else:
                continue
            yield name


def _real_name(value: object, word: str) -> str:
    """Return "numpy" for `np`, and "torch.manual_seed" for a function that was imported by name."""
    if type(value) is types.ModuleType:
        return value.__name__
    if type(value) in (types.FunctionType, types.MethodType):
        return f"{value.__module__}.{value.__name__}"  # type: ignore[attr-defined]
    return "numpy" if word == "np" else word
