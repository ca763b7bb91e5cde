"""Turns the image hooks on in PyTorch's own iterators, for the loaders that we do not run.

Such an iterator gives its `collate_fn` to its workers. So a `HookedCollate` takes that function's
place, and carries all that the workers need. A patch in PyTorch's fetchers looks for it.
"""

from __future__ import annotations

import functools
import multiprocessing
import time
import weakref
from collections import Counter
from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils import data

from ... import interrupts
from ...diagnostics import decodes
from ...hooks.patches import Function, Patch
from ...hooks.registry import Hooks
from .. import internals
from ..batches.collation import bfloat16_arrays
from .report import Totals

# Seconds. Putting the hooks in place would cost a quicker batch more than a few percent.
_QUICK_BATCH = 0.001


class FetchCounts:
    """What one loader's fetchers have loaded, in any process."""

    def __init__(self, workers: int) -> None:
        self.epochs = 0
        self._workers = max(1, workers)
        self._shared = multiprocessing.RawArray("q", 4 * self._workers)
        self._full_decodes: Counter[str] = Counter()  # of this process only

    def add(self, batches: int, samples: int, counts: decodes.Decodes) -> None:
        worker = info.id % self._workers if (info := data.get_worker_info()) else 0
        self._rows()[worker] += batches, samples, counts.native, counts.pillow
        self._full_decodes.update(counts.full)

    def totals(self) -> Totals:
        batches, samples, native, pillow = self._rows().sum(axis=0).tolist()
        return Totals(self.epochs, batches, samples, native, pillow, 0, self._full_decodes)

    def _rows(self) -> Any:
        return np.frombuffer(self._shared, np.int64).reshape(self._workers, 4)


class Hooking:
    """Runs one loader's batches with the hooks, except while they are too quick to gain."""

    def __init__(self, counts: FetchCounts | None = None) -> None:
        self.counts = counts
        self._hooks, self._is_quick = Hooks(), False

    def fetch(self, fetch: Function, fetcher: Any, keys: Any) -> Any:
        started = time.perf_counter()
        if self._is_quick:
            batch = fetch(fetcher, keys)
            self._is_quick = time.perf_counter() - started < _QUICK_BATCH
            return batch
        decodes.take()
        with self._hooks.installed():
            batch = self._hooks.call(fetch, fetcher, keys)
        # Both ways give the same batch. A report needs the hooks, which count the images.
        may_skip = not self.counts and not decodes.take().native
        self._is_quick = may_skip and time.perf_counter() - started < _QUICK_BATCH
        return batch


class HookedCollate:
    """A loader's `collate_fn`. The fetcher that has it runs with the image hooks."""

    def __init__(self, collate_fn: Function, hooking: Hooking, *, is_batched: bool) -> None:
        self.hooking = hooking
        self._collate_fn, self._is_batched = collate_fn, is_batched
        self._patches = FetcherPatches.held()

    def __call__(self, samples: Any) -> Any:
        count = len(samples) if self._is_batched and isinstance(samples, Sized) else 1
        with bfloat16_arrays:
            batch = self._collate_fn(samples)
        if counts := self.hooking.counts:
            counts.add(1, count, decodes.take())
        return batch


class FetcherPatches:
    """The patches in PyTorch's fetchers. They stay for as long as anything refers to this."""

    _current: weakref.ref[FetcherPatches] | None = None

    def __init__(self) -> None:
        self.default: Hooking | None = None  # for a fetcher that has no HookedCollate
        this = FetcherPatches._current = weakref.ref(self)
        patches = internals.patch_fetching(functools.partial(_fetch_hook, this))
        self._finalizer = interrupts.Finalizer(
            self, functools.partial(_undo, patches), at_exit=False
        )

    @classmethod
    def held(cls) -> FetcherPatches:
        return (cls._current and cls._current()) or cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return FetcherPatches.held, ()  # a spawned worker patches its own torch

    def undo(self) -> None:
        """Remove them now. Epochs that have begun go on without the hooks."""
        FetcherPatches._current = None
        self._finalizer.run()


def _undo(patches: list[Patch]) -> None:
    for patch in patches:
        patch.undo()


def _fetch_hook(owner: weakref.ref[FetcherPatches], original: Function) -> Function:
    def fetch(fetcher: Any, keys: Any) -> Any:
        if type(collate_fn := getattr(fetcher, "collate_fn", None)) is HookedCollate:
            return collate_fn.hooking.fetch(original, fetcher, keys)
        if (patches := owner()) and patches.default:
            return patches.default.fetch(original, fetcher, keys)
        return original(fetcher, keys)

    return fetch
