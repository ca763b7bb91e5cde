"""Runs trials in turn, and sums them up as median and range."""

from __future__ import annotations

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shmloader import system

from .trial import Trial

REPO = Path(__file__).parent.parent.parent

Runs = list[dict[str, Any]]


def run_trial(trial: Trial) -> dict[str, Any]:
    command = [sys.executable, "-m", f"{__package__}.trial", json.dumps(trial)]
    # Some machines pin these for old builds of OpenBLAS, which slows a current NumPy.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    done = subprocess.run(command, cwd=REPO, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{trial.factory} failed:\n{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def alternate(trials: dict[str, Trial], rounds: int) -> dict[str, Runs]:
    """Each round runs every trial once, so that a slow spell of the machine hits them all."""
    results: dict[str, Runs] = {name: [] for name in trials}
    order = [name for turn in range(rounds) for name in list(trials)[:: -1 if turn % 2 else 1]]
    for name in tqdm(order, unit="run", leave=False, disable=None):
        results[name].append(run_trial(trials[name]))
    return results


def median(runs: Runs, key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def spread(values: Iterable[float], digits: int) -> str:
    ordered = sorted(values)
    middle, low, high = statistics.median(ordered), ordered[0], ordered[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(runs: Runs, baseline: Runs) -> list[float]:
    """Speed against the baseline's in the same round."""
    key = "images_per_second"
    return [ours[key] / theirs[key] for ours, theirs in zip(runs, baseline, strict=True)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return (
        f"{system.cpu_share()} cores of {models[0] if models else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, NumPy {version('numpy')}, "
        f"Pillow {version('pillow')}"
    )
