"""What `shmloader run --report` prints when a process ends."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
from collections import Counter

import torch

from ... import startup
from ...diagnostics.counters import EpochCounters

_CALLS_SHOWN = 3


class Entry:
    """One loader's work in one process. It outlives the loader."""

    def __init__(self, name: str) -> None:
        self.name, self.pid = name, os.getpid()
        self.epochs: list[EpochCounters] = []
        self.why_pytorch: str | None = None

    def lines(self) -> list[str]:
        if not self.epochs:
            return [f"{self.name}: ran on PyTorch's own workers: {self.why_pytorch}"]
        stats = [epoch.stats(errors=0) for epoch in self.epochs]
        samples, batches = sum(s.images for s in stats), sum(s.batches for s in stats)
        lines = [f"{self.name}: epochs {len(stats)}, batches {batches}, samples {samples}"]
        native, pillow = map(sum, zip(*(epoch.decodes() for epoch in self.epochs), strict=True))
        if decoded := native + pillow:
            lines.append(f"  decoded natively: {native / decoded:.0%} of {decoded} images")
        else:
            lines.append("  decoded natively: no image was seen being decoded")
        if hits := sum(each.cache_hits for each in stats):
            lines.append(f"  from the cache: {hits} samples")
        calls = sum((Counter(each.full_decodes) for each in stats), Counter[str]())
        if most := [f"{call} ({count})" for call, count in calls.most_common(_CALLS_SHOWN)]:
            lines.append(f"  full decodes were forced by: {', '.join(most)}")
        return lines


_entries: list[Entry] = []
os.register_at_fork(after_in_child=_entries.clear)


def is_wanted() -> bool:
    return bool(os.environ.get(startup.REPORT))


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
