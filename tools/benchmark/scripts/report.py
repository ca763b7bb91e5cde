"""The Markdown and the chart. Both are made from the JSON alone."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from .. import plots
from ..harness import Runs
from ..tables import SPEED, median, ratio, ratios, spread, table, values
from . import DROP_IN, PYTORCH, ROUTES, WORKLOADS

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
        "persistent workers, except in no_workers. "
        f"Median (range) of {figures['rounds']} alternating rounds; "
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
        parts.insert(2, f"**shmloader runs from a warm cache of {cache}.**")
    if figures["failed"]:
        parts.insert(2, f"**These failed, and are left out: {', '.join(figures['failed'])}.**")
    Path(f"{stem}.md").write_text(text := "\n\n".join(parts) + "\n", encoding="utf-8")
    return text


def headline(runs: dict[str, Runs]) -> str:
    return "; ".join(f"{route} {ratio(runs[route], runs[PYTORCH])}x" for route in _routes(runs))


def _routes(runs: dict[str, Runs]) -> list[str]:
    return [route for route in ROUTES.values() if route in runs]


def _geometric_mean(results: Results, route: str, key: str = SPEED) -> float:
    """The geometric mean of the workloads' median ratios."""
    each = (ratios(runs[route], runs[PYTORCH], key) for runs in results.values())
    return statistics.geometric_mean(map(statistics.median, each))


def _summary(results: Results) -> str:
    titles = {SPEED: "Speed", "peak_pss_mb": "Peak PSS", "peak_memory_mb": "PSS + unmapped"}
    routes = _routes(next(iter(results.values())))
    columns = [(route, key) for key in titles for route in routes]
    rows = [
        [name, *(ratio(runs[route], runs[PYTORCH], key) for route, key in columns)]
        for name, runs in results.items()
    ]
    rows.append(["Geometric mean", *(f"{_geometric_mean(results, *each):.2f}" for each in columns)])
    return table(["", *(f"{titles[key]}, {route}" for route, key in columns)], rows)


def _details(results: Results) -> str:
    rows = [
        [
            *(name, kind, spread(values(runs[kind], SPEED), 0)),
            spread(values(runs[kind], "cpu_ms_per_image"), 2),
            spread(values(runs[kind], "peak_pss_mb"), 0),
            spread(values(runs[kind], "peak_memory_mb"), 0),
            _share(runs[kind], "native_share") if kind == DROP_IN else "",
            _share(runs[kind], "cached_share") if kind == DROP_IN else "",
        ]
        for name, runs in results.items()
        for kind in (PYTORCH, *_routes(runs))
    ]
    header = ["", "Loader", "Images/s", "CPU ms/image", "Peak PSS MB", "PSS + unmapped MB"]
    return table([*header, "Decoded natively", "From the cache"], rows)


def _share(runs: Runs, key: str) -> str:
    return f"{median(runs, key):.0%}" if key in runs[0] and values(runs, key) else "none"


def _draw(results: Results, workers: int, rounds: int, path: Path) -> None:
    def gains(name: str, route: str) -> list[float]:
        return ratios(results[name][route], results[name][PYTORCH])

    def legend(route: str) -> str:
        return f"{route} (geometric mean {_geometric_mean(results, route):.2f}x)"

    routes = _routes(next(iter(results.values())))
    names = sorted(results, key=lambda name: -statistics.median(gains(name, routes[0])))
    series = {
        legend(route): {f"{name}\n{WORKLOADS[name].summary}": gains(name, route) for name in names}
        for route in routes
    }
    label = f"Speed against PyTorch, {workers} workers (median, range of {rounds} rounds)"
    plots.gains(
        series, "shmloader's speed on training pipelines with unchanged datasets", label, path
    )
