"""Keeps threads from moving each other's position in a file that a user's dataset holds open."""

from __future__ import annotations

import io
import mmap
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..rng.reachable import is_users, names_in, reachable

_SEEKING = frozenset({"seek", "extractfile"})
_PATIENCE = 0.25  # seconds to wait for the first call, which may open the file


class PositionLock:
    """Lets one thread at a time call a dataset that seeks in an open file. Others are not held up.

    The dataset is examined only once a second thread calls it.
    """

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._lock, self._has_returned = threading.Lock(), threading.Event()
        self._examining = threading.Lock()
        self._first_thread: dict[None, int] = {}  # `setdefault` fills it atomically
        self._is_needed: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PositionLock, (self._dataset,)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._is_needed is None:
            thread = threading.get_ident()
            if self._first_thread.setdefault(None, thread) != thread:
                self._examine()
        if self._is_needed is False:
            return function(*arguments)
        with self._lock:
            try:
                return function(*arguments)
            finally:
                if not self._has_returned.is_set():
                    self._has_returned.set()
                    self._is_needed = self._is_needed or None  # it may have opened a file late

    def _examine(self) -> None:
        with self._examining:
            if self._is_needed is None:
                is_needed, names = _seeks_in_open_file(self._dataset)
                if not is_needed and not names.isdisjoint(_SEEKING):
                    self._has_returned.wait(_PATIENCE)
                    is_needed, _ = _seeks_in_open_file(self._dataset)
                self._is_needed = is_needed


def _seeks_in_open_file(dataset: object) -> tuple[bool, set[str]]:
    """Return the verdict, and the names that the dataset's code uses."""
    names, files, has_mapping, zipped = set[str](), list[Any](), False, set[object]()
    zip_file = getattr(sys.modules.get("zipfile"), "ZipFile", ())
    value: Any
    for value in reachable(dataset):
        kind = type(value)  # isinstance would run the code of proxies that fake __class__
        if kind is types.FunctionType and is_users(value):
            names.update(names_in(value.__code__))
        has_mapping |= issubclass(kind, mmap.mmap)
        with suppress(Exception):  # it may be closed
            if issubclass(kind, zip_file):  # it has a lock of its own
                zipped.update([id(value.fp), id(getattr(value.fp, "raw", None))])
            elif issubclass(kind, io.IOBase) and value.readable() and value.seekable():
                files.append(value)
    if not names.isdisjoint(_SEEKING):
        return bool(files) or has_mapping, names
    # A library may do the seeking.
    has_file = any(id(file) not in zipped and type(file) is not io.BytesIO for file in files)
    return "lseek" in names or (has_file and names.isdisjoint({"pread", "preadv"})), names
