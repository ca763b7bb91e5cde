"""Replaces a library's functions by hooks, and puts them back."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
MakeHook = Callable[[Function], Function]  # it is given the original, and returns its replacement
Namespace = dict[Any, Any]


class Patch:
    """One function in a class, a module or a dict, and its hook. It is also a context manager."""

    def __init__(self, owner: Any, name: Any, original: Any, hook: Any) -> None:
        self.name, self.original, self.hook = name, original, hook
        self._namespace = owner if isinstance(owner, dict) else vars(owner)
        self._set = (
            owner.__setitem__ if isinstance(owner, dict) else functools.partial(setattr, owner)
        )

    @classmethod
    def of(cls, owner: Any, name: str, make_hook: MakeHook) -> Patch:
        """Return a patch whose hook has the name, signature and docstring of the original."""
        original = getattr(owner, name)
        hook = functools.wraps(original)(make_hook(original))
        # The second is for TorchScript, which then compiles the original.
        vars(hook).update(_unhooked=original, __prepare_scriptable__=lambda: original)
        held = vars(owner)[name]
        return cls(owner, name, held, staticmethod(hook) if type(held) is staticmethod else hook)

    def apply(self) -> Patch:
        self._set(self.name, self.hook)
        return self

    def undo(self, *exception: object) -> None:
        """Put the original back, unless someone else has replaced the hook since."""
        if self._namespace.get(self.name) is self.hook:
            self._set(self.name, self.original)

    __enter__, __exit__ = apply, undo


@dataclass
class Library:
    """An entry of the registry: what is replaced in one library, and whether that is safe.

    A loader with no workers applies the patches for each batch, so that the loop never meets a
    hook. So the probe runs again only if something in the library has changed.
    """

    module: str  # the library is hooked once this has been imported
    why_unfit: Callable[[], str | None]  # the probe
    make_patches: Callable[[], list[Patch]]
    owners: Callable[[], list[Any]]  # the modules and classes that decide what those two return
    on_apply: Callable[[], None] = lambda: None
    serves_cache_alone: bool = False
    serves_cache_too: bool = False  # so it is also hooked for a loader with no lazy images
    explain: Callable[[], str] | None = None  # its line in `explain()`
    has_aliases: bool = False  # whether scripts bind its functions, as in `from cv2 import imread`
    is_active: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._applied: list[Patch] | None = None
        self._patches: list[Patch] = []
        self._importers: list[Namespace] = []
        self._seen: tuple[int, list[Any], list[Namespace]] = 0, [], []

    def is_imported(self) -> bool:
        """Return False also while another thread is still importing it."""
        spec = _namespace(module := sys.modules.get(self.module)).get("__spec__")
        return module is not None and not getattr(spec, "_initializing", False)

    def apply(self, namespaces: Iterable[Namespace]) -> None:
        """Put the hooks in place if they fit. In `namespaces`, an alias may have any name."""
        if self._applied is None:
            if self._has_changed():
                self._probe()
            self._applied, self.is_active = [], bool(self._patches)
            for patch in self._patches:
                self._applied.append(patch)
                patch.apply()
            if self.is_active:
                self.on_apply()
            for namespace in self._importers:
                self._apply_to_aliases(namespace, [patch.name for patch in self._patches])
        for namespace in namespaces if self.has_aliases else ():
            self._apply_to_aliases(namespace, list(namespace))

    def undo(self) -> None:
        for patch in self._applied or ():
            patch.undo()
        self._applied, self.is_active = None, False

    def _apply_to_aliases(self, namespace: Namespace, names: list[str]) -> None:
        assert self._applied is not None
        for patch in self._patches:
            for name in names:
                if namespace.get(name) is patch.original:
                    self._applied.append(Patch(namespace, name, patch.original, patch.hook).apply())

    def _probe(self) -> None:
        namespaces = list(map(vars, self.owners()))
        self._patches = [] if self.why_unfit() else self.make_patches()
        self._seen = len(sys.modules), namespaces, list(map(dict, namespaces))
        if self.has_aliases:
            names, modules = [each.name for each in self._patches], list(sys.modules.values())
            self._importers = [each for each in map(_namespace, modules) if each.keys() & names]

    def _has_changed(self) -> bool:
        modules, namespaces, copies = self._seen
        try:
            return modules != len(sys.modules) or namespaces != copies
        except Exception:  # a new value, such as an array, cannot be compared
            return True


def _namespace(module: object) -> Namespace:
    """`vars` would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def wrap_in_place(function: Any, wrapper: Function) -> None:
    """Make `function(...)` call `wrapper(original, ...)` for good, under every name that it has."""

    def forward(*arguments: Any, _wrapper: Function, **keywords: Any) -> Any:
        # This code will run with the library's globals, so it may use none of ours.
        return _wrapper(*arguments, **keywords)

    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__wrapped__ = original  # for `inspect.signature`
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}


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
