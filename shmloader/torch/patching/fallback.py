"""Turns the image hooks on in PyTorch's own iterators, for the loaders that we do not run.

Such an iterator gives its `collate_fn` to its workers. So a `HookedCollate` takes that function's
place, and carries all that the workers need. A patch in PyTorch's fetchers looks for it.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.utils.data import IterableDataset

from ... import interrupts
from ...diagnostics import decodes
from ...diagnostics.counters import EpochCounters
from ...hooks.patches import Function, Patch
from ...hooks.registry import Hooks
from ...prefetch.inline import InlinePrefetch
from ...prefetch.planner import Planner, Subject
from ...storage import opens
from .. import internals
from ..batches.collation import bfloat16_arrays, stacking_in_slot
from ..batches.pool import TensorPool
from ..coverage import keys_used
from .meter import IteratorMeter

# Seconds. Putting the hooks in place would cost a quicker batch more than a few percent.
_QUICK_BATCH = 0.001


class Hooking:
    """Runs one loader's batches with the hooks, except while they are too quick to gain."""

    def __init__(self, *, is_measured: bool = False) -> None:
        self._is_measured = is_measured
        self._hooks, self._is_quick = Hooks(), False

    def fetch(self, fetch: Function, fetcher: Any, keys: Any, owner: HookedCollate | None) -> Any:
        started = time.perf_counter()
        if self._is_quick:
            batch = fetch(fetcher, keys)
            self._is_quick = time.perf_counter() - started < _QUICK_BATCH
            return batch
        decodes.take()
        with self._hooks.installed(), owner.loading(fetcher, keys) if owner else nullcontext():
            batch = self._hooks.call(fetch, fetcher, keys)
        # Both ways give the same batch. A report needs the hooks, which count the images.
        may_skip = not self._is_measured and not decodes.take().native
        self._is_quick = may_skip and time.perf_counter() - started < _QUICK_BATCH
        return batch


class HookedCollate:
    """One iterator's `collate_fn`. The fetcher that has it runs with the image hooks."""

    def __init__(
        self,
        collate_fn: Function,
        hooking: Hooking,
        meter: IteratorMeter | None,
        *,
        is_batched: bool,
        sampler: Any,
    ) -> None:
        """`sampler` is None if there are workers, since only the training process may sweep."""
        self.meter, self._fetches = meter, meter.fetches if meter else None
        self._collate_fn, self._hooking, self._is_batched = collate_fn, hooking, is_batched
        self._pool, self._sampler = TensorPool(), sampler
        self._prefetch: InlinePrefetch | None = None
        self._patches = FetcherPatches.held()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"meter": None, "_prefetch": None}  # a spawned worker needs neither

    def __call__(self, samples: Any) -> Any:
        if self._fetches:
            is_sized = self._is_batched and isinstance(samples, Sized)
            self._fetches.samples = len(samples) if is_sized else 1
        with bfloat16_arrays:
            if not self._pool.is_in_use:
                return self._collate_fn(samples)
            with stacking_in_slot():
                return self._collate_fn(samples)

    def fetch(self, fetch: Function, fetcher: Any, keys: Any) -> Any:
        if not self._fetches:
            return self._hooking.fetch(fetch, fetcher, keys, self)
        with self._fetches.measuring():
            return self._hooking.fetch(fetch, fetcher, keys, self)

    @contextmanager
    def loading(self, fetcher: Any, keys: Any) -> Iterator[None]:
        """Load a batch within this block, with its files prefetched and its memory reused."""
        keys = keys if self._is_batched else [keys]
        if type(keys) is not list or isinstance(fetcher.dataset, IterableDataset):
            keys = []
        if not self._prefetch:
            used = functools.partial(keys_used, self._sampler, fetcher.dataset, len(keys))
            subject = Subject(fetcher.dataset, None, functools.cache(used))
            counters = self.meter.counters if self.meter else EpochCounters(0, {})
            self._prefetch = InlinePrefetch(Planner(subject, counters))
        with self._prefetch.loading(keys), self._pool.filling():
            yield
            opens.loaded(keys)


def timed_next(original: Function) -> Function:
    """Return a `__next__` for PyTorch's iterators that tells their meter how long it took."""

    def next_batch(iterator: Any) -> Any:
        collate_fn = internals.collate_fn_of(iterator)
        if type(collate_fn) is not HookedCollate or not collate_fn.meter:
            return original(iterator)
        with collate_fn.meter.waiting(is_first=internals.is_at_start(iterator)):
            return original(iterator)

    return next_batch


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
            return collate_fn.fetch(original, fetcher, keys)
        if (patches := owner()) and patches.default:
            return patches.default.fetch(original, fetcher, keys, owner=None)
        return original(fetcher, keys)

    return fetch
