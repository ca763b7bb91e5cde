"""What we remember about each PyTorch loader."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

from ...diagnostics.counters import EpochCounters
from ...errors import warn
from ..runner import TorchRunner
from . import report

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
        # The callback is C code, so that no Ctrl-C can be lost in it.
        self._loader = weakref.ref(loader, functools.partial(_records.pop, id(loader)))

    def warn_once(self, predicate: str) -> None:
        if predicate not in self._warned:
            self._warned.add(predicate)
            warn(f"shmloader: the {self._name} {predicate}")

    def note_pytorch(self, reason: str) -> None:
        """Warn that the loader runs on PyTorch's iterator, unless that has been said."""
        self._why_pytorch = self._why_pytorch or reason
        self.warn_once(f"runs on PyTorch's own workers and is no faster: {self._why_pytorch}.")
        if entry := self._report_entry():
            entry.why_pytorch = self._why_pytorch

    def note_epoch(self, counters: EpochCounters) -> None:
        if entry := self._report_entry():
            entry.epochs.append(counters)

    def _report_entry(self) -> report.Entry | None:
        if report.is_wanted() and not (self._entry and self._entry.pid == os.getpid()):
            self._entry = report.add_entry(self._name)
        return self._entry
