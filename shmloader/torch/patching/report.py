"""The report of what each loader has gained. It is made from the counters behind `stats()`."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import textwrap
from collections import Counter

import torch

from ... import environment
from ...diagnostics import advice, timing
from ...diagnostics.counters import EpochCounters
from ...stats import Stats

_CALLS_SHOWN = 3
_LEAST_SHARE = 0.05  # of the CPU time, for a call to be shown
_WIDTH = 100

_NOT_MEASURED = (
    "shmloader report: nothing has been measured. Call shmloader.torch.install(report=True) before "
    "the loop, or start the script with `shmloader run --report`."
)
_NO_LOADER = "shmloader report: no loader has started an epoch in this process yet."


class Entry:
    """One loader's work in one process. It outlives the loader."""

    def __init__(self, name: str) -> None:
        self.name, self.pid, self.title = name, os.getpid(), _title()
        self.epochs: list[EpochCounters] = []
        self.why_pytorch: str | None = None

    def lines(self) -> list[str]:
        epochs = [each.stats(errors=0, wording=advice.FOR_SCRIPTS) for each in self.epochs]
        batches, samples = sum(each.batches for each in epochs), sum(each.images for each in epochs)
        details = [f"ran on PyTorch's own workers: {self.why_pytorch}"] if self.why_pytorch else []
        details.append(self._native_share())
        if on_gpu := sum(each.gpu_share * each.images for each in epochs):
            details.append(f"decoded on the GPU: {on_gpu / samples:.0%} of the samples")
        if hits := sum(each.cache_hits for each in epochs):
            details.append(f"from the cache: {hits} samples")
        details += [*_full_decodes(epochs), *_slow_storage(epochs)]
        if batches:
            # The latest whole epoch has a warm cache, and is not a look at one batch.
            typical = max(reversed(epochs), key=lambda each: each.batches)
            details += [_waiting(epochs), *_slowest_calls(typical)]
            details += _wrapped(f"try next: {typical.advice}")
        counts = f"epochs {len(epochs)}, batches {batches}, samples {samples}"
        return [f"{self.name}: {counts}", *(f"  {line}" for line in details)]

    def _native_share(self) -> str:
        counts = [each.decodes() for each in self.epochs]
        native = sum(native for native, _ in counts)
        if decoded := sum(map(sum, counts)):
            return f"decoded natively: {native / decoded:.0%} of {decoded} images"
        return "decoded natively: no image was seen being decoded"


def _full_decodes(epochs: list[Stats]) -> list[str]:
    calls: Counter[str] = Counter()
    for epoch in epochs:
        calls.update(epoch.full_decodes)
    most = ", ".join(f"{call} ({count})" for call, count in calls.most_common(_CALLS_SHOWN))
    return [f"full decodes were forced by: {most}"] if most else []


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _slow_storage(epochs: list[Stats]) -> list[str]:
    """The other lines describe a late epoch, but storage is mostly slow in the first."""
    cold = [each for each in epochs if each.bottleneck == "storage" or each._storage_lines()]
    if not cold:
        return []
    lines = cold[0]._storage_lines()
    if limited := sum(each.bottleneck == "storage" for each in cold):
        lines.insert(0, f"storage was the limit in {limited} of {len(epochs)} epochs")
    if cold[0].paths_learnt is False and epochs[-1].advice != cold[0].advice:
        lines += _wrapped(advice.path_of_advice(advice.FOR_SCRIPTS))
    return lines


def _waiting(epochs: list[Stats]) -> str:
    waited = sum(each.consumer.blocked_getting for each in epochs)
    seconds = sum(each.seconds for each in epochs)
    share = waited / seconds
    return f"waited for data: {share:.0%} of the loop's time ({waited:.1f} s of {seconds:.1f} s)"


def _slowest_calls(epoch: Stats) -> list[str]:
    """Return lines for the parts of the work that the native engine has left to other code."""
    times = {part: time.cpu for part, time in epoch.step_times.items()}
    total = sum(times.values()) or 1.0
    times.pop(timing.PLAN, None)
    decoding = times.pop(timing.DECODING, 0.0)
    if epoch.native_share is not None and epoch.native_share < 0.5:
        times["decoding by the script's own library"] = decoding
    times["other code in the dataset and collate_fn"] = times.pop(timing.OTHER, 0.0)
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:_CALLS_SHOWN]
    lines = [
        f"  {1e3 * times[part]:.2f} ms ({times[part] / total:.0%}): {part}"
        for part in slowest
        if times[part] >= _LEAST_SHARE * total
    ]
    title = "slowest calls outside native decoding and resizing, in CPU time for one sample:"
    return [title, *lines] if lines else []


class _Text(str):
    """A notebook shows it as `print` would."""

    def __repr__(self) -> str:
        return str(self)


_entries: list[Entry] = []
os.register_at_fork(after_in_child=_entries.clear)


def report() -> str:
    """Return what each loader of this process has gained so far, and what to try next.

    The text says how much of the loop's time it waited for data, what share of the images was
    decoded natively, and which other calls are the slowest. Loaders are measured only after
    `install(report=True)`, or under `shmloader run --report`.

    Raises:
        Nothing. If no loader has been measured, the text says so.

    Example:
        >>> import shmloader.torch, torch
        >>> shmloader.torch.install(report=True)
        >>> batches = list(torch.utils.data.DataLoader([1, 2, 3], batch_size=2))
        >>> "waited for data" in shmloader.torch.report()
        True
        >>> shmloader.torch.uninstall()
    """
    if not _entries:
        return _Text(_NO_LOADER if is_wanted() else _NOT_MEASURED)
    lines = [line for entry in _entries for line in entry.lines()]
    return _Text("\n  ".join([f"{_entries[0].title}:", *lines]))


def is_wanted() -> bool:
    """`--report` has a variable of its own, so that a script's own `install()` does not undo it."""
    options = environment.settings().get("options", {})
    return bool(os.environ.get(environment.REPORT) or options.get("report"))


def add_entry(name: str) -> Entry:
    """Return a new entry of this process's report."""
    if not _entries:
        # Unlike atexit, this also runs in a rank that multiprocessing ends with os._exit.
        multiprocessing.util.Finalize(None, _print, exitpriority=0)
    _entries.append(Entry(name))
    return _entries[-1]


def _title() -> str:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if joined else os.environ.get("RANK")
    return "shmloader report" if rank is None else f"shmloader report for rank {rank}"


def _print() -> None:
    if is_wanted():
        sys.stderr.write(f"{report()}\n")  # one write, as ranks share stderr
        sys.stderr.flush()
