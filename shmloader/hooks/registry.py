"""Lists the libraries that have hooks, and keeps the hooks in place while any loader needs them.

To hook another library, write a module like `opencv.py`, and add its `Library` to `LIBRARIES`.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from PIL import Image, ImageOps

from ..cache.pixels import PixelCache
from ..imaging import context, engines
from . import albumentations, opencv, pillow, pillow_frames, processors, torch_decoders, torchvision
from .patches import Library, Namespace, replaced_in
from .pending import LazyImages

LIBRARIES = (
    pillow.LIBRARY,
    *torchvision.LIBRARIES,
    pillow_frames.LIBRARY,
    processors.LIBRARY,
    opencv.LIBRARY,
    *torch_decoders.LIBRARIES,
    *albumentations.LIBRARIES,
)

_Result = TypeVar("_Result")

_lock = threading.RLock()
_users = 0


class Hooks:
    """The hooks for one loader's calls of a user's code. Their state is in `imaging/context.py`."""

    def __init__(
        self,
        *,
        is_lazy: bool = True,
        cache: PixelCache | None = None,
        dataset: object = None,
    ) -> None:
        """`dataset` is searched for functions that its code has imported under other names."""
        self._is_lazy, self._cache = is_lazy, cache
        self._namespaces = _namespaces_of(dataset)
        self._waiting: list[Library] = []  # those that are wanted, but not imported yet
        self._has_many_crops = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the hooks in place within this block. They do nothing except within `call`."""
        global _users
        with _lock:
            _users += 1
        try:
            self._waiting = list(filter(self._wants, LIBRARIES))
            self._apply()
            yield
        finally:
            with _lock:
                _users, self._waiting = _users - 1, []
                if not _users:
                    for library in reversed(LIBRARIES):
                        library.undo()

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call a user's code with lazy images, and through the cache."""
        self._apply()  # a dataset may import a library when it loads its first sample
        outer, lazy = context.current(), None
        if self._is_lazy and pillow.LIBRARY.is_active:
            lazy = LazyImages(has_many_crops=self._has_many_crops)
        inner = context.Context(outer.is_native, lazy, self._cache, outer.allocate, outer.defer)
        token = context.variable.set(inner)
        try:
            result = function(*arguments)
            if lazy:
                lazy.settle()
                self._has_many_crops = lazy.has_many_crops
            return result
        finally:
            context.variable.reset(token)

    def _wants(self, library: Library) -> bool:
        has_cache = self._cache is not None
        if library.serves_cache_alone:
            return has_cache
        return self._is_lazy or (has_cache and library.serves_cache_too)

    def _apply(self) -> None:
        for library in [each for each in self._waiting if each.is_imported()]:
            with _lock:
                library.apply(self._namespaces)
                self._waiting = [each for each in self._waiting if each is not library]


def why_off() -> str | None:
    """Return why images cannot be lazy in this process, or None if they can."""
    return pillow.LIBRARY.why_unfit() if engines.HAS_KERNELS else "the native engine is not built"


def why_replaced() -> str | None:
    """Return words for a function of Pillow's or torchvision's that the program has replaced."""
    if reason := torchvision.why_replaced() or pillow.why_replaced():
        return reason
    for module in (Image, ImageOps):
        if name := replaced_in(module, "PIL"):
            return f"{module.__name__}.{name} has been replaced"
    return None


def explain() -> list[str]:
    """Return lines that say which hooks would act."""
    if reason := why_off():
        return [f"Pillow: runs as it is, since {reason}. So do all other libraries."]
    lines = ["Pillow: images are lazy, so decoding, resizes and augmentation run natively."]
    reasons = [each.why_unfit() for each in torchvision.LIBRARIES if each.is_imported()]
    if any(reasons):
        lines.append(f"torchvision: runs as it is, since {next(filter(None, reasons))}.")
    elif reasons:
        lines.append("torchvision: the stock steps that lead to a tensor run as one plan.")
    return lines + [each.explain() for each in LIBRARIES if each.explain and each.is_imported()]


def remove_traces() -> None:
    """Undo the one change that outlasts `installed`, unless a loader is using the hooks."""
    with _lock:
        if not _users:
            pillow.remove_core_property()


def _namespaces_of(dataset: object) -> list[Namespace]:
    """Return the globals of a dataset's methods. In a spawned worker, a script's have no module."""
    methods = (value for kind in type(dataset).__mro__ for value in vars(kind).values())
    found = (each.__globals__ for each in methods if inspect.isfunction(each))
    return list({id(each): each for each in found}.values())


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
