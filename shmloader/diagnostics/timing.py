"""Times the parts of the work on some of the images: decoding, the plan, and each step.

A part's time leaves out the parts that run inside it. Pixels are computed only when something
needs them, so without that rule a step would be charged for the decoding that it forced.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, ParamSpec, TypeVar

# These names have spaces, so that no function or class can have one of them.
DECODING = "file decoding"
PLAN = "crop, resize and convert"
OTHER = "other work"

_FIRST_IMAGES = 8  # each worker times these in every epoch, so that a short epoch has figures too
_LEAST_SKIPPED = 16  # tasks between two timed ones; the period is odd, as data often alternates
_LEAST_GAP = 100_000_000  # nanoseconds of such work, which keeps the cost low for quick images
_WAITING = 10  # a task that mostly waits counts for this many times less than its wall time

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_UNTIMED = nullcontext()


class Timing(NamedTuple):
    """The times of one task, which is a sample, a native run or a whole collated batch."""

    images: int
    is_first: bool  # a worker's first task also pays for imports and tables
    parts: dict[str, list[int]]  # each part's CPU and wall nanoseconds
    files: list[tuple[str, int]]  # the format and the number of pixels of each file it opened


class Stopwatch:
    """Times one task. Within its `with` block, it is the thread's `current.stopwatch`."""

    def __init__(self, on_done: Callable[[Stopwatch], None]) -> None:
        self.images = 1
        self.parts: dict[str, list[int]] = {}
        self.files: list[tuple[str, int]] = []
        self._on_done = on_done
        self._running = [0, 0]
        self._cpu = self._wall = 0

    def __enter__(self) -> None:
        self._outer, current.stopwatch = current.stopwatch, self
        self._switch(self.parts.setdefault(OTHER, [0, 0]))

    def __exit__(self, error: object, *_: object) -> None:
        current.stopwatch = self._outer
        self._switch([0, 0])
        if error is None and self.images:
            self._on_done(self)

    def call(
        self,
        part: str,
        function: Callable[_Arguments, _Result],
        /,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Call a function, and add its time to the part with this name."""
        outer, inner = self._running, self.parts.setdefault(part, [0, 0])
        if inner is outer:
            return function(*arguments, **keywords)
        self._switch(inner)
        try:
            return function(*arguments, **keywords)
        finally:
            self._switch(outer)

    def move(self, part: str, cpu: int, wall: int) -> None:
        """Move nanoseconds that native code has measured from the running part to this one."""
        times = self.parts.setdefault(part, [0, 0])
        for clock, nanoseconds in enumerate((cpu, wall)):
            times[clock] += nanoseconds
            self._running[clock] -= nanoseconds

    def _switch(self, part: list[int]) -> None:
        cpu, wall = time.thread_time_ns(), time.monotonic_ns()
        self._running[0] += cpu - self._cpu
        self._running[1] += wall - self._wall
        self._running, self._cpu, self._wall = part, cpu, wall


class _Current(threading.local):
    stopwatch: Stopwatch | None = None


current = _Current()


def timed(part: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Return a decorator that adds a function's time to this part, in tasks that are timed."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if stopwatch := current.stopwatch:
                return stopwatch.call(part, function, *arguments, **keywords)
            return function(*arguments, **keywords)

        return call

    return decorate


def note_file(format: str | None, size: tuple[int, int]) -> None:
    """Record a file that the task decodes. `format` is Pillow's name for it."""
    if stopwatch := current.stopwatch:
        name = "JPEG" if format == "MPO" else str(format)  # many cameras' JPEGs are MPO to Pillow
        stopwatch.files.append((name, size[0] * size[1]))


def note_images(count: int) -> None:
    """Record that the task has loaded this many images, and not one."""
    if stopwatch := current.stopwatch:
        stopwatch.images = count


class TaskTimer:
    """Chooses which of a worker's tasks are timed, and keeps their times. It draws no numbers."""

    def __init__(self) -> None:
        self._timings: list[Timing] = []
        self._is_first = True
        self._epoch = self._images = self._to_skip = 0

    def task(self, epoch: int) -> AbstractContextManager[None]:
        """Load and write a task within this block. One that raises is left out."""
        if epoch != self._epoch:
            self._epoch, self._images, self._to_skip = epoch, 0, 0
        if self._to_skip:
            self._to_skip -= 1
            return _UNTIMED
        return Stopwatch(self._keep)

    def take(self) -> list[Timing]:
        """Return the times since the last call."""
        taken, self._timings = self._timings, []
        return taken

    def _keep(self, done: Stopwatch) -> None:
        self._timings.append(Timing(done.images, self._is_first, done.parts, done.files))
        self._images += 0 if self._is_first else done.images
        self._is_first = False
        if self._images >= _FIRST_IMAGES:
            cpu, wall = map(sum, zip(*done.parts.values(), strict=True))
            nanoseconds = max(cpu, wall // _WAITING)
            self._to_skip = max(_LEAST_SKIPPED, _LEAST_GAP // max(1, nanoseconds) // 2 * 2)
