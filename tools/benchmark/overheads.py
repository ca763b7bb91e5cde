"""The experiments on what the pipeline itself costs."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from tqdm import trange

from ..synthetic import photo_like
from .jobs import JOBS, Job
from .setting import Outcome, Setting
from .tables import SPEED, median, spread, table, values
from .trial import Trial

_FOLDER = 1000  # files


def overhead(setting: Setting) -> Outcome:
    """The pipeline's own cost"""
    samples = 100_000
    empty = Trial("ours.empty", {"samples": samples}, "", Job("", False, 0, 256, (), 0), samples)
    trials = {"empty": empty}
    trials |= {
        t: trial._replace(factory="ours.with_stats_timed") for t, trial in setting.trials.items()
    }
    data = setting.alternate(trials)
    text = (
        "With a dataset whose `read` and `decode` do nothing, at batch 256, it carries "
        f"{spread(values(data['empty'], SPEED), 0)} samples/s, for "
        f"{spread(values(data['empty'], 'trainer_cpu_us_per_image'), 2)} microseconds of the "
        "training process's CPU each."
    )
    for title, trial in setting.trials.items():
        images = trial.files * trial.epochs
        shares = (
            1e5 * run["stats_cpu_seconds"] / images / run["cpu_ms_per_image"] for run in data[title]
        )
        text += f" Keeping `stats()` takes {spread(shares, 2)}% of the CPU time on the {title}."
    return text, data


def scale(setting: Setting) -> Outcome:
    """Large folders"""
    job = JOBS["jpeg"]._replace(image_size=8)
    with tempfile.TemporaryDirectory() as scratch:
        trials = {}
        for files in (100_000, 300_000, 1_000_000):
            root = _linked_folder(Path(scratch), files)
            for decoders in (2, 8):
                options = {"n_decoders": decoders, "samples": 20_000}
                trials[f"{files:,} | {decoders}"] = Trial(
                    "ours.first_samples", options, str(root), job, 20_000, 2
                )
        data = setting.alternate(trials)
    rows = [
        [name, spread(values(runs, "first_batch_seconds"), 2), f"{median(runs, 'peak_pss_mb'):.0f}"]
        for name, runs in data.items()
    ]
    text = (
        f"Links to a tiny JPEG, {_FOLDER} to a folder, with paths of "
        f"{len(str(root)) + len('/0000/0000.jpg')} bytes. The first batch includes the imports, "
        "the scan of a cached folder and the shuffle."
    )
    return f"{text}\n\n{table(['Files', 'Decoders', 'First batch s', 'Peak PSS MB'], rows)}", data


def _linked_folder(scratch: Path, files: int) -> Path:
    root = scratch / f"{files:07}"
    for number in trange(files // _FOLDER, desc="Making folders", leave=False, disable=None):
        (folder := root / f"{number:04}").mkdir(parents=True)
        photo_like(16, 16, number).save(first := f"{folder}/0000.jpg")
        for name in range(1, _FOLDER):
            os.link(first, f"{folder}/{name:04}.jpg")
    return root
