"""Which epoch comes next, and how far the latest one has got."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..errors import warn
from .splits import Split


@dataclass
class Progress:
    """An epoch and a position in it. When the epoch ends, it is set to the start of the next."""

    epoch: int = 0
    position: int = 0
    splits: tuple[Split, ...] = ()  # with shuffle="blocks"; only those before `position` count


class EpochTracker:
    """Decides which epoch each `iter()` starts.

    On a single rank, every `iter()` starts a new epoch. With several ranks, only a finished epoch
    counts, so that one rank's look at a batch cannot put it out of step with the others.
    """

    def __init__(self, *, has_other_ranks: bool) -> None:
        self._has_other_ranks = has_other_ranks
        self._next = Progress()
        self._running: Progress | None = None

    @property
    def latest(self) -> Progress:
        return self._running or self._next

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. If a loaded state is in that epoch, its position is kept."""
        self._notice_finish()
        self.load(self._next if epoch == self._next.epoch else Progress(epoch))

    def load(self, progress: Progress) -> None:
        self._next, self._running = progress, None

    def upcoming(self) -> Progress:
        """Return where the next iterator begins. Pass it to `start` once that iterator exists."""
        if not self._notice_finish() and self._has_other_ranks and self._running:
            warn(
                f"Epoch {self._next.epoch} was left unfinished, and starts again so that the ranks "
                "stay in step. To move on after a break, call set_epoch() on every rank."
            )
        return replace(self._next)

    def start(self, progress: Progress) -> None:
        self._running = progress
        if not self._has_other_ranks:
            self._next = Progress(progress.epoch + 1)

    def _notice_finish(self) -> bool:
        running = self._running
        if not self._has_other_ranks or not running or running.epoch == self._next.epoch:
            return False
        self.load(replace(running))
        return True
