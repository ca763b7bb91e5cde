"""Runs trials, each in a fresh process, and watches their memory from outside."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from shmloader import system

from . import memory
from .jobs import REPO
from .trial import PREFIX, Trial

Runs = list[dict[str, Any]]


def compile_sources(python: str) -> None:
    """As pip does for an installed package, and has done for the peers."""
    subprocess.run([python, "-m", "compileall", "-q", REPO / "shmloader", REPO / "tools"])


def environment() -> dict[str, str]:
    """The environment of a measured process."""
    # Some machines pin these for old builds of OpenBLAS, which slows a current NumPy.
    kept = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    return kept | {"BENCH_CPUS": str(system.cpu_share()), "NO_ALBUMENTATIONS_UPDATE": "1"}


def run_trial(trial: Trial, *, profile_memory: bool = False) -> dict[str, Any]:
    """Reading PSS takes CPU, so only a memory profile does it in the epochs that are timed."""
    with (
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            [trial.python or sys.executable, "-m", f"{__package__}.trial", json.dumps(trial)],
            cwd=REPO,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process,
    ):
        try:
            result = _watch(
                process, profile_memory, in_first_epoch=trial.epochs > 1 and not trial.cold
            )
        finally:
            _end(process)
        if result is None:
            stderr.seek(0)
            sys.exit(f"{trial.factory} failed:\n{stderr.read()}")
    return dict(result)


def _watch(process: subprocess.Popen[str], throughout: bool, *, in_first_epoch: bool) -> Any:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_relay, args=(process.stdout, messages), daemon=True).start()
    started, timeline = time.perf_counter(), []
    message: Any = "started"
    while message is not None:
        finished = isinstance(message, dict)
        sampling = throughout or (in_first_epoch and message == "first batch")
        if sampling or finished:
            reading = memory.read(process.pid, rings=throughout)
            timeline.append((time.perf_counter() - started, *reading))
        if finished:
            peak = max(row[1] for row in timeline) if throughout or in_first_epoch else None
            return message | {"peak_pss_mb": peak, "timeline": timeline}
        with suppress(queue.Empty):
            message = messages.get(timeout=(0.05 if throughout else 0.2) if sampling else None)
    return None


def _relay(lines: Iterable[str], messages: queue.SimpleQueue[Any]) -> None:
    with suppress(ValueError):  # the pipe was closed
        for line in lines:
            if line.startswith(PREFIX):
                messages.put(json.loads(line.removeprefix(PREFIX)))
    messages.put(None)


def _end(process: subprocess.Popen[str]) -> None:
    """Let it clean up, but leave nothing running beside the next trial."""
    tree: list[psutil.Process] = []
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        tree = [root, *root.children(recursive=True)]
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    for survivor in psutil.wait_procs(tree, 1)[1]:
        with suppress(psutil.Error):
            survivor.kill()


def running_order(names: list[str], rounds: int) -> list[str]:
    """Each round runs every trial once, so that a slow spell of the machine hits them all."""
    return [name for turn in range(rounds) for name in names[:: -1 if turn % 2 else 1]]
