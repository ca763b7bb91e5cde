"""Results as pictures."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from .harness import Runs
from .tables import SPEED, median, values

_OURS, _OTHERS = "#0b6e99", "#a6adb4"


def speeds(panels: dict[str, dict[str, Runs]], highlight: str, path: Path) -> None:
    """A panel of bars for each job: the median, with whiskers for the range."""
    bars = max(map(len, panels.values()))
    figure = Figure((1.5 + 4.2 * len(panels), 1.1 + 0.33 * bars), layout="constrained")
    for number, (title, results) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number)
        for row, (name, runs) in enumerate(results.items()):
            middle, measured = median(runs, SPEED), values(runs, SPEED)
            whiskers = [[middle - min(measured)], [max(measured) - middle]]
            colour = _OURS if name.startswith(highlight) else _OTHERS
            axes.barh(row, middle, xerr=whiskers, color=colour, error_kw={"linewidth": 0.8})
            axes.text(max(measured), row, f" {middle:.0f}", va="center", fontsize=9)
        axes.set_yticks(range(len(results)), list(results) if number == 1 else [""] * len(results))
        axes.set(title=title, xlabel="images/s")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def memory(panels: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure((5 * len(panels), 3.2), layout="constrained")
    for number, (title, timeline) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number)
        seconds, pss, rss, rings = zip(*timeline, strict=True)
        axes.plot(seconds, rss, color=_OTHERS, linestyle="--", label="summed RSS (overcounts)")
        axes.plot(seconds, pss, color=_OURS, label="PSS")
        axes.fill_between(seconds, rings, color=_OURS, alpha=0.25, label="of which rings")
        axes.set(title=title, xlabel="seconds", ylabel="MB", ylim=(0, None))
        axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path, dpi=110)
