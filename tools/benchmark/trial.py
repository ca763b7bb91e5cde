"""One loader, one job, one fresh process. Prints what it measured as JSON."""

from __future__ import annotations

import importlib
import json
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from .jobs import Job


class Trial(NamedTuple):
    factory: str  # "module.name" in this package, called with (root, job, **options)
    options: dict[str, Any]
    root: str
    job: Job
    files: int
    epochs: int = 3
    spin_seconds: float = 0.0  # a training step that holds the GIL


def tree_cpu_seconds() -> float:
    import psutil  # late, so that it does not count towards the first batch

    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [me, *me.children(recursive=True)])


def spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def run(trial: Trial) -> dict[str, Any]:
    """Speed and CPU are of the epochs after the first, unless there is only one."""
    started = measured_from = time.perf_counter()
    module, name = trial.factory.split(".")
    factory = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    loader: Iterable[Any] = factory(trial.root, trial.job, **trial.options)
    first_batch = waited = cpu_before = 0.0
    asked = started
    for epoch in range(trial.epochs):
        if epoch == 1:
            cpu_before, measured_from = tree_cpu_seconds(), time.perf_counter()
        count = 0
        for images, _ in loader:
            now = time.perf_counter()
            if first_batch:
                waited += now - asked
            else:
                first_batch = now - started
                check_batch(images, trial.job)
            count += len(images)
            spin(trial.spin_seconds)
            asked = time.perf_counter()
        assert count == trial.files, f"an epoch had {count} images, not {trial.files}"
    ended = time.perf_counter()
    measured = trial.files * max(1, trial.epochs - 1)
    return {
        "seconds": ended - started,
        "images_per_second": measured / (ended - measured_from),
        "cpu_ms_per_image": 1000 * (tree_cpu_seconds() - cpu_before) / measured,
        "first_batch_seconds": first_batch,
        "waiting_percent": 100 * waited / (ended - started - first_batch),
    }


def check_batch(images: Any, job: Job) -> None:
    assert tuple(images.shape[1:]) == (3, job.image_size, job.image_size), images.shape
    assert "float32" in str(images.dtype), images.dtype
    assert -2.2 < float(images[0].min()) <= float(images[0].max()) < 2.7, "not normalised"


if __name__ == "__main__":
    sent = Trial(*json.loads(sys.argv[1]))
    job = Job(*sent.job)
    print(json.dumps(run(sent._replace(job=job._replace(suffixes=tuple(job.suffixes))))))
