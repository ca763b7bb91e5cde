"""Runs benchmarks, and writes each as Markdown, JSON and a plot in results/."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from . import (
    augmentation,
    backends,
    cold,
    commits,
    comparisons,
    containers,
    overheads,
    scaling,
    tables,
)
from .harness import compile_sources
from .jobs import JOBS, REPO, SAMPLE_FOLDER, list_images, source_of, stage
from .peers.comparison import peers
from .setting import Setting
from .trial import Trial

EXPERIMENTS = {
    "loaders": comparisons.loaders,
    "backends": backends.backends,
    "peers": peers,
    "commit": commits.against_commit,
    "drop-in": comparisons.drop_in,
    "augmentation": augmentation.augmentation,
    "features": comparisons.features,
    "sweep": comparisons.sweep,
    "memory": comparisons.memory,
    "overhead": overheads.overhead,
    "processes": scaling.processes,
    "sleeping": scaling.sleeping,
    "decoders": scaling.decoders,
    "scale": overheads.scale,
    "latency": cold.latency,
    "evicted": cold.evicted,
    "hard-disk": cold.hard_disk,
    "s3": cold.s3,
    "cache": cold.cache,
    "containers": containers.containers,
    "many-files": containers.many_files,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add("experiments", nargs="+", choices=list(EXPERIMENTS))
    add("--job", choices=list(JOBS), help="default: both, or those that --data has files for")
    add("--data", type=Path, help="a folder of images to use")
    add("--downloaded", choices=["require", "prefer"], help="use the sets in data/")
    add("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    add("--limit", type=int, help="files in an epoch")
    add("--rounds", type=int, default=3)
    add(
        "--seconds", type=float, default=3, help="the least time to measure, where epochs are added"
    )
    add("--only", nargs="+", default=[], metavar="ROW", help="for peers and cache: rows to run")
    add("--commit", default=commits.RELEASE_1, help="for commit: the one to compare with")
    add("--free-threaded", metavar="PYTHON", help="for backends: one with shmloader installed")
    add("--name", help="of the output files; default: the first experiment's")
    add("--out", type=Path, default=REPO / "results")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.limit is not None and arguments.limit < 1):
        parser.error("--rounds and --limit must be at least 1")
    return arguments


def prepare(
    arguments: argparse.Namespace, scratch: Path
) -> tuple[dict[str, Trial], dict[str, str]]:
    trials, files = {}, {}
    for name in [arguments.job] if arguments.job else JOBS:
        job, root = JOBS[name], scratch / name
        source = source_of(name, arguments.data, arguments.samples, arguments.downloaded)
        if described := stage(source, job, root, arguments.limit):
            count = len(list_images(root, job)[0])
            options = {"persistent_workers": True}
            trials[job.title] = Trial("ours.concurrent", options, str(root), job, count)
            files[job.title] = described
    os.sync()  # or the first trials would share the machine with the disk's work
    if not trials:
        raise SystemExit(f"Found no {arguments.job or 'jpeg or png'} files to run on.")
    return trials, files


def main() -> None:
    arguments = parse_arguments()
    stem = arguments.out / (arguments.name or arguments.experiments[0])
    arguments.out.mkdir(parents=True, exist_ok=True)
    for python in filter(None, [sys.executable, arguments.free_threaded]):
        compile_sources(python)
    parts = [
        f"# Benchmark\n\n{tables.machine()}. Median (range) of {arguments.rounds} alternating "
        "rounds; docs/performance.md has the method."
    ]
    figures: dict[str, object] = {"machine": tables.machine()}
    (log := Path(f"{stem}-runs.jsonl")).write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        trials, files = prepare(arguments, Path(scratch))
        print(parts[0], flush=True)
        for name in arguments.experiments:
            plot = Path(f"{stem}-{name}.png" if stem.name != name else f"{stem}.png")
            setting = Setting(
                trials,
                files,
                arguments.rounds,
                arguments.seconds,
                arguments.only,
                plot,
                log,
                arguments.free_threaded,
                arguments.commit,
            )
            text, data = EXPERIMENTS[name](setting)
            parts.append(f"## {EXPERIMENTS[name].__doc__}\n\n{text}")
            figures[name] = data
            print(f"\n{parts[-1]}", flush=True)
            Path(f"{stem}.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
            Path(f"{stem}.json").write_text(json.dumps(figures))
    print(f"\nWrote {stem}.md and {stem}.json")


if __name__ == "__main__":
    main()
