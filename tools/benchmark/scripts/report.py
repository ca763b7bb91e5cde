"""The Markdown and the chart. Both are made from the JSON alone."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from .. import plots
from ..harness import Runs
from ..tables import SPEED, median, ratio, ratios, spread, table, values
from . import DROP_IN, EXACT, PYTORCH, WORKLOADS

_MODES = DROP_IN, EXACT
_KINDS = PYTORCH, *_MODES

Results = dict[str, dict[str, Runs]]  # by workload, and then by loader


def write(figures: dict[str, Any], stem: Path) -> str:
    """Write the chart and the Markdown, and return the Markdown."""
    results: Results = {name: each["runs"] for name, each in figures["workloads"].items()}
    chart = Path(f"{stem}.png")
    _draw(results, figures["workers"], figures["rounds"], chart)
    files = [[name, each["files"]] for name, each in figures["workloads"].items()]
    parts = [
        "# Training scripts",
        f"{figures['machine']}, {figures['libraries']}. Every loader has {figures['workers']} "
        f"persistent workers. Median (range) of {figures['rounds']} alternating rounds; "
        "docs/performance.md has the method.",
        f"![Speed against PyTorch's loader]({chart.name})",
        "## Speed and memory against PyTorch's loader",
        _summary(results),
        '"PSS + unmapped" adds the shared memory that is allocated but that no process has mapped, '
        "such as the batches that wait in PyTorch's queue.",
        "## Each loader",
        _details(results),
        "## Files in an epoch",
        table(["", "Files"], files),
    ]
    if cache := figures.get("cache"):
        parts.insert(2, f"**The drop-in runs from a warm cache of {cache}.**")
    if figures["failed"]:
        parts.insert(2, f"**These failed, and are left out: {', '.join(figures['failed'])}.**")
    Path(f"{stem}.md").write_text(text := "\n\n".join(parts) + "\n", encoding="utf-8")
    return text


def headline(runs: dict[str, Runs]) -> str:
    return "; ".join(f"{mode} {ratio(runs[mode], runs[PYTORCH])}x" for mode in _MODES)


def _label(name: str) -> str:
    return name if WORKLOADS[name].in_mean else f"{name} (not in the mean)"


def _in_mean(results: Results) -> Results:
    return {name: runs for name, runs in results.items() if WORKLOADS[name].in_mean}


def _geometric_mean(results: Results, mode: str, key: str = SPEED) -> float:
    """The geometric mean of the workloads' median ratios."""
    each = (ratios(runs[mode], runs[PYTORCH], key) for runs in results.values())
    return statistics.geometric_mean(map(statistics.median, each))


def _summary(results: Results) -> str:
    columns = [(mode, key) for key in (SPEED, "peak_pss_mb", "peak_memory_mb") for mode in _MODES]

    def row(label: str, runs: dict[str, Runs]) -> list[str]:
        return [label, *(ratio(runs[mode], runs[PYTORCH], key) for mode, key in columns)]

    counted = _in_mean(results)
    rows = [row(name, runs) for name, runs in counted.items()]
    if counted:
        rows.append(["Geometric mean", *(f"{_geometric_mean(counted, *c):.2f}" for c in columns)])
    rows += [row(_label(name), runs) for name, runs in results.items() if name not in counted]
    titles = "Speed", "Peak PSS", "PSS + unmapped"
    return table(["", *(title + mode for title in titles for mode in ("", ", exact"))], rows)


def _details(results: Results) -> str:
    rows = [
        [
            *(name, kind, spread(values(runs[kind], SPEED), 0)),
            spread(values(runs[kind], "cpu_ms_per_image"), 2),
            spread(values(runs[kind], "peak_pss_mb"), 0),
            spread(values(runs[kind], "peak_memory_mb"), 0),
            "" if kind == PYTORCH else _share(runs[kind], "native_share"),
            "" if kind == PYTORCH else _share(runs[kind], "cached_share"),
        ]
        for name, runs in results.items()
        for kind in _KINDS
    ]
    header = ["", "Loader", "Images/s", "CPU ms/image", "Peak PSS MB", "PSS + unmapped MB"]
    return table([*header, "Decoded natively", "From the cache"], rows)


def _share(runs: Runs, key: str) -> str:
    return f"{median(runs, key):.0%}" if key in runs[0] and values(runs, key) else "none"


def _draw(results: Results, workers: int, rounds: int, path: Path) -> None:
    def gains(name: str, mode: str) -> list[float]:
        return ratios(results[name][mode], results[name][PYTORCH])

    def legend(mode: str) -> str:
        counted = _in_mean(results)
        return f"{mode} (geometric mean {_geometric_mean(counted, mode):.2f}x)" if counted else mode

    names = sorted(results, key=lambda name: -statistics.median(gains(name, EXACT)))
    series = {
        legend(mode): {
            f"{_label(name)}\n{WORKLOADS[name].summary}": gains(name, mode) for name in names
        }
        for mode in (EXACT, DROP_IN)
    }
    label = f"Speed against PyTorch, {workers} workers (median, range of {rounds} rounds)"
    plots.gains(
        series, "shmloader's speed on training pipelines with unchanged datasets", label, path
    )
