"""The experiments on how many decoders one loader can keep busy."""

from __future__ import annotations

import os
from typing import Any

from shmloader import system

from .jobs import Job
from .setting import Outcome, Setting, lengthened
from .tables import SPEED, comparison, ratio, spread, table, values
from .trial import Trial

_SLEEPERS, _SLEEP_SECONDS = 64, 0.0032


def decoders(setting: Setting) -> Outcome:
    """Speed against the number of decoders"""
    cores = system.cpu_share()
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    sections, data = [], {}
    for title, short in setting.trials.items():
        # With more cores an epoch needs more files, or its start and end would be all of it.
        with lengthened(short.lasting(setting.seconds), max(1, cores // 2)) as trial:
            os.sync()  # or the first trials would share the machine with the disk's work
            trials = {
                f"`n_decoders={n}`": trial._replace(options=trial.options | {"n_decoders": n})
                for n in counts
            }
            data[title] = results = setting.alternate(trials)
        epoch = f"An epoch has {trial.files} files."
        sections.append(setting.section(title, epoch, comparison(results, next(iter(results)))))
    return "\n\n".join(sections), data


def processes(setting: Setting) -> Outcome:
    """User time in each process"""
    # The kernel counts user time in steps of 10 ms, so a short run would be too coarse.
    trial = setting.jpeg_trial().lasting(2 * setting.seconds)
    data = setting.alternate({trial.job.title: trial})
    times = [_user_microseconds(run) for run in data[trial.job.title]]
    rows = [[role, spread((each[role] for each in times), 1)] for role in times[0]]
    header = ["Epochs after the first", "User microseconds an image"]
    return setting.section(trial.job.title, table(header, rows)), data


def _user_microseconds(run: dict[str, Any]) -> dict[str, float]:
    """Tell the processes apart. The supervisor is the only child, and the feeder has threads."""
    [supervisor] = (worker for worker in run["workers"] if worker["is_child"])
    others = (worker for worker in run["workers"] if not worker["is_child"])
    *decoding, feeder = sorted(others, key=lambda worker: worker["threads"])
    assert len(decoding) == run["stats"]["decoders"]["workers"], run["workers"]
    assert feeder["threads"] > decoding[-1]["threads"], run["workers"]
    seconds = {
        "Training process": run["trainer_user_seconds"],
        "Supervisor": supervisor["user_seconds"],
        "Feeder": feeder["user_seconds"],
        "All decoders": sum(worker["user_seconds"] for worker in decoding),
    }
    return {role: 1e6 * spent / run["timed_images"] for role, spent in seconds.items()}


def sleeping(setting: Setting) -> Outcome:
    """Many decoders that only sleep"""
    ideal, job = _SLEEPERS / _SLEEP_SECONDS, Job("", False, 0, 256, (), 0)
    samples = max(job.batch_size, round(ideal * setting.seconds))
    options = {"samples": samples, "seconds": _SLEEP_SECONDS, "workers": _SLEEPERS}
    ours, bare = Trial("ours.sleeping", options, "", job, samples, epochs=2), "Bare processes"
    data = setting.alternate({"DataLoader": ours, bare: ours._replace(factory="sleepers.Sleepers")})
    rows = [
        [
            name,
            spread(values(runs, SPEED), 0),
            spread((100 * speed / ideal for speed in values(runs, SPEED)), 1),
            ratio(runs, data[bare]),
        ]
        for name, runs in data.items()
    ]
    text = (
        f"{_SLEEPERS} decoders sleep for {1000 * _SLEEP_SECONDS:g} ms for each sample, so the "
        f"ideal rate is {ideal:.0f} samples/s. `read` returns no bytes, and a batch has "
        f"{job.batch_size} samples. The bare processes sleep as often, with no loader."
    )
    return f"{text}\n\n{table(['', 'Samples/s', '% of ideal', 'x bare processes'], rows)}", data
