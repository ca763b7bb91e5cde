"""Derives seeds and random choices from the loader's seed, by hashing.

Only the integer arithmetic in this file is used, so the results are the same under every release
of NumPy. Saved states rely on them: changing a result needs a new `epoch.order.VERSION`.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Each use of the loader's seed hashes in its own number, which keeps the uses independent.
SHUFFLE, _SAMPLE, _SUBSTITUTE, BLOCKS, DELAYS, SPARES = 1, 2, 3, 4, 5, 6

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


def mix(*words: int) -> int:
    """Hash integers to 64 bits."""
    state = 0
    for word in words:
        state = _scramble((state + word + _GOLDEN) & _MASK)
    return state


def sample_seed(seed: int, epoch: int, place: int, index: int) -> int:
    """Return the seed for the augmentation of sample `index`, at `place` in the epoch."""
    return mix(_SAMPLE, seed, epoch, place, index)


def substitutes(
    seed: int, epoch: int, place: int, failed: int, among: int | Sequence[Any]
) -> Iterator[Any]:
    """Yield the samples to try in place of `failed`.

    `among` is the dataset's size if any sample may be used, or else those that may be used.
    """
    others = among - 1 if isinstance(among, int) else len(among)
    for attempt in range(min(others, MOST_SUBSTITUTES)):
        # A prime stride repeats nothing, and leaves a run of bad neighbours behind.
        offset = (mix(_SUBSTITUTE, seed, epoch, place) + attempt * _PRIME) % others
        yield (failed + 1 + offset) % among if isinstance(among, int) else among[offset]


def sort_keys(size: int, *words: int) -> NDArray[np.uint64]:
    """Return `size` distinct random numbers. Sorting by them shuffles."""
    keys = np.arange(size, dtype=np.uint64)
    keys *= np.uint64(_GOLDEN)
    keys += np.uint64(mix(*words))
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
