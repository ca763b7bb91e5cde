"""The core loaders' order: which samples form each batch of an epoch, on each rank.

The order is a function of the seed, the epoch and the epoch's splits alone. Saved states rely on
that, so changing any value that this module or `splits` returns needs a new `VERSION`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ..batch.records import BatchRequest
from ..errors import OptionError
from ..rng.seeds import BLOCKS, DELAYS, SHUFFLE, WeightedChoice, mix, sort_keys
from .sampler import BatchSampler
from .splits import Split, continued, count, part, share

VERSION = 1

_BLOCK_BYTES = 64 << 20  # a hard disk reads for 50 times as long as it seeks
_BLOCK_SAMPLES, _MOST_BLOCK_SAMPLES = 512, 8192  # if their size is unknown; if they are tiny
BLOCKS_MIXED = 4


def permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # No two keys are equal, so every sorting algorithm gives the same answer.
    return np.argsort(sort_keys(size, SHUFFLE, seed, epoch)).astype(np.int64, copy=False)


def block_length(mean_bytes: float | None) -> int:
    """Return the number of samples in a block, for shuffle="blocks"."""
    if mean_bytes is None:
        return _BLOCK_SAMPLES
    return max(1, min(_MOST_BLOCK_SAMPLES, _BLOCK_BYTES // max(1, int(mean_bytes))))


def block_permutation(
    size: int, block: int, seed: int, epoch: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Shuffle by blocks. Returns two arrays with one value for each position in the epoch.

    The first says where that sample is stored, and the second when it is read (its "turn").
    Blocks are read in random order. Each sample is then delayed by up to BLOCKS_MIXED blocks.
    """
    numbers = np.arange(size, dtype=np.int64)
    blocks = (numbers + mix(BLOCKS, seed, epoch) % block) // block  # the cuts move every epoch
    stored = np.argsort(sort_keys(size // block + 2, BLOCKS, seed, epoch)[blocks], kind="stable")
    delays = sort_keys(size, DELAYS, seed, epoch) % np.uint64(BLOCKS_MIXED * block)
    turns = np.argsort(numbers + delays.astype(np.int64), kind="stable").astype(np.int64)
    return stored[turns].astype(np.int64), turns


@dataclass(frozen=True)
class OrderSampler(BatchSampler):
    """Takes the samples in order, shuffled or by weight, and splits them among the ranks.

    A position counts the samples that all ranks together have had. What follows depends only on
    the position. So it is all that a saved state needs, even for another number of ranks.

    With `splits`, each rank takes its batches from its own blocks instead, and a saved state needs
    the splits too.
    """

    size: int  # of an epoch, on all ranks together
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    block: int = 0  # samples in a block, with shuffle="blocks"
    # Returns the indices in the order that their samples are stored, or None if that is ascending.
    stored_order: Callable[[], NDArray[np.int64] | None] = field(
        default=lambda: None, compare=False
    )
    rank: int = 0
    world_size: int = 1
    splits: tuple[Split, ...] = ()  # of the current epoch; with none, the ranks share every block
    weights: WeightedChoice | None = None
    may_be_empty: bool = False  # whether a rank may get no sample in the epoch's last batch

    @property
    def samples(self) -> int:
        most = -(-self.size // self.world_size)
        return self.batches_left(0) * self.batch_size if self.drop_last else most

    @property
    def lookahead(self) -> int:
        return (BLOCKS_MIXED + 1) * self.block // (1 if self.splits else self.world_size)

    def batches_left(self, position: int) -> int:
        left, full = self.size - position, self.batch_size * self.world_size
        batches = left // full if self.drop_last else -(-left // full)
        if left < batches * self.world_size and not self.may_be_empty:
            remedy = "a larger batch_size" if left > self.world_size else "use fewer ranks"
            raise OptionError(
                f"{left} samples cannot give each of {self.world_size} ranks the same number of "
                f"batches of up to {self.batch_size}. Pass drop_last=True, or {remedy}. "
                "To keep every sample, pass pad_last=True."
            )
        return batches

    def next_position(self, position: int) -> int | None:
        if not (batches := self.batches_left(position)):
            return None
        # Otherwise each later batch needs a sample for every rank.
        most = self.size if self.may_be_empty else self.size - (batches - 1) * self.world_size
        return min(position + self.batch_size * self.world_size, most)

    def is_known_to_end(self, position: int) -> bool:
        return not self.batches_left(position)

    def requests(self, epoch: int, position: int = 0) -> Iterator[BatchRequest]:
        if self.block:
            yield from self._block_requests(epoch, position)
            return
        is_shuffled = self.shuffle and not self.weights
        shuffled = permutation(self.size, self.seed, epoch) if is_shuffled else None
        for at, start, stop, _ in self._spans(position):
            if self.weights:
                indices = self.weights.draw(self.seed, epoch, start, stop)
            else:
                indices = np.arange(start, stop) if shuffled is None else shuffled[start:stop]
            yield BatchRequest(epoch, at, start, indices)

    def requests_after(self, epoch: int) -> Iterator[BatchRequest]:
        with suppress(OptionError):  # a resumed epoch may split evenly where a whole one does not
            for later in itertools.count(epoch + 1) if self.batches_left(0) else ():
                yield from self.requests(later)

    def keys_used(self) -> Sequence[int] | None:
        keys = self.weights.likely(self.size) if self.weights else range(self.size)
        return None if self.block else keys  # blocks are read in order anyway

    def for_layout(self) -> OrderSampler | None:
        if not self.may_be_empty:
            return None
        # It is shuffled, because bad files are often neighbours.
        return replace(self, batch_size=1, shuffle=True, rank=0, world_size=1, splits=())

    def _block_requests(self, epoch: int, position: int) -> Iterator[BatchRequest]:
        indices, turns = block_permutation(self.size, self.block, self.seed, epoch)
        if (stored := self.stored_order()) is not None:
            indices = stored[indices]
        most = self.batches_left(position) * self.batch_size
        if self.splits:
            splits = continued(self.splits, position, self.world_size)
            done = count(position - splits[-1].position, self.rank, self.world_size)
            places = share(turns, splits, self.rank)[done : done + most]
        else:  # the state has format 1, in which every rank reads a part of every block
            places = np.arange(min(self.size, position + most * self.world_size))
        # For each sample, the lowest turn that is still to come. Readers may read all below it.
        settled = np.minimum.accumulate(np.append(turns[places], self.size)[::-1])[::-1]
        taken = 0  # of `places`
        for at, start, stop, end in self._spans(position):
            first, taken = (taken, taken + stop - start) if self.splits else (start, end)
            own = places[first : first + stop - start]
            yield BatchRequest(
                epoch, at, start, indices[own], turns[own], int(settled[taken]), places=own
            )

    def _spans(self, position: int) -> Iterator[tuple[int, int, int, int]]:
        """For each batch: its position, this rank's start and stop, and the next position."""
        while (end := self.next_position(position)) is not None:
            rows = part(end - position, self.rank, self.world_size)
            yield position, position + rows.start, position + rows.stop, end
            position = end
