"""Installs the decode cache's hooks while any loader needs them, and enables them for one call.

The hook for JPEG and PNG files is that of lazy images, on `ImageFile.load`.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ...memory.cache import Cache
from ..lazy import pillow_hooks
from ..lazy.patches import Patch
from . import frames, opencv, store

_Result = TypeVar("_Result")

_lock = threading.RLock()
_users = 0
_patches: list[Patch] = []
_opencv = opencv.Replacements()


class DecodeCaching:
    """Caches what one thread decodes for a dataset."""

    def __init__(self, cache: Cache, dataset: object) -> None:
        self.cache = store.DecodeCache(cache, _length_of(dataset))
        self._has_opencv = False
        # In a spawned worker, the globals of a script's functions belong to no module.
        methods = (value for kind in type(dataset).__mro__ for value in vars(kind).values())
        found = (each.__globals__ for each in methods if inspect.isfunction(each))
        self._namespaces = list({id(each): each for each in found}.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the hooks in place within this block. They do nothing except within `call`."""
        global _users
        with _lock:
            _users += 1
        try:
            with _lock:
                if not _patches and not pillow_hooks.why_unfit():
                    _patches.extend(frames.install())
            yield
        finally:
            with _lock:
                _users, self._has_opencv = _users - 1, False
                if not _users:
                    _opencv.undo()
                    while _patches:
                        _patches.pop().undo()

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self._has_opencv:  # a dataset may import cv2 when it loads its first sample
            with _lock:
                self._has_opencv = _opencv.apply(self._namespaces)
        token = store.current.set(self.cache)
        try:
            return function(*arguments)
        finally:
            store.current.reset(token)


def _length_of(dataset: Any) -> int:
    try:
        return len(dataset)
    except Exception:  # a stream may have none, and may say so in any way
        return 0


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
