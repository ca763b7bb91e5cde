"""Results as pictures."""

from __future__ import annotations

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .harness import Runs
from .tables import SPEED, median, values

_OURS, _OURS_LIGHT, _OTHERS = "#0b6e99", "#7dbfdb", "#a6adb4"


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


def gains(series: dict[str, dict[str, list[float]]], title: str, label: str, path: Path) -> None:
    """One or two series of ratios as bars: the median, with whiskers for the range."""
    names = list(next(iter(series.values())))
    figure = Figure((8.6, 1.5 + 0.4 * len(names)), layout="constrained")
    axes = figure.add_subplot()
    styles = [(-0.2, _OURS), (0.2, _OURS_LIGHT)] if len(series) == 2 else [(0.0, _OURS)]
    for (legend, ratios), (shift, colour) in zip(series.items(), styles, strict=True):
        for row, name in enumerate(names):
            middle, y = statistics.median(ratios[name]), row + shift
            low, high = min(ratios[name]), max(ratios[name])
            axes.barh(y, middle, 0.76 / len(series), color=colour, label=None if row else legend)
            axes.plot([low, high], [y, y], color="black", linewidth=0.8)
            backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # hides the line at 1x
            axes.annotate(
                f"{middle:.2f}x",
                (high, y),
                (4, 0),
                textcoords="offset points",
                va="center",
                fontsize=8,
                bbox=backing,
            )
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="PyTorch's loader")
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)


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
