"""Which samples an epoch holds, in which order, and with which seeds.

Only integer arithmetic defined here is used, never NumPy's generators, so the order is the same
under every release of NumPy. Changing any value that this module returns needs a new `VERSION`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .errors import OptionError

VERSION = 1

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SHUFFLE, _SAMPLE, _SUBSTITUTE, _BLOCKS, _DELAYS = 1, 2, 3, 4, 5  # keep the uses of one seed apart
_MOST_SUBSTITUTES = 32
_PRIME = 2**61 - 1
_BLOCK_BYTES = 64 << 20  # a hard disk reads for 50 times as long as it seeks
_BLOCK_SAMPLES, _MOST_BLOCK_SAMPLES = 512, 8192  # if their size is unknown; if they are tiny
BLOCKS_MIXED = 4


def _scramble(word: Any) -> Any:
    """SplitMix64's output function, a bijection on 64-bit words: an int or a uint64 array."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB & _MASK
    return word ^ (word >> 31)


def mix(*words: int) -> int:
    """Hash integers to 64 bits."""
    state = 0
    for word in words:
        state = _scramble((state + word + _GOLDEN) & _MASK)
    return state


def sample_seed(seed: int, epoch: int, position: int, index: int) -> int:
    return mix(_SAMPLE, seed, epoch, position, index)


def substitute(
    size: int, seed: int, epoch: int, position: int, failed: int, attempt: int
) -> int | None:
    """A sample to try in place of `failed`: another for each attempt, and None in the end."""
    others = size - 1
    if attempt >= min(others, _MOST_SUBSTITUTES):
        return None
    # A prime stride repeats nothing, and leaves a run of bad neighbours behind.
    offset = (mix(_SUBSTITUTE, seed, epoch, position) + attempt * _PRIME) % others
    return (failed + 1 + offset) % size


def _keys(size: int, *words: int) -> NDArray[np.uint64]:
    keys = np.arange(size, dtype=np.uint64)
    keys *= np.uint64(_GOLDEN)
    keys += np.uint64(mix(*words))
    return _scramble(keys)  # type: ignore[no-any-return]


def permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # No two keys are equal, so every sorting algorithm gives the same answer.
    return np.argsort(_keys(size, _SHUFFLE, seed, epoch)).astype(np.int64, copy=False)


