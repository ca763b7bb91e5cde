"""What we remember about each PyTorch loader."""

from __future__ import annotations

import functools
import os
import weakref
from contextlib import suppress
from typing import Any

from ...diagnostics.counters import EpochCounters
from ...errors import warn
from ..runner import TorchRunner
from . import report
from .fallback import HookedCollate, Hooking
from .meter import IteratorMeter

_records: dict[int, LoaderRecord] = {}  # by id, since a subclass may not be hashable


def record_of(loader: Any) -> LoaderRecord:
    """Return a loader's record. It is not an attribute, which a pickled loader would keep."""
    if id(loader) not in _records:
        _records[id(loader)] = LoaderRecord(loader)
    return _records[id(loader)]


class LoaderRecord:
    """One loader's warnings and epochs. It does not keep the loader alive."""

    def __init__(self, loader: Any) -> None:
        self.runner: TorchRunner | None = None
        self._name = f"{type(loader).__name__} of {type(loader.dataset).__name__}"
        self._warned: set[str] = set()
        self._why_pytorch: str | None = None
        self._entry: report.Entry | None = None
        self._hooking = Hooking()
        # The callback is C code, so that no Ctrl-C can be lost in it.
        self._loader = weakref.ref(loader, functools.partial(_records.pop, id(loader)))

    def warn_once(self, predicate: str) -> None:
        if predicate not in self._warned:
            self._warned.add(predicate)
            with suppress(UserWarning):  # the script may have turned warnings into errors
                warn(f"shmloader: the {self._name} {predicate}")

    def note_pytorch(self, reason: str) -> None:
        """Warn that the loader runs on PyTorch's iterator, unless that has been said."""
        self._why_pytorch = self._why_pytorch or reason
        self.warn_once(f"runs on PyTorch's own workers, and gains less: {self._why_pytorch}.")
        if entry := self._report_entry():
            entry.why_pytorch = self._why_pytorch

    def note_epoch(self, counters: EpochCounters) -> None:
        if entry := self._report_entry():
            entry.epochs.append(counters)

    def hooked_collate(self, loader: Any) -> HookedCollate:
        """Return the `collate_fn` for one of PyTorch's iterators, which turns the hooks on."""
        entry = self._report_entry()
        meter = IteratorMeter(_parameters_of(loader), entry.epochs.append) if entry else None
        batches = getattr(loader, "batch_sampler", None)
        sampler = getattr(loader, "sampler", None) if batches is None else batches
        return HookedCollate(
            loader.collate_fn,
            self._hooking,
            meter,
            is_batched=batches is not None,
            sampler=None if loader.num_workers else sampler,
        )

    def _report_entry(self) -> report.Entry | None:
        if report.is_wanted() and not (self._entry and self._entry.pid == os.getpid()):
            self._entry, self._hooking = report.add_entry(self._name), Hooking(is_measured=True)
        return self._entry


def _parameters_of(loader: Any) -> dict[str, Any]:
    """Return what the advice must know of a loader on PyTorch's iterator. It can have no cache."""
    return {
        "n_decoders": loader.num_workers,
        "persistent_workers": getattr(loader, "persistent_workers", False),
        "backend": "process",
        "engine": None,
    }
