"""`make bench-routes`: `shmloader run` against PyTorch, for each way in which it runs a loader."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

from shmloader import system

from ..jobs import JOBS, SAMPLE_FOLDER, source_of, stage
from . import workloads

WORKERS = max(2, system.cpu_share())  # with one, `in_order=False` needs no fallback


def cases(root: Path, scratch: Path) -> dict[str, workloads.Script]:
    images, options = workloads.csv(root, scratch)
    options |= {"num_workers": WORKERS, "persistent_workers": True}
    table = data.TensorDataset(torch.zeros(9600, 20), torch.zeros(9600))
    short, workers = data.Subset(table, range(64)), {"batch_size": 32, "num_workers": WORKERS}
    return {
        "csv, forked workers": (images, options | {"multiprocessing_context": "fork"}),
        "csv, spawned workers": (images, options | {"multiprocessing_context": "spawn"}),
        "csv, PyTorch's own workers": (images, options | {"in_order": False}),
        "TensorDataset, no workers, batches of 1": (table, {"batch_size": 1}),
        "TensorDataset, no workers, batches of 32": (table, {"batch_size": 32}),
        "TensorDataset, no workers, batches of 256": (table, {"batch_size": 256}),
        "TensorDataset, new workers for each epoch of 300 batches": (table, workers),
        "TensorDataset, new workers for each epoch of 2 batches": (short, workers),
    }


def epochs_per_second(script: workloads.Script, *, installed: bool, seconds: float) -> float:
    """Load one epoch, and then time whole epochs until `seconds` have passed."""
    import shmloader.torch

    if installed:
        shmloader.torch.install()
    loader: Any = data.DataLoader(script[0], **script[1])
    sum(1 for _ in loader)
    epochs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not epochs:
        sum(1 for _ in loader)
        epochs += 1
    del loader
    shmloader.torch.uninstall()
    return epochs / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images to use")
    parser.add_argument("--limit", type=int, default=500 * WORKERS, help="files in an epoch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="the least time for a trial")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "shmloader: .* PyTorch's own workers")
    with tempfile.TemporaryDirectory() as scratch:
        source, root = source_of("jpeg", arguments.data, SAMPLE_FOLDER), Path(scratch, "images")
        print(stage(source, JOBS["jpeg"], root, arguments.limit))
        for name, script in cases(root, Path(scratch)).items():
            ratios = []
            for number in range(arguments.rounds):
                speeds = {
                    each: epochs_per_second(script, installed=each, seconds=arguments.seconds)
                    for each in ((False, True) if number % 2 else (True, False))
                }
                ratios.append(speeds[True] / speeds[False])
            low, middle, high = min(ratios), statistics.median(ratios), max(ratios)
            print(f"| {name} | {middle:.2f} ({low:.2f}-{high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()
