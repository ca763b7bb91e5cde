"""Times shmloader on training pipelines, and writes Markdown, JSON and a chart."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from shmloader import system

from .. import harness, tables
from ..jobs import JOBS, REPO, SAMPLE_FOLDER, source_of, stage
from . import PYTORCH, ROUTES, WORKLOADS, report

_JOB = JOBS["jpeg"]._replace(suffixes=JOBS["jpeg"].suffixes + JOBS["png"].suffixes)
_QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark.scripts", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    add("--without", nargs="+", default=[], metavar="WORKLOAD", help="leave these out")
    add("--routes", nargs="+", choices=ROUTES, default=list(ROUTES), help="default: both")
    add("--data", type=Path, help="a folder of images to use")
    add("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    add("--limit", type=int, help="files in an epoch")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=2, help="the least time that a trial is timed for")
    add("--cache", metavar="SIZE", help="time shmloader from a warm cache of this size, as 8GB")
    add("--check", action="store_true", help="compare the samples with PyTorch's; time nothing")
    add("--redraw", type=Path, metavar="JSON", help="make the chart and Markdown of an earlier run")
    add("--name", help="of the output files; default: scripts, or scripts-cached")
    add("--out", type=Path, default=REPO / "results")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.limit is not None and arguments.limit < 1):
        parser.error("--rounds and --limit must be at least 1")
    named = arguments.workloads + arguments.without
    if unknown := [name for name in named if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is not a workload. Choose from {', '.join(WORKLOADS)}.")
    chosen = arguments.workloads or WORKLOADS
    arguments.workloads = [name for name in chosen if name not in arguments.without]
    arguments.routes = [route for name, route in ROUTES.items() if name in arguments.routes]
    arguments.name = arguments.name or ("scripts-cached" if arguments.cache else "scripts")
    return arguments


def run_workload(name: str, order: list[str], arguments: argparse.Namespace) -> Any:
    """Run a trial for each loader in `order`. Returns None if one fails, after its traceback."""
    workload = WORKLOADS[name]
    files = arguments.limit or workload.files_per_worker * system.cpu_share()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        described: str | None = "none"
        if workload.images:
            source = source_of(workload.images, arguments.data, arguments.samples)
            described = stage(source, _JOB, root, files)
        if not described:
            raise SystemExit("Found no jpeg or png files to run on.")
        request = {"name": name, "root": str(root), "scratch": scratch, "files": files}
        request |= {"order": order, "seconds": arguments.seconds, "check": arguments.check}
        request |= {"cache": arguments.cache}
        command = [sys.executable, "-m", f"{__package__}.trials", json.dumps(request)]
        environment = harness.environment() | _QUIET_AND_OFFLINE
        if subprocess.run(command, cwd=REPO, env=environment).returncode:
            return None
        return {"files": described, "runs": json.loads(Path(scratch, "results.json").read_text())}


def check(arguments: argparse.Namespace) -> list[str]:
    """Print each workload's largest difference from PyTorch, and return those that failed."""
    failed = []
    for name in arguments.workloads:
        if not (result := run_workload(name, arguments.routes, arguments)):
            failed.append(name)
            continue
        differences = {route: difference for route, [difference] in result["runs"].items()}
        if None in differences.values():
            print(f"{name}: not compared, because a stream has no indices", flush=True)
            continue
        found = ", ".join(f"{each:.2g} ({route})" for route, each in differences.items())
        print(f"{name}: largest difference {found}", flush=True)
        if any(differences.values()):
            failed.append(name)
    return failed


def libraries() -> str:
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    names = [line.partition("==")[0] for line in lines]
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)


def time_workloads(arguments: argparse.Namespace, stem: Path) -> list[str]:
    """Write the report, and return the workloads that failed."""
    harness.compile_sources(sys.executable)
    # PyTorch is in the middle, so that both ratios compare trials that are next to each other.
    first, *others = arguments.routes
    order = harness.running_order([first, PYTORCH, *others], arguments.rounds)
    failed: list[str] = []
    results: dict[str, Any] = {}
    figures = {
        "machine": tables.machine(),
        "libraries": libraries(),
        "workers": system.cpu_share(),
        "rounds": arguments.rounds,
        "cache": arguments.cache,
        "workloads": results,
        "failed": failed,
    }
    for name in arguments.workloads:
        if result := run_workload(name, order, arguments):
            results[name] = result
            print(f"{name}: {report.headline(result['runs'])}", flush=True)
        else:
            failed.append(name)
        if results:  # each time, so that an interrupted run keeps what it has measured
            Path(f"{stem}.json").write_text(json.dumps(figures))
    if results:
        print(f"\n{report.write(figures, stem)}\nWrote {stem}.md, {stem}.json and {stem}.png")
    return failed


def main() -> None:
    arguments = parse_arguments()
    stem = arguments.out / arguments.name
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.redraw:
        report.write(json.loads(arguments.redraw.read_text()), stem)
        print(f"Wrote {stem}.md and {stem}.png")
    elif failed := check(arguments) if arguments.check else time_workloads(arguments, stem):
        raise SystemExit(f"These workloads failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
