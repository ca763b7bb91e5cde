"""What `shmloader run --report` prints when a process ends."""

from __future__ import annotations

import functools
import multiprocessing.util
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from ... import environment
from ...diagnostics.counters import EpochCounters

_CALLS_SHOWN = 3


class Totals(NamedTuple):
    """What some epochs have loaded."""

    epochs: int
    batches: int
    samples: int
    native: int
    pillow: int
    cache_hits: int
    full_decodes: Counter[str]

    @classmethod
    def of(cls, epoch: EpochCounters) -> Totals:
        stats, (native, pillow) = epoch.stats(errors=0), epoch.decodes()
        calls = Counter(stats.full_decodes)
        return cls(1, stats.batches, stats.images, native, pillow, stats.cache_hits, calls)

    def plus(self, other: Totals) -> Totals:
        return Totals._make(map(operator.add, self, other))


class Entry:
    """One loader's work in one process. It outlives the loader."""

    def __init__(self, name: str) -> None:
        self.name, self.pid = name, os.getpid()
        self.parts: list[Callable[[], Totals]] = []  # each is called at exit
        self.why_pytorch: str | None = None

    def lines(self) -> list[str]:
        nothing = Totals(0, 0, 0, 0, 0, 0, Counter())
        total = functools.reduce(Totals.plus, (part() for part in self.parts), nothing)
        counts = f"epochs {total.epochs}, batches {total.batches}, samples {total.samples}"
        lines = [f"{self.name}: {counts}"]
        if self.why_pytorch:
            lines.append(f"  ran on PyTorch's own workers: {self.why_pytorch}")
        if decoded := total.native + total.pillow:
            lines.append(f"  decoded natively: {total.native / decoded:.0%} of {decoded} images")
        else:
            lines.append("  decoded natively: no image was seen being decoded")
        if total.cache_hits:
            lines.append(f"  from the cache: {total.cache_hits} samples")
        if calls := total.full_decodes.most_common(_CALLS_SHOWN):
            most = ", ".join(f"{call} ({count})" for call, count in calls)
            lines.append(f"  full decodes were forced by: {most}")
        return lines


_entries: list[Entry] = []
os.register_at_fork(after_in_child=_entries.clear)


def is_wanted() -> bool:
    return bool(os.environ.get(environment.REPORT))


def add_entry(name: str) -> Entry:
    """Return a new entry of this process's report."""
    if not _entries:
        # Unlike atexit, this also runs in a rank that multiprocessing ends with os._exit.
        multiprocessing.util.Finalize(None, _print, (_title(),), exitpriority=0)
    _entries.append(Entry(name))
    return _entries[-1]


def _title() -> str:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if joined else os.environ.get("RANK")
    return "shmloader report" if rank is None else f"shmloader report for rank {rank}"


def _print(title: str) -> None:
    lines = [line for entry in _entries for line in entry.lines()]
    sys.stderr.write("\n  ".join([f"{title}:", *lines]) + "\n")  # one write, as ranks share stderr
    sys.stderr.flush()
