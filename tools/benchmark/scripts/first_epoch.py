"""Part of `make bench-cold`: the first epoch of unedited scripts, behind a slow FUSE mount."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from .. import harness, mounts
from ..jobs import JOBS, REPO, SAMPLE_FOLDER, source_of, stage
from ..tables import ratios, spread, table, values
from . import DROP_IN, PYTORCH, RUN, WORKLOADS

CORE = "Core loader"
ROUTES = {"run": RUN, "drop-in": DROP_IN, "core": CORE}
_FOLDER = "folder"  # a stock ImageFolder, which the core loader has too
_USUAL = ["csv", "landmarks", _FOLDER]
_BYTES = "MB read"


def trial(name: str, kind: str, root: str, epochs: int) -> dict[str, float]:
    """Time the first epoch from before the loader is made, and then any later ones."""
    import torch
    from torchvision.datasets import ImageFolder

    from . import trials, workloads

    torch.set_num_threads(1)
    if kind != PYTORCH:
        import shmloader.torch
    with tempfile.TemporaryDirectory() as scratch:
        if name == _FOLDER:
            dataset = ImageFolder(root, workloads.classic_steps())
            options: dict[str, Any] = {"batch_size": 32, "shuffle": True}
        else:
            dataset, options = getattr(workloads, name)(Path(root), Path(scratch))
        times, loader = [time.perf_counter()], None
        if kind == CORE:
            from ..ours import steps

            own = shmloader.ImageFolder(root, steps(JOBS["jpeg"]))
            loader = shmloader.DataLoader(own, n_decoders=2, persistent_workers=True, **options)
        else:
            loader = trials.make_loader(kind, dataset, None, **{"num_workers": 2} | options)
        for _ in range(epochs):
            assert sum(map(trials.batch_length, loader)) == len(dataset)
            times.append(time.perf_counter())
    return {"first": times[1] - times[0], "last": times[-1] - times[-2]}


def _run(name: str, kind: str, root: Path, epochs: int, members: Path | None) -> dict[str, float]:
    def join() -> None:
        if members:
            members.write_text(str(os.getpid()))

    request = json.dumps([name, kind, str(root), epochs])
    command = [sys.executable, "-m", f"{__package__}.first_epoch", "--trial", request]
    out = subprocess.check_output(command, cwd=REPO, env=harness.environment(), preexec_fn=join)
    return dict(json.loads(out))


def _rows(name: str, device: str, program: Path, root: Path, given: argparse.Namespace) -> Any:
    kinds = [ROUTES[route] for route in given.routes if route != "core" or name == _FOLDER]
    results: dict[str, harness.Runs] = {kind: [] for kind in (PYTORCH, *kinds)}
    for kind in harness.running_order(list(results), given.rounds):
        limit = mounts.memory_group(given.memory << 20) if given.memory else nullcontext()
        with limit as members, mounts.mounted(program, device, root) as mount:
            result = _run(name, kind, mount.path, 1 if given.memory else 2, members)
        results[kind].append(result | {_BYTES: mount.bytes_served / 1e6})
    for kind, runs in results.items():
        gain = spread(ratios(results[PYTORCH], runs, "first"), 1)
        later = "" if given.memory else spread(values(runs, "last"), 2)
        first, read = spread(values(runs, "first"), 2), spread(values(runs, _BYTES), 0)
        yield [f"{name}, {device}", kind, first, gain, later, read]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=_USUAL, help=f"{_FOLDER}, or any of {', '.join(WORKLOADS)}")
    add("--devices", nargs="+", choices=mounts.DEVICES, default=mounts.DEVICES)
    add("--routes", nargs="+", choices=ROUTES, default=["run", "core"])
    add("--data", type=Path, help="a folder of images to use")
    add("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    add("--limit", type=int, default=2000, help="files in an epoch")
    add("--rounds", type=int, default=3)
    add("--memory", type=int, metavar="MIB", help="run each trial in a cgroup with this limit")
    add("--trial", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.trial:
        return print(json.dumps(trial(*json.loads(given.trial))))
    harness.compile_sources(sys.executable)
    with tempfile.TemporaryDirectory() as scratch:
        source, root = source_of("jpeg", given.data, given.samples), Path(scratch, "images")
        described, program = (
            stage(source, JOBS["jpeg"], root, given.limit),
            mounts.build(root.parent),
        )
        size = sum(path.stat().st_size for path in root.glob("*/*"))
        print(f"{described}, {size / 1e6:.0f} MB; 2 workers; {given.rounds} alternating rounds.\n")
        header = ["", "Loader", "First epoch, s", "x PyTorch", "Second epoch, s", _BYTES]
        print(table(header, []), flush=True)
        for name in given.workloads:
            for device in given.devices:
                for row in _rows(name, device, program, root, given):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
