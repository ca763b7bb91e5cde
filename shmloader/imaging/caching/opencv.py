"""Caches `cv2.imread` and `cv2.imdecode`. OpenCV does all decoding, and raises all errors."""

from __future__ import annotations

import functools
import inspect
import os
import pathlib
import pkgutil
import stat
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ...memory.cache import key_of
from .store import Record, current

Namespace = dict[str, Any]

_LARGEST_FILE = 1 << 28
_LOAD_GDAL = 8  # with this flag, other files beside the image can change its pixels


class Hook:
    """Replaces one function. Like a built-in function, it is not bound if a class holds it."""

    parameters: tuple[str, ...]

    def __init__(self, original: Any, recipe: str) -> None:
        functools.update_wrapper(self, original)
        self.original, self._recipe = original, recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"cv2:{self.original.__name__}",)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not (cache := current.get()) or (key := self._key(arguments, keywords)) is None:
            return self.original(*arguments, **keywords)
        if record := cache.get(key):
            return record.array
        pixels = self.original(*arguments, **keywords)
        if type(pixels) is np.ndarray:

            def if_unchanged() -> Record | None:
                return Record(pixels) if self._key(arguments, keywords) == key else None

            cache.offer(key, pixels.nbytes, if_unchanged)
        return pixels

    def _key(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int | None:
        """Return None for any unusual call, such as one with `dst`."""
        if len(arguments) > 2 or not keywords.keys() <= set(self.parameters[len(arguments) :]):
            return None
        given = dict(zip(self.parameters, arguments, strict=False)) | keywords
        flags, source = given.get("flags", 1), given.get(self.parameters[0])
        if type(flags) is not int or (flags != -1 and flags & _LOAD_GDAL):
            return None
        if (data := self._bytes(source)) is None:
            return None
        # Some versions refuse a Path, or a call with no flags.
        call = flags, list(given), type(source).__name__, getattr(source, "shape", None)
        return key_of(self._recipe, self.original.__name__, repr(call), data)

    def _bytes(self, source: Any) -> bytes | memoryview | None:
        raise NotImplementedError


class _Imread(Hook):
    parameters = "filename", "flags"

    def _bytes(self, source: Any) -> bytes | None:
        if not isinstance(source, str | pathlib.PurePath):
            return None
        try:
            status = os.stat(path := os.fspath(source).encode())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
                return None  # a pipe can be read only once
            with open(path, "rb", 0) as file:
                return file.read()
        except (OSError, ValueError):
            return None


class _Imdecode(Hook):
    parameters = "buf", "flags"

    def _bytes(self, source: Any) -> memoryview | None:
        is_array = type(source) in (np.ndarray, np.memmap) and source.dtype == np.uint8
        return source.data if is_array and source.size and source.flags.c_contiguous else None


_HOOKS: dict[str, type[Hook]] = {"imread": _Imread, "imdecode": _Imdecode}


class Replacements:
    """Puts the hooks wherever a module has bound the functions, as `from cv2 import` does."""

    def __init__(self) -> None:
        self._hooks: dict[int, Hook] = {}  # by the id of the original
        self._done: list[tuple[Namespace, str, Hook]] = []

    def apply(self, own: Iterable[Namespace]) -> bool:
        """Returns False if cv2 is not imported yet. In `own`, a function may have any name."""
        if not self._hooks:
            cv2 = _namespace(sys.modules.get("cv2"))
            for name, kind in _HOOKS.items():
                if inspect.isbuiltin(original := cv2.get(name)) and "getBuildInformation" in cv2:
                    self._hooks[id(original)] = kind(original, _recipe(cv2["getBuildInformation"]))
            if not self._hooks:
                return False
            for namespace in _importers(len(sys.modules)):
                self._replace(namespace, _HOOKS)
        for namespace in own:
            self._replace(namespace, list(namespace))
        return True

    def undo(self) -> None:
        for namespace, name, hook in self._done:
            if namespace.get(name) is hook:
                namespace[name] = hook.original
        self._hooks, self._done = {}, []

    def _replace(self, namespace: Namespace, names: Iterable[str]) -> None:
        for name in names:
            if hook := self._hooks.get(id(namespace.get(name))):
                namespace[name] = hook
                self._done.append((namespace, name, hook))


@functools.lru_cache(maxsize=1)
def _importers(module_count: int) -> list[Namespace]:
    """Return the modules that have these names. The search is repeated if the count changes."""
    namespaces = map(_namespace, list(sys.modules.values()))
    return [each for each in namespaces if "imread" in each or "imdecode" in each]


def _namespace(module: object) -> Namespace:
    """`vars` would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


@functools.cache
def _recipe(build_information: Any) -> str:
    """Return a short text for OpenCV's version, its codecs' versions, and its limits."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_"))
    return f"cv2 {key_of(build_information(), repr(variables))}"
