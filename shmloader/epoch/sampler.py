"""The interface that says which samples form each batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..batch.records import BatchRequest, LoadedBatch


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
