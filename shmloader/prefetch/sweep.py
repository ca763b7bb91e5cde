"""Reads a dataset's files once in the order of their inodes, which spares a hard disk its seeks."""

from __future__ import annotations

import mmap
import os
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from ..storage import files

_THREADS = 3  # a few reads are queued, so that the disk does not idle
_FILES_AT_ONCE, _BYTES_AT_ONCE = 64, 16 << 20
_GAIN = 2  # it goes on only while it is this many times as fast as reading in the sampler's order
_GRACE = 1.0  # seconds by which it may fall behind that, as while other reads are still under way
_PREPARING = 0.25  # what listing a file, or asking for its size, counts for beside reading it


class _Bar(tqdm):  # type: ignore[type-arg]
    """By default tqdm leaves a thread running, and fixes the start method of multiprocessing."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class _StandardError:
    """The script may never write there itself, so a closed or full stream must not stop it."""

    def write(self, text: str) -> None:
        with suppress(Exception):
            sys.stderr.write(text)
            sys.stderr.flush()


class Sweep:
    """One sweep, which is done in turns. It reads nothing unless all the files fit in `room`."""

    def __init__(self, paths: Iterable[list[str]], room: Callable[[], int]) -> None:
        """`paths` has those of each sample."""
        self.bytes_read = self._total = 0
        self.has_ended = False
        self._steps = self._run(paths, room)

    def take_turn(self, random_speed: float, must_stop: Callable[[], bool]) -> bool:
        """Go on until `must_stop`. Returns False if it stopped early, because it gains too little.

        `random_speed` is the files per second of reads in the sampler's order.
        """
        credit, since = _GRACE, time.monotonic()
        self.has_ended = True  # an exception ends the generator
        with self._bar() as bar:
            for done in self._steps:
                bar.total = self._total or None
                bar.update(self.bytes_read - bar.n)
                now = time.monotonic()
                credit = min(_GRACE, credit + done / (_GAIN * random_speed) - (now - since))
                since = now
                if credit < 0 or must_stop():
                    self.has_ended = False
                    break
        return credit >= 0

    def _bar(self) -> Any:
        return _Bar(
            desc="shmloader: reading the files in disk order",
            file=_StandardError(),
            ncols=shutil.get_terminal_size().columns - 1,
            initial=self.bytes_read,
            unit="B",
            unit_scale=True,
            leave=False,
            mininterval=0.5,
            miniters=0,
        )

    def _run(
        self, paths: Iterable[list[str]], room: Callable[[], int]
    ) -> Generator[float, None, None]:
        """Yield the worth of each small piece of work, as a number of files."""
        names: dict[str, set[str]] = defaultdict(set)
        for of_sample in paths:
            for folder, name in map(os.path.split, of_sample):
                names[folder].add(name)
            yield _PREPARING
        # A listing gives the inodes with no seek for each. In their order, `stat` needs few too.
        found: list[tuple[int, int, str]] = []
        while names:
            yield from _list(*names.popitem(), found)
        found.sort()
        memory, total, most = 0, 0, room()
        for _, _, path in found:
            with suppress(OSError):
                size = min(os.stat(path).st_size, files.MOST_PULLED)
                memory, total = memory + size + -size % mmap.PAGESIZE, total + size
            if memory > most:
                return
            yield _PREPARING
        self._total = total
        count = max(_THREADS, min(_FILES_AT_ONCE, _BYTES_AT_ONCE * len(found) // max(1, total)))
        for start in range(0, len(found), count):
            some = [path for _, _, path in found[start : start + count]]
            self.bytes_read += files.pull_all(some, _THREADS)
            yield len(some)


def _list(
    folder: str, wanted: set[str], found: list[tuple[int, int, str]]
) -> Generator[float, None, None]:
    """Add the device, inode and path of each wanted file to `found`."""
    with suppress(OSError):
        device = os.stat(folder or ".").st_dev
        with os.scandir(folder or ".") as listing:
            for entry in listing:
                with suppress(OSError):  # a broken link
                    if entry.name in wanted and entry.is_symlink():
                        found.append((entry.stat().st_dev, entry.stat().st_ino, entry.path))
                    elif entry.name in wanted:
                        found.append((device, entry.inode(), entry.path))
                yield _PREPARING
