"""Which epoch comes next, and how far the latest one has got."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace


@dataclass
class Progress:
    """An epoch's iterator keeps it up to date. After the last batch it names the next epoch."""

    epoch: int = 0
    position: int = 0


class EpochCounter:
    def __init__(self, *, in_step_with_others: bool) -> None:
        self._in_step = in_step_with_others
        self._next = Progress()
        self._running: Progress | None = None

    @property
    def latest(self) -> Progress:
        return self._running or self._next

    def choose(self, epoch: int) -> None:
        """Choosing the epoch that has been loaded keeps its position, as scripts set every one."""
        self._notice_finish()
        self.load(self._next if epoch == self._next.epoch else Progress(epoch))

    def load(self, progress: Progress) -> None:
        self._next, self._running = progress, None

    def propose(self) -> Progress:
        if not self._notice_finish() and self._in_step and self._running:
            warnings.warn(
                f"Epoch {self._next.epoch} was left unfinished, and starts again so that the ranks "
                "stay in step. To move on after a break, call set_epoch() on every rank.",
                stacklevel=3,
            )
        return replace(self._next)

    def start(self, progress: Progress) -> None:
        self._running = progress
        if not self._in_step:
            self._next = Progress(progress.epoch + 1)

    def _notice_finish(self) -> bool:
        if not self._in_step or not self._running or self._running.epoch == self._next.epoch:
            return False
        self.load(replace(self._running))
        return True
