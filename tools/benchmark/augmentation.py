"""The RandAugment job and the multi-crop job, against other loaders. recipes.py has their steps."""

from __future__ import annotations

import tempfile
from importlib.metadata import version
from pathlib import Path

from shmloader import system

from . import plots, tables
from .harness import Runs
from .jobs import JOBS, stage
from .setting import Outcome, Setting
from .tables import SPEED, median, ratio
from .trial import Trial

# The function that each loader's module has for the job, the batch size, and files per worker.
_JOBS = {"RandAugment job": ("rand_augment", 64, 640), "Multi-crop job": ("multi_crop", 32, 128)}
_OURS = "shmloader"
_PEERS = {
    "DALI on the CPU": "dali",
    "Albumentations": "albumentations_workers",
    "PyTorch": "pytorch",
}
_PACKAGES = "torch torchvision albumentations opencv-python-headless nvidia-dali-cuda120"
_DIFFERENCES = (
    "Albumentations resizes without antialiasing. It has no RandAugment, so it picks two of 14 "
    "similar operations. DALI's colour jitter is one linear pass that only approximates the hue "
    "shift, and its batches are not copied out of its buffers."
)


def augmentation(setting: Setting) -> Outcome:
    """Augmentation against other loaders"""
    source_title, source = next(iter(setting.trials.items()))  # JPEG files, if there are any
    sections = [", ".join(f"{name} {version(name)}" for name in _PACKAGES.split()) + "."]
    data = {}
    for title, (function, batch_size, files_per_worker) in _JOBS.items():
        job = JOBS["jpeg"]._replace(batch_size=batch_size, suffixes=source.job.suffixes)
        files = min(source.files, files_per_worker * system.cpu_share())
        with tempfile.TemporaryDirectory() as root:
            stage(Path(source.root), job, Path(root), files)
            trials = {_OURS: Trial(f"ours.{function}", source.options, root, job, files)}
            for name, module in _PEERS.items():
                trials[name] = Trial(f"peers.{module}.{function}", {}, root, job, files)
            data[title] = results = setting.alternate(trials)
        described = f"{files} files in batches of {batch_size}, from {setting.files[source_title]}."
        sections += [f"### {title}", described, tables.comparison(results, "PyTorch")]
        sections.append(_findings(results))
    plots.speeds(data, _OURS, setting.plot)
    return setting.document([*sections, _DIFFERENCES]), data


def _findings(results: dict[str, Runs]) -> str:
    fastest_first = sorted(_PEERS, key=lambda name: -median(results[name], SPEED))
    ratios = (f"{ratio(results[_OURS], results[name])}x {name}" for name in fastest_first)
    return f"shmloader runs at {', '.join(ratios)}."
