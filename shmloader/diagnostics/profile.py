"""Adds up the times of an epoch's timed tasks."""

from __future__ import annotations

from collections import Counter

from ..stats import StepTime
from .timing import DECODING, OTHER, PLAN, Timing

LARGE = 2_000_000  # pixels; a model's input seldom has a tenth of them


class Profile:
    """The totals of some tasks. The times are nanoseconds."""

    def __init__(self) -> None:
        self.images = 0
        self.cpu: Counter[str] = Counter()  # by part
        self.wall: Counter[str] = Counter()
        # For each part, the images for which it took most of the wall time. A busy machine can
        # inflate a sum of wall times, but it does not interrupt the same short part every time.
        self.led: Counter[str] = Counter()
        self.files: Counter[str] = Counter()  # by format
        self.decoding: Counter[str] = Counter()  # CPU time, by format
        self.pixels = 0
        self.large_files = self.large_pixels = 0
        self.large_cpu = 0  # for decoding those files, and for their plans

    def add(self, timing: Timing) -> None:
        self.images += timing.images
        total = sum(wall for _, wall in timing.parts.values())
        for part, (cpu, wall) in timing.parts.items():
            self.cpu[part] += cpu
            self.wall[part] += wall
            self.led[part] += timing.images if wall > total / 2 else 0
        decoding, plan = (timing.parts.get(part, [0])[0] for part in (DECODING, PLAN))
        all_pixels = max(1, sum(pixels for _, pixels in timing.files))
        for format, pixels in timing.files:  # the files of one task share its time by their size
            self.files[format] += 1
            self.pixels += pixels
            self.decoding[format] += decoding * pixels // all_pixels
            if pixels >= LARGE:
                self.large_files += 1
                self.large_pixels += pixels
                self.large_cpu += (decoding + plan) * pixels // all_pixels

    @property
    def steps(self) -> list[str]:
        """The names of the steps, in the order in which they were first seen."""
        return [part for part in self.cpu if part not in (DECODING, PLAN, OTHER)]

    @property
    def megapixels(self) -> float | None:
        """The mean size of a file."""
        return self.pixels / self.files.total() / 1e6 if self.files else None

    def share(self, cpu: int) -> float:
        """Return the share that these nanoseconds have of all CPU time."""
        return cpu / max(1, self.cpu.total())

    def milliseconds(self, nanoseconds: int) -> float:
        """Return a total as the time for one image."""
        return nanoseconds / max(1, self.images) / 1e6

    def step_times(self) -> dict[str, StepTime]:
        scale = 1e9 * self.images
        parts = [part for part in (DECODING, *self.steps, PLAN, OTHER) if part in self.cpu]
        return {part: StepTime(self.cpu[part] / scale, self.wall[part] / scale) for part in parts}
