"""The experiment that runs the two jobs on other loaders."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from .. import plots, tables
from ..harness import Runs, environment
from ..jobs import REPO, list_images
from ..setting import Outcome, Setting
from ..tables import SPEED, median, ratio
from ..trial import Trial
from . import FFCV_QUALITY


class Peer(NamedTuple):
    factory: str
    package: str
    antialiases: str  # whether its resize averages all the source pixels when it shrinks an image


_OURS, _WITH_TORCH = "shmloader", "shmloader, torch imported"
_PYTORCH, _FFCV, _GPU = "PyTorch", "FFCV, on its own file", "DALI on the GPU"
PEERS = {
    _PYTORCH: Peer("pytorch.stock", "torch", "yes"),
    "PyTorch, tuned": Peer("pytorch.tuned", "torchvision", "yes"),
    "SPDL": Peer("spdl_threads.threads", "spdl", "yes"),
    "Grain": Peer("grain_workers.processes", "grain", "yes"),
    "DALI on the CPU": Peer("dali.on_cpu", "nvidia-dali-cuda120", "yes"),
    _GPU: Peer("dali.on_gpu", "nvidia-dali-cuda120", "yes"),
    "mlx-data": Peer("mlx_stream.threads", "mlx-data", "yes"),
    "tf.data": Peer("tf_data.threads", "tensorflow-cpu", "no"),
    "kornia-rs": Peer("kornia_workers.processes", "kornia-rs", "no"),
    _FFCV: Peer("ffcv_file.threads", "ffcv", "by area"),
}
_DIFFERENCES = (
    "FFCV, mlx-data and tf.data keep the channels last in memory, and return NCHW views. mlx-data "
    "and tf.data draw their crops in their own ways, within the same limits of area. FFCV and "
    "tf.data use libjpeg's fast, less exact inverse DCT."
)


def peers(setting: Setting) -> Outcome:
    """Against other loaders"""
    available = {name: peer for name, peer in PEERS.items() if name != _GPU or _has_gpu()}
    if not (chosen := setting.chosen(available)):
        raise SystemExit(f"--only matches none of these: {'; '.join(available)}.")
    packages = dict.fromkeys(peer.package for peer in chosen.values())
    sections = [", ".join(f"{name} {version(name)}" for name in packages) + "."]
    if _GPU not in available:
        sections.append(f"This machine has no NVIDIA GPU, so the row for {_GPU} is missing.")
    data = {}
    for title, trial in setting.trials.items():
        data[title], paragraphs = _compare(setting, trial.lasting(setting.seconds), chosen)
        sections.append(setting.section(title, *paragraphs))
    shown = {t: {n: r for n, r in rows.items() if n != _WITH_TORCH} for t, rows in data.items()}
    plots.speeds(shown, _OURS, setting.plot)
    return setting.document([*sections, _DIFFERENCES]), data


def _has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and subprocess.run([tool, "-L"], capture_output=True).stdout[:3] == b"GPU")


def _compare(
    setting: Setting, trial: Trial, chosen: dict[str, Peer]
) -> tuple[dict[str, Runs], list[str]]:
    """Run one job, and return its results and the paragraphs of its report."""
    with_torch = {_WITH_TORCH: trial._replace(imports=("torch", "torchvision"))}
    trials = {_OURS: trial} | setting.chosen(with_torch)
    antialiases = dict.fromkeys(trials, "yes")
    for name, peer in chosen.items():
        trials[name] = trial._replace(factory=f"peers.{peer.factory}", options={})
        antialiases[name] = peer.antialiases
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        if _FFCV in trials:
            notes.append(_convert_for_ffcv(trial, path := Path(scratch, "images.beton")))
            trials[_FFCV] = trials[_FFCV]._replace(options={"path": str(path)})
        results = setting.alternate(trials)
    baseline = _PYTORCH if _PYTORCH in results else _OURS
    table = tables.comparison(results, baseline, ("Antialiases", antialiases))
    return results, [table, _findings(results), *notes]


def _convert_for_ffcv(trial: Trial, path: Path) -> str:
    """Write FFCV's file and describe it. Importing FFCV here would lower the trials' PSS."""
    module = f"{__package__}.ffcv_file"
    command = [sys.executable, "-m", module, trial.root, json.dumps(trial.job), str(path)]
    done = subprocess.run(command, cwd=REPO, env=environment(), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"The conversion for FFCV failed:\n{done.stderr}")
    os.sync()  # or the first trials would share the machine with the disk's work
    originals = sum(map(os.path.getsize, list_images(trial.root, trial.job)[0]))
    stored = f"4:2:0 JPEGs of quality {FFCV_QUALITY}" if trial.job.is_jpeg else "raw pixels"
    return (
        f"FFCV first needs {float(done.stdout.split()[-1]):.1f} s to convert the "
        f"{originals / 1e6:.0f} MB of files, which its row leaves out. Its file has "
        f"{path.stat().st_size / 1e6:.0f} MB, and holds {stored} at the full resolution."
    )


def _findings(results: dict[str, Runs]) -> str:
    fastest_first = sorted(results.keys() & PEERS, key=lambda name: -median(results[name], SPEED))
    ratios = (f"{ratio(results[_OURS], results[name])}x {name}" for name in fastest_first)
    text = f"From the fastest peer down, shmloader runs at {'; '.join(ratios)}."
    if results.keys() >= {_PYTORCH, _WITH_TORCH}:
        alone, with_torch = (
            ratio(results[name], results[_PYTORCH], "first_batch_seconds")
            for name in (_OURS, _WITH_TORCH)
        )
        text += (
            f" Its first batch takes {alone} of PyTorch's time, or {with_torch} if it imports "
            "torch and torchvision too."
        )
    return text
