"""The experiment on processes against threads, with and without a GIL."""

from __future__ import annotations

import platform

from .harness import Runs
from .setting import Outcome, Setting
from .tables import comparison, ratio
from .trial import Trial

_PROCESSES, _THREADS, _ONE_THREAD = "processes", "threads", "one thread"
_OPTIONS: dict[str, dict[str, object]] = {
    _PROCESSES: {"backend": "process"},
    _THREADS: {"backend": "thread"},
    _ONE_THREAD: {"backend": "thread", "n_decoders": 1},
}


def backends(setting: Setting) -> Outcome:
    """Processes against threads"""
    pythons = {f"Python {platform.python_version()}": ""}
    sections, data = [], {}
    if setting.free_threaded:
        pythons["Free-threaded"] = setting.free_threaded
    else:
        sections.append("No free-threaded Python was given, so its rows are missing.")
    for title, trial in setting.trials.items():
        cases = {"Built-in steps": (trial, [_PROCESSES, _THREADS])}
        if trial.job.random_crop:
            slow = trial._replace(factory="ours.with_python_step", epochs=2)
            cases["With a step in pure Python"] = slow, list(_OPTIONS)
        paragraphs = []
        for case, (base, kinds) in cases.items():
            results = setting.alternate(_trials(base, pythons, kinds))
            findings = " ".join(_findings(results, python, kinds) for python in pythons)
            paragraphs += [f"**{case}.** {findings}", comparison(results, next(iter(results)))]
            data[f"{title}: {case}"] = results
        sections.append(setting.section(title, *paragraphs))
    return "\n\n".join(sections), data


def _trials(base: Trial, pythons: dict[str, str], kinds: list[str]) -> dict[str, Trial]:
    return {
        f"{name}, {kind}": base._replace(options=base.options | _OPTIONS[kind], python=python)
        for name, python in pythons.items()
        for kind in kinds
    }


def _findings(results: dict[str, Runs], python: str, kinds: list[str]) -> str:
    threads = results[f"{python}, {_THREADS}"]
    others = [kind for kind in kinds if kind != _THREADS]
    ratios = [f"{ratio(threads, results[f'{python}, {kind}'])}x {kind}" for kind in others]
    gil = "on" if any(run["gil"] for run in threads) else "off"
    return f"{python}, GIL {gil}: threads run at {' and '.join(ratios)}."
