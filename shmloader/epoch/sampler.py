"""The interface that says which samples form each batch, and how far an epoch has got."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..batch.records import BatchRequest, LoadedBatch
from ..errors import warn
from .splits import Split


class BatchSampler(ABC):
    """The batches of an epoch. It is `OrderSampler`, `TorchSampler` or `StreamSampler`.

    It is not PyTorch's class of the same name, which only groups indices.

    A position is a number that says how far the epoch has got. It starts at 0 and grows with each
    batch. Each kind of sampler chooses its own unit.
    """

    # Ranks must get equally many batches. So with several, a batch is yielded even if it is empty.
    world_size: int
    depth: int | None = None  # how many requests to keep pending, if the pipeline must not choose

    @property
    @abstractmethod
    def samples(self) -> int:
        """About how many samples this rank loads in an epoch."""

    @property
    def lookahead(self) -> int:
        """How many samples the readers need to know of in advance, beyond the usual prefetch."""
        return 0

    @abstractmethod
    def requests(self, epoch: int, position: int = 0) -> Iterator[BatchRequest]:
        """Yield the batches of `epoch`, from `position` on."""

    def requests_after(self, epoch: int) -> Iterator[BatchRequest]:
        """Yield the batches of later epochs, if they are known, for persistent workers."""
        return iter(())

    def keys_used(self) -> Sequence[Any] | None:
        """Return keys of which all ranks together load most in an epoch, if any are known."""
        return None

    def for_layout(self) -> BatchSampler | None:
        """Return a sampler whose batches may be loaded only to learn the shapes of the samples.

        A rank needs it to yield an empty batch when it has no sample of its own that loads.
        """
        return None

    def note_start(self) -> Exception | None:
        """Learn that the workers are running, and have been asked for nothing of this epoch yet.

        Returns any error that `iter()` is to raise.
        """
        return None

    def note_result(self, batch: LoadedBatch) -> LoadedBatch:
        """Receive each batch, in order. Returns that batch, or an error that takes its place."""
        return batch

    @abstractmethod
    def batches_left(self, position: int) -> int:
        """Count the batches from `position` to the end of the epoch."""

    @abstractmethod
    def next_position(self, position: int) -> int | None:
        """Return the position after the batch at `position`, or None if there is no such batch."""

    @abstractmethod
    def is_known_to_end(self, position: int) -> bool:
        """Return True if it is already certain that there is no batch at `position`."""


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
