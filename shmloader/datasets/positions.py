"""Keeps threads from moving each other's position in a file that a user's dataset holds open."""

from __future__ import annotations

import io
import mmap
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..rng.reachable import is_users, names_in, reachable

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

    def _examine(self) -> None:
        with self._examining:
            if self._is_needed is None:
                is_needed, names = _seeks_in_open_file(self._dataset)
                if not is_needed and not names.isdisjoint({"seek", "extractfile"}):
                    self._has_returned.wait(_PATIENCE)
                    is_needed, _ = _seeks_in_open_file(self._dataset)
                self._is_needed = is_needed


def _seeks_in_open_file(dataset: object) -> tuple[bool, set[str]]:
    """Return the verdict, and the names that the dataset's code uses."""
    names, has_file, has_mapping = set[str](), False, False
    for value in reachable(dataset):
        kind = type(value)  # isinstance would run the code of proxies that fake __class__
        if kind is types.FunctionType and is_users(value):
            names.update(names_in(value.__code__))  # type: ignore[attr-defined]
        has_mapping |= issubclass(kind, mmap.mmap)
        if issubclass(kind, io.IOBase):
            with suppress(Exception):  # it may be closed
                has_file |= value.readable() and value.seekable()  # type: ignore[attr-defined]
    if "seek" in names:
        return has_file or has_mapping, names
    # A library such as tarfile may do the seeking.
    return "lseek" in names or (has_file and names.isdisjoint({"pread", "preadv"})), names
