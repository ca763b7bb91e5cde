"""shmloader against a sequential loop: python -m tools.benchmark"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from ..synthetic import make_folder
from .harness import REPO, alternate, machine, median, ratios, spread, table
from .jobs import JOBS, Job, list_images, stage
from .trial import Trial

SAMPLES = {"jpeg": "imagenet-sample", "png": "ffhq-sample"}
LOOP, NATIVE, OURS = "Pillow loop", "SequentialLoader", "DataLoader"


def sample_folder(name: str, samples: Path) -> Path:
    if (samples / SAMPLES[name]).is_dir():
        return samples / SAMPLES[name]
    count, size = (250, (500, 375)) if name == "jpeg" else (10, (1024, 1024))
    return make_folder(REPO / "data" / f"synthetic-{name}", count, size, JOBS[name].suffixes[0])


def compare(root: str, job: Job, rounds: int) -> tuple[str, object]:
    ours = Trial(
        "ours.concurrent", {"persistent_workers": True}, root, job, len(list_images(root, job)[0])
    )
    results = alternate(
        {
            LOOP: ours._replace(factory="pillow_loop.PillowLoop", options={}),
            NATIVE: ours._replace(factory="ours.sequential", options={}),
            OURS: ours,
            f"{OURS}, one epoch from the first import": ours._replace(options={}, epochs=1),
        },
        rounds,
    )
    step = 3 * job.batch_size / median(results[OURS], "images_per_second")
    busy = alternate({"busy": ours._replace(spin_seconds=step, epochs=2)}, rounds)["busy"]
    rows = [
        [
            name,
            spread((run["images_per_second"] for run in runs), 0),
            spread(ratios(runs, results[LOOP]), 2),
            spread(ratios(runs, results[NATIVE]), 2),
        ]
        for name, runs in results.items()
    ]
    text = (
        table(["Loader", "Images/s", f"x {LOOP}", f"x {NATIVE}"], rows)
        + f"\n\nWith a training step that spins in Python for {1000 * step:.0f} ms, the loop waits "
        f"for data {spread((run['waiting_percent'] for run in busy), 2)}% of the time."
    )
    return text, results | {"busy trainer": busy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=list(JOBS), action="append", help="default: both")
    parser.add_argument("--samples", type=Path, default=REPO.parent / "shared" / "data")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{machine()}. Median (range) of {arguments.rounds} rounds.")
    measured = {}
    for name in arguments.job or JOBS:
        job = JOBS[name]
        with tempfile.TemporaryDirectory() as root:
            files = stage(sample_folder(name, arguments.samples), job, Path(root), None)
            text, measured[name] = compare(root, job, arguments.rounds)
        print(f"\n## {job.title} job\n\n{files}.\n\n{text}", flush=True)
    (REPO / "results").mkdir(exist_ok=True)
    (REPO / "results" / "bench.json").write_text(json.dumps(measured, indent=1))


if __name__ == "__main__":
    main()
