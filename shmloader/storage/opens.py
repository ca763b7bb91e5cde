"""Notes which files a dataset opens for each sample, but only while its samples wait."""

from __future__ import annotations

import functools
import math
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .. import system

Key = int | str

# These are nanoseconds.
_BETWEEN_CHECKS = 2_000_000
_WINDOW = 10_000_000
_SURE = 200_000_000  # one slow window that is this long counts as two

_SLOW = 0.25  # the share of a window that was spent waiting
_MOST_SAMPLES, _MOST_FILES = 8, 4096  # in one report, and between two calls of `loaded`
_MODULES = (".py", ".pyc")


class Opened(NamedTuple):
    """The files that one sample has opened for reading."""

    key: Key
    paths: tuple[str, ...]
    bytes_read: float = math.inf  # of all of them; it may read only a part of a large file


def plain_key(key: Any) -> Key | None:
    """Return a sampler's key as an int or a str, or None. It calls none of the user's code."""
    if type(key) in (tuple, list) and key:  # such as an index and a size
        key = key[0]
    if type(key) is str:
        return key
    if type(key).__module__ in ("builtins", "numpy", "torch"):
        with suppress(TypeError):
            return operator.index(key)
    return None


class _Current(threading.local):
    watch: OpenWatch | None = None
    # None unless they are being noted. Each says whether an image decoder has opened that file.
    paths: dict[str, bool] | None = None


_current = _Current()


def note(path: object, *, is_image: bool = True) -> None:
    """Record a file that this thread opens. A decoder's hook calls it, as C has no audit events."""
    paths = _current.paths
    if paths is not None and len(paths) < _MOST_FILES:
        with suppress(TypeError, OSError):  # it is a descriptor, or the current folder is gone
            if type(path) in (str, bytes) or type(path).__module__.startswith(("pathlib", "numpy")):
                name = os.fsdecode(path)  # type: ignore[arg-type]
                name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
                paths[name] = is_image or paths.get(name, False)


def loaded(keys: Sequence[Any]) -> None:
    """Call this after each sample, or after several that were loaded in one call."""
    if watch := _current.watch:
        watch.loaded(keys)


def _audit(event: str, arguments: Any) -> None:
    if event == "open" and len(arguments) == 3 and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
        note(arguments[0], is_image=False)


@functools.cache
def _add_audit_hook() -> None:
    """It cannot be removed, and slows calls such as `id`. So it waits until it is needed."""
    sys.addaudithook(_audit)


class OpenWatch:
    """Measures how long one worker's samples wait, and reports what the slow ones open."""

    def __init__(self, report: Callable[[list[Opened]], None]) -> None:
        self._report = report
        self._opened: list[Opened] = []
        self._slow_windows = self._elapsed = self._waited = self._bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Load samples within this block. The time between two blocks does not count."""
        outer = _current.watch, _current.paths
        _current.watch = self
        self._restart()
        try:
            yield
        finally:
            _current.watch, _current.paths = outer

    def loaded(self, keys: Sequence[Any]) -> None:
        if noted := _current.paths:
            _current.paths = None  # or the count's own file would be noted
            before, self._bytes = self._bytes, system.bytes_read()
            # A decoder may map its file, which is not counted.
            length = math.inf if any(noted.values()) or not self._bytes else self._bytes - before
            self._keep(keys, [path for path in noted if not path.endswith(_MODULES)], length)
            _current.paths = {}
        if (elapsed := time.monotonic_ns() - self._since) < _BETWEEN_CHECKS:
            return
        # A thread that only waits for a CPU has not slept.
        has_slept = system.sleeps() > self._sleeps
        self._waited += has_slept * (elapsed - (time.thread_time_ns() - self._cpu))
        self._elapsed += elapsed
        if self._elapsed >= _WINDOW:
            self._end_window()
        self._restart()

    def _restart(self) -> None:
        self._since, self._cpu = time.monotonic_ns(), time.thread_time_ns()
        self._sleeps = system.sleeps()
        # One slow window proves nothing, since a first sample may import modules.
        _current.paths = None
        if self._slow_windows > 1:
            _add_audit_hook()
            self._bytes, _current.paths = system.bytes_read(), {}

    def _keep(self, keys: Sequence[Any], paths: list[str], length: float) -> None:
        """Samples that were loaded together are taken to have opened equally many, in turn."""
        if not (paths and len(keys)) or len(paths) % len(keys):
            return
        each = len(paths) // len(keys)
        for start, given in zip(range(0, _MOST_SAMPLES * each, each), keys, strict=False):
            if (key := plain_key(given)) is not None:
                own = tuple(paths[start : start + each])
                self._opened.append(Opened(key, own, length / len(keys)))

    def _end_window(self) -> None:
        is_slow, opened = self._waited > _SLOW * self._elapsed, self._opened[-_MOST_SAMPLES:]
        self._slow_windows = self._slow_windows + 1 + (self._waited > _SURE) if is_slow else 0
        self._opened, self._elapsed, self._waited = [], 0, 0
        if is_slow and opened:
            _current.paths = None
            self._report(opened)
