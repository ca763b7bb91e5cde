"""Results as Markdown: medians with their ranges."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shmloader import system

from .harness import Runs

SPEED = "images_per_second"
_COLUMNS = {
    "Total s": ("seconds", 1),
    "CPU ms/image": ("cpu_ms_per_image", 2),
    "First batch s": ("first_batch_seconds", 2),
    "Peak PSS MB": ("peak_pss_mb", 0),
}


def values(runs: Runs, key: str) -> list[float]:
    return [run[key] for run in runs if run[key] is not None]


def median(runs: Runs, key: str) -> float:
    return statistics.median(values(runs, key))


def spread(numbers: Iterable[float], digits: int) -> str:
    if not (ordered := sorted(numbers)):
        return "not measured"
    middle, low, high = statistics.median(ordered), ordered[0], ordered[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(runs: Runs, baseline: Runs, key: str = SPEED) -> list[float]:
    """Each run against the baseline's in the same round."""
    return [a[key] / b[key] for a, b in zip(runs, baseline, strict=True)]


def ratio(runs: Runs, baseline: Runs, key: str = SPEED) -> str:
    return spread(ratios(runs, baseline, key), 2)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def comparison(results: dict[str, Runs], baseline: str, *more: tuple[str, dict[str, str]]) -> str:
    """`more` has further columns, each as its heading and its cell for each row's name."""
    rows = [
        [name, spread(values(runs, SPEED), 0), ratio(runs, results[baseline])]
        + [spread(values(runs, key), digits) for key, digits in _COLUMNS.values()]
        + [cells[name] for _, cells in more]
        for name, runs in results.items()
    ]
    return table(["", "Images/s", f"x {baseline}", *_COLUMNS, *dict(more)], rows)


def pipeline_state(cases: dict[str, Runs]) -> str:
    """`stats()` of the last epoch, from the run of median speed."""
    rows = []
    for name, runs in cases.items():
        stats = sorted(runs, key=lambda run: run[SPEED])[len(runs) // 2]["stats"]
        stages = [_shares(stats[stage]) for stage in ("readers", "decoders", "consumer")]
        rings = [_occupancy(stats[ring]) for ring in ("read_ring", "batch_ring")]
        rows.append([name, *stages, *rings, stats["bottleneck"]])
    header = ["", "Readers", "Decoders", "Consumer", "Read ring", "Batch ring", "Bottleneck"]
    legend = "Stages: % of time busy / blocked getting / blocked putting. Rings: slots in use."
    return f"{legend}\n\n{table(header, rows)}"


def _shares(stage: dict[str, Any]) -> str:
    times = [stage[key] for key in ("busy", "blocked_getting", "blocked_putting")]
    shares = " / ".join(f"{100 * time / (sum(times) or 1):.0f}" for time in times)
    return f"{stage['workers']}: {shares}"


def _occupancy(ring: dict[str, Any]) -> str:
    size = f"{ring['slots']} x {ring['slot_bytes'] / 1e6:.1f} MB"
    return f"mean {ring['mean_occupancy']:.1f}, peak {ring['peak_occupancy']} of {size}"


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return (
        f"{system.cpu_share()} cores of {models[0] if models else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, NumPy {version('numpy')}, "
        f"Pillow {version('pillow')}"
    )
