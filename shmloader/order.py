"""Which samples an epoch holds, in which order, and with which seeds.

Only integer arithmetic defined here is used, never NumPy's generators, so the order is the same
under every release of NumPy. Changing any value that this module returns needs a new `VERSION`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 1

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SHUFFLE, _SAMPLE, _SUBSTITUTE = 1, 2, 3  # keep the uses of one seed apart
_MOST_SUBSTITUTES = 32
_PRIME = 2**61 - 1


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


def permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    keys = np.arange(size, dtype=np.uint64)
    keys *= np.uint64(_GOLDEN)
    keys += np.uint64(mix(_SHUFFLE, seed, epoch))
    # No two keys are equal, so every sorting algorithm gives the same answer.
    return np.argsort(_scramble(keys)).astype(np.int64, copy=False)


class Step(NamedTuple):
    """One batch of one epoch."""

    epoch: int
    number: int
    start: int  # the first sample's position in the epoch
    indices: NDArray[np.int64]


@dataclass(frozen=True)
class Order:
    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int

    @property
    def samples(self) -> int:
        """Samples in an epoch."""
        return self.size - self.size % self.batch_size if self.drop_last else self.size

    @property
    def batches(self) -> int:
        return -(-self.samples // self.batch_size)

    def steps(self, epoch: int, first: int = 0) -> Iterator[Step]:
        shuffled = permutation(self.size, self.seed, epoch) if self.shuffle else None
        for number in range(first, self.batches):
            start = number * self.batch_size
            stop = min(start + self.batch_size, self.size)
            if shuffled is None:
                yield Step(epoch, number, start, np.arange(start, stop, dtype=np.int64))
            else:
                yield Step(epoch, number, start, shuffled[start:stop])
