"""The experiments that run the two jobs. Each returns Markdown, and the figures behind it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from . import plots, tables
from .harness import run_trial
from .setting import Outcome, Setting
from .tables import SPEED, median, ratio, spread, values


def loaders(setting: Setting) -> Outcome:
    """Sequential against concurrent"""
    loop, native, ours = "Pillow loop", "SequentialLoader", "DataLoader"
    sections, speeds, data = [], {}, {}
    for title, trial in setting.trials.items():
        trials = {
            loop: trial._replace(factory="pillow_loop.PillowLoop", options={}),
            native: trial._replace(factory="ours.sequential", options={}),
            ours: trial,
            f"{ours}, one epoch with start-up": trial._replace(options={}, epochs=1),
        }
        speeds[title] = results = setting.alternate(trials)
        step = 3 * trial.job.batch_size / median(results[ours], SPEED)
        busy = setting.alternate({"": trial._replace(spin_seconds=step, epochs=2)})[""]
        findings = (
            f"Concurrency alone gives {ratio(results[ours], results[native])}x. With a training "
            f"step that spins in Python for {1000 * step:.0f} ms, three times the loader's time "
            f"for a batch, the loop waits for data {spread(values(busy, 'waiting_percent'), 1)}% "
            "of the time after the first batch."
        )
        state = tables.pipeline_state({"No step": results[ours], "Spinning step": busy})
        sections.append(setting.section(title, tables.comparison(results, loop), findings, state))
        data[title] = results | {"spinning step": busy}
    plots.speeds(speeds, ours, setting.plot)
    return setting.document(sections), data


SCRIPTS = {
    "stock": "Stock `ImageFolder`",
    "augmented": "With `RandAugment`",
    "opaque": "Opaque dataset",
}


def drop_in(setting: Setting) -> Outcome:
    """PyTorch scripts with only the import changed"""
    rows, data = [], {}
    for (title, trial), dataset in itertools.product(setting.trials.items(), SCRIPTS):
        trials = {
            name: trial._replace(
                factory="peers.pytorch.script",
                options={"dataset": dataset, "import_changed": name == "shmloader"},
            )
            for name in ("PyTorch", "shmloader")
        }
        data[label := f"{title}: {SCRIPTS[dataset]}"] = results = setting.alternate(trials)
        speeds = [spread(values(runs, SPEED), 0) for runs in results.values()]
        memory = [f"{median(runs, 'peak_pss_mb'):.0f}" for runs in results.values()]
        rows.append(
            [label, *speeds, ratio(results["shmloader"], results["PyTorch"]), ", ".join(memory)]
        )
    header = ["", "PyTorch, images/s", "shmloader, images/s", "Ratio", "Peak PSS MB of each"]
    return tables.table(header, rows), data


SWEEP = {
    "n_readers": (1, 16),
    "n_decoders": (1, 4),
    "read_slots": (2, 8, 256),
    "batch_slots": (2, 3, 8),
    "batch_size": (8, 256),
    "image_size": (128, 448),
}


def features(setting: Setting) -> Outcome:
    """Subsets, weights and half precision"""
    sections, data = [], {}
    for title, plain in setting.trials.items():
        half = plain.job._replace(dtype="float16")
        trials = {
            "plain": plain,
            "a subset": plain._replace(factory="ours.subset"),
            "balanced": plain._replace(options=plain.options | {"weights": "balanced"}),
            "float16": plain._replace(factory="ours.half_precision", job=half),
        }
        data[title] = results = setting.alternate(trials)
        sections += [f"### {title}", tables.comparison(results, "plain")]
    return "\n\n".join(sections), data


def sweep(setting: Setting) -> Outcome:
    """One option at a time"""
    sections, data = [], {}
    for title, trial in setting.trials.items():
        trials = {"defaults": (trial := trial._replace(epochs=2))}
        for name, choices in SWEEP.items():
            for choice in choices:
                change: Any = {name: choice}
                trials[f"{name}={choice}"] = (
                    trial._replace(job=trial.job._replace(**change))
                    if name in trial.job._fields
                    else trial._replace(options=trial.options | change)
                )
        data[title] = setting.alternate(trials)
        sections.append(setting.section(title, tables.comparison(data[title], "defaults")))
    plots.speeds(data, "defaults", setting.plot)
    return setting.document(sections), data


def memory(setting: Setting) -> Outcome:
    """Memory over time"""
    data = {
        t: run_trial(trial, profile_memory=True)["timeline"] for t, trial in setting.trials.items()
    }
    rows = []
    for title, timeline in data.items():
        seconds, pss, rss, rings = zip(*timeline, strict=True)
        # Readings come unevenly, as each takes longer when there is more to read.
        mean = np.interp(np.linspace(0, seconds[-1], 1000), seconds, pss).mean()
        figures = mean, max(pss), max(rings), max(rss)
        share = f"{max(rings) / max(pss):.0%}"
        rows.append([title, *(f"{figure:.0f}" for figure in figures), share])
    header = ["MB", "Mean PSS", "Peak PSS", "Peak rings", "Peak summed RSS", "Rings' share of PSS"]
    plots.memory(data, setting.plot)
    return setting.document(["One run of each job.", tables.table(header, rows)]), data
