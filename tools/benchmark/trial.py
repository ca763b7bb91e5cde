"""One loader, one job, one fresh process. It prints its progress and then its result, as JSON."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import sys
import time
from typing import Any, NamedTuple

from .jobs import Job, job_from_json
from .recipes import VIEWS

PREFIX = "trial:"  # some loaders print too


class Trial(NamedTuple):
    factory: str  # "module.name" in this package, called with (root, job, **options)
    options: dict[str, Any]
    root: str
    job: Job
    files: int
    epochs: int = 3
    spin_seconds: float = 0.0  # a training step that holds the GIL
    imports: tuple[str, ...] = ()  # what the rest of a user's script would bring in
    cold: bool = False  # simulated storage is slow in the first epoch
    evicted: bool = False
    python: str = ""  # an interpreter other than the harness's
    package_folder: str = ""  # where to import shmloader from, if not from this tree
    least_seconds: float = 0.0  # more epochs are added until the timed ones have lasted this long

    def lasting(self, seconds: float) -> Trial:
        """Return this trial with few epochs for a slow loader, and many for a fast one."""
        return self._replace(epochs=2, least_seconds=seconds)


def say(message: object) -> None:
    print(PREFIX + json.dumps(message), flush=True)


def tree_cpu_seconds() -> float:
    import psutil  # late, so that it does not count towards the first batch

    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [me, *me.children(recursive=True)])


def descendants() -> dict[int, dict[str, Any]]:
    """The user time so far of each process below this one, and what tells their roles apart."""
    import psutil

    return {
        process.pid: {
            "is_child": process.ppid() == os.getpid(),
            "threads": process.num_threads(),
            "user_seconds": process.cpu_times().user,
        }
        for process in psutil.Process().children(recursive=True)
    }


def machine_disk_bytes() -> int:
    with open("/proc/vmstat") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("pgpgin"))


def evict(root: str) -> None:
    os.sync()  # pages that are not written yet cannot be dropped
    inside = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]
    for path in inside or [root]:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def make_loader(trial: Trial) -> Any:
    if trial.package_folder:
        sys.path.insert(0, trial.package_folder)
    for name in trial.imports:
        importlib.import_module(name)
    module, name = trial.factory.rsplit(".", 1)
    factory = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return factory(trial.root, trial.job, **trial.options)


def run(trial: Trial) -> None:
    """Speed and CPU are of the epochs after the first, unless there is only one."""
    if trial.evicted:
        evict(trial.root)
    started = measured_from = asked = time.perf_counter()
    loader = make_loader(trial)
    first_batch = waited = cpu_before = own_cpu_before = own_user_before = 0.0
    workers_before: dict[int, dict[str, Any]] = {}
    counts: list[int] = []
    first_epoch: dict[str, float] = {}
    disk_before = machine_disk_bytes() if trial.cold else 0
    first_epoch_started = time.perf_counter()
    for epoch in itertools.count():
        if epoch >= trial.epochs and time.perf_counter() - measured_from >= trial.least_seconds:
            break
        if epoch == 1:
            first_epoch["first_epoch_speed"] = counts[0] / (
                time.perf_counter() - first_epoch_started
            )
            if trial.cold:
                first_epoch["first_epoch_disk_mb"] = (machine_disk_bytes() - disk_before) / 1e6
                importlib.import_module(f"{__package__}.simulated").warm_up()
            say("warm")
            workers_before, cpu_before = descendants(), tree_cpu_seconds()
            own_cpu_before, own_user_before = time.process_time(), os.times().user
            measured_from = asked = time.perf_counter()
        counts.append(0)
        for images, _ in loader:
            now = time.perf_counter()
            if first_batch:
                waited += now - asked
            else:
                first_batch = now - started
                check_batch(images, trial.job)
                say("first batch")
            counts[-1] += len(images[0] if isinstance(images, list) else images)
            spin(trial.spin_seconds)
            asked = time.perf_counter()
    ended, own_cpu = time.perf_counter(), time.process_time() - own_cpu_before
    own_user, cpu = os.times().user - own_user_before, tree_cpu_seconds() - cpu_before
    workers = descendants()
    for pid in workers.keys() & workers_before.keys():
        workers[pid]["user_seconds"] -= workers_before[pid]["user_seconds"]
    # A loader with an endless stream rounds the epoch up to whole batches.
    assert all(0 <= count - trial.files < trial.job.batch_size for count in counts), counts
    measured = sum(counts[1:] or counts)
    say(
        {
            **first_epoch,
            "gil": getattr(sys, "_is_gil_enabled", lambda: True)(),
            "package": getattr(sys.modules.get("shmloader"), "__file__", None),
            "seconds": ended - started,
            "timed_images": measured,
            "images_per_second": measured / (ended - measured_from),
            "cpu_ms_per_image": 1e3 * cpu / measured,
            "trainer_cpu_us_per_image": 1e6 * own_cpu / measured,
            "trainer_user_seconds": own_user,
            "workers": list(workers.values()),
            "first_batch_seconds": first_batch,
            "waiting_percent": 100 * waited / (ended - started - first_batch),
            "stats": loader.stats().to_dict() if hasattr(loader, "stats") else None,
            "stats_cpu_seconds": getattr(loader, "stats_cpu_seconds", None),
        }
    )
    sys.stdin.read()  # the harness looks at the memory once more, and then ends this process


def check_batch(images: Any, job: Job) -> None:
    if isinstance(images, list):
        for crops, view in zip(images, VIEWS, strict=True):
            check_batch(crops, job._replace(image_size=view.side))
    elif job.image_size:
        assert tuple(images.shape[1:]) == (3, job.image_size, job.image_size), images.shape
        assert job.dtype in str(images.dtype), images.dtype
        assert -2.2 < float(images[0].min()) <= float(images[0].max()) < 2.7, "not normalised"


if __name__ == "__main__":
    sent = Trial(*json.loads(sys.argv[1]))
    run(sent._replace(job=job_from_json(list(sent.job))))
