"""Prefetches for a loader with no feeder: each batch's files are read at once, just before it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ..diagnostics.usage import SlowReads
from ..storage import files, opens
from .planner import Planner

_THREADS = 64
_WINDOW = 200_000_000  # nanoseconds


class InlinePrefetch:
    """Does the work of the feeder and of the decoders' watch in the calling thread."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._opened: list[opens.Opened] = []
        self._watch = opens.OpenWatch(self._opened.extend)
        self._reads = SlowReads()

    @contextmanager
    def loading(self, keys: Sequence[Any]) -> Iterator[None]:
        """Load the batch that has these keys within this block."""
        planner = self._planner
        if self._opened:
            planner.observe(self._opened.copy(), lambda: keys)
            self._opened.clear()
        if planner.may_sweep:
            planner.sweep(pause=nullcontext, check=lambda: None)
        if planner.prefetches and (paths := planner.paths_for(keys)):
            self._pull(paths)
        with self._watch.watching():
            yield

    def _pull(self, paths: list[str]) -> None:
        started = time.monotonic_ns()
        length = files.pull_all(paths, _THREADS)
        self._reads = self._reads.plus(SlowReads(time.monotonic_ns() - started, len(paths), length))
        if self._reads.nanoseconds >= _WINDOW and length:
            self._planner.note_slow_reads(self._reads)
            self._reads = SlowReads()
