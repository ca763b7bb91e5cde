"""What an experiment is given, and how it runs its trials."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from .harness import Runs, run_trial, running_order
from .jobs import JOBS, REPO, stage
from .trial import Trial

Outcome = tuple[str, dict[str, Any]]  # Markdown, and the figures behind it
_Row = TypeVar("_Row")


class Setting(NamedTuple):
    trials: dict[str, Trial]  # by heading: shmloader on each job, keeping its workers
    files: dict[str, str]  # a description of each job's files
    rounds: int
    seconds: float  # for `Trial.lasting`
    only: list[str]  # for `chosen`
    plot: Path
    log: Path  # gets a line of JSON for each run, so that an interruption loses none
    free_threaded: str | None  # a Python with shmloader installed
    commit: str  # the one to compare this tree with

    def jpeg_trial(self) -> Trial:
        if JOBS["jpeg"].title not in self.trials:
            raise SystemExit("This experiment needs JPEG files.")
        return self.trials[JOBS["jpeg"].title]

    def chosen(self, rows: dict[str, _Row]) -> dict[str, _Row]:
        """Return the rows whose names contain a word of `only`, or all if it is empty."""
        words = [word.lower() for word in self.only] or [""]
        return {name: row for name, row in rows.items() if any(w in name.lower() for w in words)}

    def run(self, name: str, trial: Trial) -> dict[str, Any]:
        result = run_trial(trial)
        with self.log.open("a") as log:
            print(json.dumps({"job": trial.job.title, "row": name} | result), file=log)
        return result

    def alternate(self, trials: dict[str, Trial]) -> dict[str, Runs]:
        results: dict[str, Runs] = {name: [] for name in trials}
        order = running_order(list(trials), self.rounds)
        for name in tqdm(order, unit="run", leave=False, disable=None):
            results[name].append(self.run(name, trials[name]))
        return results

    def section(self, title: str, *paragraphs: str) -> str:
        return "\n\n".join([f"### {title}", self.files[title] + ".", *paragraphs])

    def document(self, sections: list[str]) -> str:
        return "\n\n".join([*sections, f"![Plot]({self.plot.name})"])


@contextmanager
def lengthened(trial: Trial, times: int) -> Iterator[Trial]:
    """Copies beside the results, since a temporary folder may be in memory."""
    (REPO / "results").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPO / "results") as scratch:
        files = trial.files * (times if trial.files <= trial.job.files else 1)
        stage(Path(trial.root), trial.job, root := Path(scratch, "images"), files)
        yield trial._replace(root=str(root), files=files)
