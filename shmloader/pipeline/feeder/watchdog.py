"""Detects reads and decodes that take too long."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...errors import Failure
from ..backends.worker_group import NOTICE_AFTER, slow_start
from ..job import Job
from .decoder_pool import DecoderPool
from .readers import Readers
from .scheduler import Task

Stage = Readers | DecoderPool


class Watchdog:
    """Fails tasks that exceed `sample_timeout`. With no timeout, it warns once of a slow one."""

    def __init__(
        self, job: Job, readers: Readers, decoders: DecoderPool, warn: Callable[[str], None]
    ) -> None:
        self._timeout, self._name = job.options.sample_timeout, job.source.name
        self._limit = self._timeout or NOTICE_AFTER
        self.interval = min(max(self._limit / 10, 0.005), 0.25)
        self._stages: dict[str, Stage] = {"reading": readers, "decoding": decoders}
        if job.source.traits.is_stateful and not self._timeout:
            self._stages = {}  # a stream may well be slow, and its worker cannot be given up
        self._starting = decoders.starting
        self._warn: Callable[[str], None] | None = warn  # it is used once
        self._checked = self._awake_since = time.monotonic()

    def check(self, *, is_paused: bool) -> None:
        """Look for slow tasks, at most once in each `interval`."""
        now = time.monotonic()
        if is_paused:
            self._awake_since = now
        if now < self._checked + self.interval:
            return
        if now > self._checked + 2 * self.interval + 0.5:
            self._awake_since = now  # time while suspended, as by Ctrl-Z, does not count
        self._checked = now
        for name, stage in self._stages.items():
            for task, started in list(stage.in_progress()):
                if now - max(started, self._awake_since) > self._limit:
                    self._act(name, stage, task)
        if now - max(min(self._starting(), default=now), self._awake_since) > self._limit:
            self._warn_once(slow_start("A worker's worker_init_fn has not returned", self._limit))

    def _act(self, name: str, stage: Stage, task: Task) -> None:
        if self._timeout:
            stage.give_up(task, Failure(f"{name} it timed out (sample_timeout={self._timeout:g})"))
        else:
            self._warn_once(
                f"{name.title()} {self._name(task.index)} has taken over {self._limit:.0f} s. "
                "Pass sample_timeout= to give up on such samples."
            )

    def _warn_once(self, text: str) -> None:
        if self._warn:
            self._warn(text)
            self._warn = None