def block_length(mean_bytes: float | None) -> int:
    if mean_bytes is None:
        return _BLOCK_SAMPLES
    return max(1, min(_MOST_BLOCK_SAMPLES, _BLOCK_BYTES // max(1, int(mean_bytes))))


def block_permutation(
    size: int, block: int, seed: int, epoch: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each position in the epoch: its sample's place in storage, and its turn to be read.

    Blocks are read in random order. Each sample then waits for up to BLOCKS_MIXED blocks to pass.
    """
    count = np.arange(size, dtype=np.int64)
    blocks = (count + mix(_BLOCKS, seed, epoch) % block) // block  # the cuts move every epoch
    places = np.argsort(_keys(size // block + 2, _BLOCKS, seed, epoch)[blocks], kind="stable")
    delays = _keys(size, _DELAYS, seed, epoch) % np.uint64(BLOCKS_MIXED * block)
    turns = np.argsort(count + delays.astype(np.int64), kind="stable").astype(np.int64)
    return places[turns].astype(np.int64), turns


class Step(NamedTuple):
    """One batch of one epoch."""

    epoch: int
    begin: int  # how far the epoch has got, on all ranks together, before this step
    start: int  # the first sample's position in the epoch
    indices: NDArray[np.int64]
    turns: NDArray[np.int64] | None = None  # with blocks: when each is read
    settled: int = 0  # no later batch has a turn below this
    keys: bytes = b""  # for a dataset that makes a whole batch at once


class Course(Protocol):
    """The steps of an epoch, from an Order or from a user's sampler."""

    @property
    def size(self) -> int:
        """Of the dataset."""

    @property
    def rows(self) -> int:
        """The most that a batch has."""

    @property
    def samples(self) -> int:
        """About how many this process loads in an epoch."""

    @property
    def block(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def steps(self, epoch: int, begin: int = 0) -> Iterator[Step]: ...

    def steps_after(self, epoch: int) -> Iterator[Step]:
        """Those of later epochs, as far as they can be known."""

    def steps_left(self, begin: int) -> int: ...

    def end_of(self, begin: int) -> int | None:
        """Where the step that begins here ends. None if there is none."""

    def is_known_to_end(self, begin: int) -> bool: ...


@dataclass(frozen=True)
class Order:
    """Each step takes the next stretch of one order, and deals it out among the ranks.

    What follows a step depends only on where it ends. So that one number is all a saved state
    needs, and another number of ranks can go on from it.
    """

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    block: int = 0  # samples in a block, if it is blocks that are shuffled
    # The indices in the order that their samples are stored, or None if that is ascending.
    stored: Callable[[], NDArray[np.int64] | None] = field(default=lambda: None, compare=False)
    rank: int = 0
    world_size: int = 1

    @property
    def rows(self) -> int:
        return min(self.batch_size, self.size)

    @property
    def samples(self) -> int:
        share = -(-self.size // self.world_size)
        return self.batches * self.batch_size if self.drop_last else share

    @property
    def batches(self) -> int:
        return self.steps_left(0)

    def steps_left(self, begin: int) -> int:
        left, full = self.size - begin, self.batch_size * self.world_size
        steps = left // full if self.drop_last else -(-left // full)
        if left < steps * self.world_size:
            raise OptionError(
                f"{left} samples cannot give each of {self.world_size} ranks the same number of "
                f"batches of up to {self.batch_size}. Pass drop_last=True"
                + (
                    ", or a larger batch_size."
                    if left > self.world_size
                    else ", or use fewer ranks."
                )
            )
        return steps

    def end_of(self, begin: int) -> int | None:
        if not (steps := self.steps_left(begin)):
            return None
        # Each later step needs a sample for every rank.
        return min(
            begin + self.batch_size * self.world_size, self.size - (steps - 1) * self.world_size
        )

    def is_known_to_end(self, begin: int) -> bool:
        return not self.steps_left(begin)

    def steps(self, epoch: int, begin: int = 0) -> Iterator[Step]:
        if self.block:
            yield from self._block_steps(epoch, begin)
            return
        shuffled = permutation(self.size, self.seed, epoch) if self.shuffle else None
        for at, start, stop, _ in self._spans(begin):
            if shuffled is None:
                yield Step(epoch, at, start, np.arange(start, stop, dtype=np.int64))
            else:
                yield Step(epoch, at, start, shuffled[start:stop])

    def steps_after(self, epoch: int) -> Iterator[Step]:
        with suppress(OptionError):  # a resumed epoch may split evenly where a whole one does not
            for later in itertools.count(epoch + 1) if self.batches else ():
                yield from self.steps(later)

    def _block_steps(self, epoch: int, begin: int) -> Iterator[Step]:
        indices, turns = block_permutation(self.size, self.block, self.seed, epoch)
        if (stored := self.stored()) is not None:
            indices = stored[indices]
        last = begin + self.steps_left(begin) * self.batch_size * self.world_size
        settled = np.minimum.accumulate(np.append(turns[:last], self.size)[::-1])[::-1]
        for at, start, stop, end in self._spans(begin):
            rows = slice(start, stop)
            yield Step(epoch, at, start, indices[rows], turns[rows], int(settled[end]))

    def _spans(self, begin: int) -> Iterator[tuple[int, int, int, int]]:
        """Where each step begins, where this rank's share starts and stops, and where it ends."""
        while (end := self.end_of(begin)) is not None:
            start, stop = (
                begin + (end - begin) * rank // self.world_size
                for rank in (self.rank, self.rank + 1)
            )
            yield begin, start, stop, end
            begin = end
