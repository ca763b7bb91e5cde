"""Replaces a library's function by a hook, and puts it back."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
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
        self.apply()

    def apply(self) -> None:
        """Put the hook in place. A new Patch has done this already."""
        setattr(self._owner, self._name, self._hook)

    def undo(self) -> None:
        """Put the original back, unless someone else has replaced the hook since."""
        if vars(self._owner).get(self._name) is self._hook:
            setattr(self._owner, self._name, self._original)


class PatchGroup:
    """The patches in one library. They are made again only if something in it has changed.

    A loader with no workers applies them for each batch, so that the loop never meets a hook.
    """

    def __init__(self, owners: Callable[[], list[Any]], make: Callable[[], list[Patch]]) -> None:
        """`owners` returns the modules and classes whose contents decide what `make` returns."""
        self._owners, self._make = owners, make
        self._patches: list[Patch] = []
        self._modules = 0
        self._namespaces: list[Any] = []
        self._copies: list[dict[str, Any]] = []

    def apply(self) -> bool:
        """Put the hooks in place, and return whether there are any."""
        if self._is_unchanged():
            for patch in self._patches:
                patch.apply()
        else:
            self._namespaces = list(map(vars, self._owners()))
            self._copies = list(map(dict, self._namespaces))
            self._patches, self._modules = self._make(), len(sys.modules)
        return bool(self._patches)

    def undo(self) -> None:
        for patch in self._patches:
            patch.undo()

    def _is_unchanged(self) -> bool:
        try:
            return self._modules == len(sys.modules) and self._namespaces == self._copies
        except Exception:  # a new value, such as an array, cannot be compared
            return False


def is_from(function: object, *packages: str) -> bool:
    """Return whether this is a function from one of these packages, or our hook around one."""
    # A wrapper copies its function's __module__ and __dict__, but not its globals.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    if home.startswith("shmloader.") and hasattr(function, "_unhooked"):
        return is_from(function._unhooked, *packages)
    return home.partition(".")[0] in packages


def replaced_in(module: ModuleType, *packages: str) -> str | None:
    """Return the name of a function in this module that is not from these packages, or None."""
    for name, value in vars(module).items():
        if callable(value) and not inspect.isclass(value) and not inspect.isbuiltin(value):
            is_annotation = type(value).__module__ in ("typing", "types")
            if not (is_annotation or is_from(value, *packages, "typing")):
                return name
    return None


def is_patched(kind: type) -> bool:
    """Return whether a class of torch or torchvision has a method from somewhere else."""
    methods = (getattr(value, "__func__", value) for value in vars(kind).values())
    return not all(
        is_from(each, "torch", "torchvision") for each in methods if inspect.isfunction(each)
    )
