"""Measures loading and training on a GPU, with one run of each row."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import harness
from ..jobs import JOBS, REPO, SAMPLE_FOLDER, source_of, stage

_RENDERERS = ("cpu", "gpu", "auto")


class Row(NamedTuple):
    name: str
    cores: int
    call: tuple[Any, ...]  # a function of trial.py, and its arguments
    render: str | None = None  # with this, the trial runs under `shmloader run`


def rows(device: str) -> Iterator[Row]:
    pinned = {"pin_memory": device == "cuda"}
    yield Row("Loading: PyTorch, pin_memory", 16, ("load", "pytorch", pinned))
    yield Row("Loading: drop-in, pin_memory", 16, ("load", "drop-in", pinned))
    for cores, render in (16, "cpu"), (16, "gpu"), (4, "gpu"):
        options = {"device": device, "render": render}
        yield Row(f"Loading: drop-in, render={render}", cores, ("load", "drop-in", options))
    if device == "cuda":
        yield Row("Decoding alone: torchvision's nvJPEG", 16, ("nvjpeg",))
    if device == "cuda" and importlib.util.find_spec("nvidia") and _has_dali():
        yield Row("Loading: DALI", 16, ("dali",))
    for model, cores in ("resnet18", 8), ("resnet50", 4):
        yield Row(f"{model}: no loader", cores, ("train", model, False))
        yield Row(f"{model}: python", cores, ("train", model, True))
        for render in _RENDERERS:
            yield Row(f"{model}: run, render={render}", cores, ("train", model, True), render)
    for render in ("cpu", "auto"):
        yield Row(f"resnet50: run, render={render}", 16, ("train", "resnet50", True), render)


def _has_dali() -> bool:
    return importlib.util.find_spec("nvidia.dali") is not None


def run(row: Row, root: Path, given: argparse.Namespace) -> tuple[int, Any]:
    """Return the number of cores that a row really had, and its result or None."""
    cpus = sorted(os.sched_getaffinity(0))[: row.cores]
    # "auto" must first notice the wait, and load the kernels.
    warm_up = given.warm_up * (4 if row.render == "auto" and row.call[0] == "train" else 1)
    setting = str(root), given.device, given.batch_size, len(cpus), given.seconds, warm_up
    launcher = ["shmloader", "run", "--device", given.device, "--render", str(row.render), "-m"]
    request = json.dumps([row.call[0], setting, *row.call[1:]])
    done = subprocess.run(
        [sys.executable, "-m", *(launcher if row.render else []), f"{__package__}.trial", request],
        cwd=REPO,
        env=harness.environment() | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},  # for determinism
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        stdout=subprocess.PIPE,
    )
    return len(cpus), None if done.returncode else json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.gpu", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of images to use")
    add("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    add("--limit", type=int, default=4096, help="files")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs TRITON_INTERPRET=1")
    add("--batch-size", type=int, default=256)
    add("--seconds", type=float, default=3, help="the time for which a row is measured")
    add("--warm-up", type=int, default=40, help="batches before that")
    add("--only", default="", help="run the rows whose names contain this")
    given = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        source, root = source_of("jpeg", given.data, given.samples), Path(scratch, "images")
        print(f"{stage(source, JOBS['jpeg'], root, given.limit)}.\n\n| | Cores | Images/s |")
        print("|---|---|---|")
        for row in (row for row in rows(given.device) if given.only in row.name):
            cores, speed = run(row, root, given)
            failed += [row.name] * (speed is None)
            print(f"| {row.name} | {cores} | {speed or 0:,.0f} |", flush=True)
        if given.only in (name := "weights"):
            found = {run(Row(name, 4, (name,), each), root, given)[1] for each in (None, "gpu")}
            failed += [name] * (len(found) > 1 or None in found)
            print(f"\nDeterministic training ends with the same weights: {name not in failed}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
