"""The experiment on this tree against another commit."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from .jobs import REPO
from .setting import Outcome, Setting
from .tables import comparison

RELEASE_1 = "c10333b"


def against_commit(setting: Setting) -> Outcome:
    """Against another commit"""
    commit = _output("git", "rev-parse", "--verify", "--short", f"{setting.commit}^{{commit}}")
    folder = _installed(commit)
    sections, data = [], {}
    for title, trial in setting.trials.items():
        trial = trial.lasting(setting.seconds)
        trials = {"This tree": trial, commit: trial._replace(package_folder=str(folder))}
        data[title] = results = setting.alternate(trials)
        assert all(Path(run["package"]).is_relative_to(folder) for run in results[commit])
        sections.append(setting.section(title, comparison(results, commit)))
    return "\n\n".join(sections), data


def _installed(commit: str) -> Path:
    """Return a folder with the commit's package. It is built once, and kept with the results."""
    folder = REPO / "results" / "commits" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            archive, built = Path(scratch, "source.tar"), Path(scratch, "built")
            _output("git", "archive", "--prefix=source/", f"--output={archive}", commit)
            _output(sys.executable, "-m", "pip", "install", "--no-deps", "--target", built, archive)
            built.rename(folder)
    return folder


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"`{' '.join(map(str, command))}` failed:\n{done.stderr}")
    return done.stdout.strip()
