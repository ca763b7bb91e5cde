"""What a PyTorch sampler gives for one batch, and the keys that may replace a failed one."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..rng.seeds import MOST_SUBSTITUTES, SPARES, mix

_POOL = 4096  # keys


def is_index_list(key: Any) -> bool:
    """Return whether a key selects several samples, as a BatchSampler's does in `sampler=`."""
    if isinstance(key, np.ndarray | torch.Tensor):
        key = key.tolist()
    return isinstance(key, list) and all(isinstance(item, numbers.Integral) for item in key)


def members(keys: Sequence[Any], *, batched: bool) -> list[Any]:
    """Return one key for each sample of a batch."""
    return list(keys[0] if not batched and is_index_list(keys[0]) else keys)


def like(key: Any, indices: list[Any]) -> Any:
    """Return an index list of the same type as `key`."""
    if isinstance(key, torch.Tensor):
        return torch.tensor(indices, dtype=key.dtype)
    return np.array(indices, key.dtype) if isinstance(key, np.ndarray) else indices


def alone(keys: Any) -> Any:
    """Return keys that can be pickled without the whole tensor of which they may be a part."""
    if type(keys) is list and keys and isinstance(keys[0], torch.Tensor | list):
        return list(map(alone, keys))
    return keys.clone() if type(keys) is torch.Tensor else keys


class SparePool:
    """A bounded random sample of the keys that a sampler has given so far.

    Any other key may belong to held-out data, so it must never replace a failed sample.
    """

    def __init__(self, seed: int) -> None:
        self.first: list[Any] = []  # for the batches that come before there are enough
        self._seed, self._added = seed, 0
        self._keys: list[Any] = []

    @property
    def has_enough(self) -> bool:
        return self._added >= MOST_SUBSTITUTES

    def add(self, keys: list[Any]) -> None:
        self.first += keys[: MOST_SUBSTITUTES - len(self.first)]
        for key in keys:
            self._added += 1
            if self._added <= _POOL:
                self._keys.append(key)
            else:
                self._keys[mix(SPARES, self._seed, self._added) % _POOL] = key

    def choose(self) -> list[Any]:
        """Return the spares for the latest batch. Early on, that is `first`, which still grows."""
        if not self.has_enough:
            return self.first
        start, count = mix(SPARES, self._seed, self._added), len(self._keys)
        stride = count // MOST_SUBSTITUTES
        return [self._keys[(start + n * stride) % count] for n in range(MOST_SUBSTITUTES)]
