"""Derives seeds and random choices from the loader's seed, by hashing.

Only the integer arithmetic in this file is used, so the results are the same under every release
of NumPy. Saved states rely on them: changing a result needs a new `epoch.order.VERSION`.
"""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Each use of the loader's seed hashes in its own number, which keeps the uses independent.
SHUFFLE, _SAMPLE, _SUBSTITUTE, BLOCKS, DELAYS, SPARES, _DRAWS = 1, 2, 3, 4, 5, 6, 7

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
MOST_SUBSTITUTES = 32
_PRIME = 2**61 - 1
SPLIT = 100  # for the seed of `dataset.split`, which users often give to the loader too


def _scramble(word: Any) -> Any:
    """SplitMix64's output function, a bijection on 64-bit words: an int or a uint64 array."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB & _MASK
    return word ^ (word >> 31)


def mix_in_python(*words: int) -> int:
    """Hash integers to 64 bits."""
    state = 0
    for word in words:
        state = _scramble((state + word + _GOLDEN) & _MASK)
    return state


try:
    from ._seeding import mix as mix
except ImportError:
    mix = mix_in_python


def sample_seed(seed: int, epoch: int, place: int, index: int) -> int:
    """Return the seed for the augmentation of sample `index`, at `place` in the epoch."""
    return mix(_SAMPLE, seed, epoch, place, index)


class WeightedChoice:
    """Draws samples with replacement, in proportion to their integer weights.

    Each sample owns a range of numbers that is as long as its weight. A draw picks one number.
    """

    def __init__(self, weights: NDArray[np.uint64]) -> None:
        self.size = len(weights)
        self._ends = weights.cumsum()

    @functools.cached_property
    def digest(self) -> str:
        """Text that identifies the weights."""
        import hashlib  # slow to import

        return hashlib.blake2b(self._ends.astype("<u8", copy=False).data, digest_size=8).hexdigest()

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        """Return the samples at the places from `start` to `stop` in the epoch."""
        numbers = _random_words(start, stop, mix(_DRAWS, seed, epoch)) % self._ends[-1]
        return np.asarray(self._ends.searchsorted(numbers, "right"), np.int64)

    def likely(self, draws: int) -> list[int] | None:
        """Return the samples that have a weight, unless most would be missed by so few draws."""
        samples = np.flatnonzero(np.diff(self._ends, prepend=np.uint64(0)))
        return samples.tolist() if 2 * draws >= len(samples) else None

    def others(self, index: int, key: int) -> Iterator[int]:
        """Draw samples other than `index`, each at most once. `key` decides which."""
        left, removed = int(self._ends[-1]), []
        for attempt in range(MOST_SUBSTITUTES):
            start, stop = int(self._ends[index - 1]) if index else 0, int(self._ends[index])
            removed.append((start, stop))
            if not (left := left - (stop - start)):
                return
            number = mix(key, attempt) % left
            for start, stop in sorted(removed):
                number += stop - start if number >= start else 0
            yield (index := int(self._ends.searchsorted(np.uint64(number), "right")))


def substitutes(
    seed: int, epoch: int, place: int, failed: int, among: int | Sequence[Any] | WeightedChoice
) -> Iterator[Any]:
    """Yield the samples to try in place of `failed`.

    `among` is the dataset's size if any sample may be used, or else those that may be used.
    """
    if isinstance(among, WeightedChoice):
        yield from among.others(failed, mix(_SUBSTITUTE, seed, epoch, place))
        return
    others = among - 1 if isinstance(among, int) else len(among)
    for attempt in range(min(others, MOST_SUBSTITUTES)):
        # A prime stride repeats nothing, and leaves a run of bad neighbours behind.
        offset = (mix(_SUBSTITUTE, seed, epoch, place) + attempt * _PRIME) % others
        yield (failed + 1 + offset) % among if isinstance(among, int) else among[offset]


def sort_keys(size: int, *words: int) -> NDArray[np.uint64]:
    """Return `size` distinct random numbers. Sorting by them shuffles."""
    return _random_words(0, size, mix(*words))


def _random_words(start: int, stop: int, state: int) -> NDArray[np.uint64]:
    """Return a part of SplitMix64's stream."""
    keys = np.arange(start, stop, dtype=np.uint64)
    keys *= np.uint64(_GOLDEN)
    keys += np.uint64(state)
    return _scramble(keys)  # type: ignore[no-any-return]


class _ThreadStream(threading.local):
    seed: int | None = None
    generator: random.Random | None = None


_stream = _ThreadStream()


def set_sample_seed(seed: int | None) -> None:
    """Give the built-in steps in this thread a generator of their own, or take it away (None)."""
    _stream.seed, _stream.generator = seed, None


def uniform_source() -> Callable[[], float]:
    """Return the function that the built-in steps draw from. By default it is `random.random`."""
    if _stream.generator is None:
        if _stream.seed is None:
            return random.random
        _stream.generator = random.Random(_stream.seed)
    return _stream.generator.random
