"""Replaces a library's function by a hook, and puts it back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patch:
    """One replaced function. `make_hook` is given the original, and returns its replacement."""

    def __init__(self, owner: Any, name: str, make_hook: Callable[[Function], Function]) -> None:
        self._owner, self._name, self._original = owner, name, vars(owner)[name]
        original = getattr(owner, name)
        hook = functools.wraps(original)(make_hook(original))
        # The second is for TorchScript, which then compiles the original.
        vars(hook).update(_unhooked=original, __prepare_scriptable__=lambda: original)
        self._hook = staticmethod(hook) if isinstance(self._original, staticmethod) else hook
        setattr(owner, name, self._hook)

    def undo(self) -> None:
        """Put the original back, unless someone else has replaced the hook since."""
        if vars(self._owner).get(self._name) is self._hook:
            setattr(self._owner, self._name, self._original)


def is_from(function: object, *packages: str) -> bool:
    """Return whether this is a function from one of these packages, or our hook around one."""
    # A wrapper copies its function's __module__ and __dict__, but not its globals.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    if home.startswith(f"{__package__}."):
        return is_from(function._unhooked, *packages)  # type: ignore[attr-defined]
    return home.partition(".")[0] in packages


def is_patched(kind: type) -> bool:
    """Return whether a class of torch or torchvision has a method from somewhere else."""
    methods = (getattr(value, "__func__", value) for value in vars(kind).values())
    return not all(
        is_from(each, "torch", "torchvision") for each in methods if inspect.isfunction(each)
    )
