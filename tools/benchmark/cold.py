"""The experiments on slow storage and the cache: a first epoch against a later one."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from shmloader import DataLoader, ImageFolder

from ..s3_server import serving
from . import simulated
from .harness import Runs, running_order
from .jobs import REPO
from .ours import steps
from .setting import Outcome, Setting, lengthened
from .tables import SPEED, ratios, spread, table, values
from .trial import Trial

# In multiples of the job's usual epoch, which lasts about a second here.
_LONG_EPOCH, _PACK_EPOCH = 4, 25
_SMALL_CACHE = 4000  # bytes for each file: room for a JPEG's entry points, but not for its pixels


def _jpeg_trial(setting: Setting) -> Trial:
    return setting.jpeg_trial()._replace(options={}, epochs=2, cold=True, evicted=True)


def _row(trial: Trial, factory: str, batch_size: int = 0, **options: Any) -> Trial:
    job = trial.job._replace(batch_size=batch_size or trial.job.batch_size)
    return trial._replace(factory=f"cold_loaders.{factory}", options=options, job=job)


def _report(results: dict[str, Runs]) -> str:
    rows = [
        [
            name,
            spread(values(runs, "first_epoch_speed"), 0),
            spread(values(runs, SPEED), 0),
            spread((100 * run["first_epoch_speed"] / run[SPEED] for run in runs), 0),
            spread(values(runs, "first_epoch_disk_mb"), 0),
        ]
        for name, runs in results.items()
    ]
    header = ["", "First epoch, images/s", "Later epoch, images/s", "% kept", "MB from real disk"]
    return table(header, rows)


def latency(setting: Setting) -> Outcome:
    """Simulated: 30 ms added to every read"""
    with lengthened(_jpeg_trial(setting), _LONG_EPOCH) as trial:
        trials = {}
        for size, kind, is_evicted in itertools.product(
            (64, 8), ("def", "async def"), (False, True)
        ):
            trials[f"`{kind} read`, batch {size}" + ", evicted too" * is_evicted] = _row(
                trial._replace(evicted=is_evicted), "delayed", size, asynchronous=kind != "def"
            )
        trials["PyTorch, 16 workers, batch 64"] = _row(
            trial._replace(evicted=False), "torch_simulated", storage="latency"
        )
        data = setting.alternate(trials)
    return f"{trial.files} JPEGs.\n\n{_report(data)}", data


def evicted(setting: Setting) -> Outcome:
    """This machine's disk"""
    with lengthened(_jpeg_trial(setting), _LONG_EPOCH) as trial:
        trials = {
            "`ImageFolder`": _row(trial, "plain"),
            "`cv2.imread` in `__getitem__`": _row(trial, "imread", path_of=False),
            "The same with `path_of`": _row(trial, "imread", path_of=True),
            "The same in PyTorch": _row(trial, "torch_imread"),
        }
        data = setting.alternate(trials)
    return f"{trial.files} JPEGs, evicted before the first epoch.\n\n{_report(data)}", data


def hard_disk(setting: Setting) -> Outcome:
    """Simulated: a hard disk"""
    short = _jpeg_trial(setting)
    with lengthened(short, _PACK_EPOCH) as long:
        long_pack, short_pack = f"{long.root}.zip", f"{long.root}-short.zip"
        for source, pack in ((long.root, long_pack), (short.root, short_pack)):
            command = [sys.executable, "-m", "shmloader", "pack", source, pack]
            subprocess.run(command, cwd=REPO, check=True, capture_output=True)
        trials = {
            f'A pack of {long.files}, `shuffle="blocks"`': _row(
                long._replace(root=long_pack), "on_hard_disk", shuffle="blocks"
            ),
            f"A pack of {short.files}, `shuffle=True`": _row(
                short._replace(root=short_pack), "on_hard_disk"
            ),
            f"PyTorch, 16 workers, {short.files} files": _row(
                short, "torch_simulated", storage="hard disk"
            ),
        }
        data = setting.alternate(trials)
        ceiling = simulated.BYTES_PER_SECOND * long.files / os.path.getsize(long_pack)
    text = (
        "One request at a time, 8 ms a seek, 150 MB/s: with no seek at all, that is "
        f"{ceiling:.0f} of these images a second."
    )
    return f"{text}\n\n{_report(data)}", data


def _checksums(dataset: ImageFolder, batch_size: int) -> list[int]:
    batches = DataLoader(dataset, batch_size, shuffle=True)
    return [zlib.crc32(images, zlib.crc32(labels)) for images, labels in batches]


def s3(setting: Setting) -> Outcome:
    """A loopback S3 server that cuts 5% of its replies short"""
    trial = _jpeg_trial(setting)
    job = trial.job
    local = _checksums(ImageFolder(trial.root, steps(job)), job.batch_size)
    with serving(Path(trial.root), cut_share=0.05) as server:
        started = time.perf_counter()
        dataset = ImageFolder(server.url, steps(job), storage_options=server.storage_options)
        if _checksums(dataset, job.batch_size) != local:
            raise SystemExit("The batches from S3 differ from the local ones.")
        speed, (sent, cut) = trial.files / (time.perf_counter() - started), server.replies()
    text = (
        f"All {len(local)} batches equal the local ones, with {cut} of {sent} replies cut short. "
        f"With the server on the same cores, it loaded {speed:.0f} images/s."
    )
    return text, {"batches": len(local), "sent": sent, "cut": cut, SPEED: speed}


def cache(setting: Setting) -> Outcome:
    """The cache, with persistent workers"""
    rows, data = [], {}
    (REPO / "results").mkdir(exist_ok=True)
    for title, trial in setting.trials.items():
        with tempfile.TemporaryDirectory(dir=REPO / "results") as scratch:
            data[title] = results = _cache_runs(trial, Path(scratch, "cache"), setting)
        for name, runs in results.items():
            first, later = (
                spread(ratios(runs, results["no cache"], key), 2)
                for key in ("first_epoch_speed", SPEED)
            )
            held = runs[0]["stats"]["cache_bytes"]
            sizes = f"{held / 1e6:.0f}", f"{held / 1e3 / trial.files:.1f}"
            rows.append([f"{title}, {name}", spread(values(runs, SPEED), 0), later, first, *sizes])
    header = ["", "Later epochs, images/s", "x no cache", "First epoch, x no cache"]
    note = f"A small `cache` has {_SMALL_CACHE / 1e3:g} kB for each file."
    return f"{note}\n\n{table([*header, 'MB held', 'kB an image'], rows)}", data


def _cache_runs(trial: Trial, directory: Path, setting: Setting) -> dict[str, Runs]:
    def with_options(**options: Any) -> Trial:
        return trial.lasting(setting.seconds)._replace(options=trial.options | options)

    small = {"a small `cache`": with_options(cache=_SMALL_CACHE * trial.files)}
    on_disk = with_options(cache="8GB", cache_dir=str(directory))
    caches = {"`cache`": with_options(cache="8GB"), "`cache_dir`": on_disk}
    trials = {"no cache": with_options()} | setting.chosen(
        small | caches if trial.job.is_jpeg else caches
    )
    results: dict[str, Runs] = {}
    for name in running_order(list(trials), setting.rounds):
        results.setdefault(name, []).append(setting.run(name, trials[name]))
        if trials[name] is on_disk:
            later = f"{name}, a later run"
            results.setdefault(later, []).append(setting.run(later, on_disk))
            shutil.rmtree(directory)
            os.sync()  # or the next trial would share the machine with the disk's work
    return results
