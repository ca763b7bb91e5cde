"""Gives the pipeline the batches of a PyTorch sampler, and spare keys for those that fail."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ..batch.records import BatchRequest, LoadedBatch
from ..epoch.sampler import BatchSampler
from ..errors import OptionError
from ..pipeline.ipc.messages import dumps
from ..rng.seeds import MOST_SUBSTITUTES, SPARES, mix
from .coverage import keys_used
from .state import SamplerSetup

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


class Entry(NamedTuple):
    """The fields of a BatchRequest that come from the sampler."""

    indices: list[int]
    keys: Any = b""
    spares: Sequence[int] = ()


def row_entry(size: int, rows: int, keys: list[Any], spares: list[Any]) -> Entry:
    """Describe a batch in which each sample is a task. `size` is the dataset's length."""
    if len(keys) > rows:
        raise OptionError("To raise the batch size within an epoch, pass native=False")
    indices = [range(size)[operator.index(key)] for key in (*keys, *spares)]
    return Entry(indices[: len(keys)], spares=indices[len(keys) :])


def collated_entry(keys: Any, spares: list[Any], *, batched: bool, pickled: bool) -> Entry:
    """Describe a batch that is one task. The keys may be any objects."""
    # The first index goes into the seed, so that ranks with one seed augment differently.
    first = keys if batched else keys[0]
    first = first[0] if isinstance(first, list) and first else first
    index = int(first) % 2**63 if isinstance(first, numbers.Integral) else 0
    return Entry([index], dumps((alone(keys), alone(spares))) if pickled else (keys, spares))


class TorchSampler(BatchSampler):
    """One epoch of a user's sampler, which is read only as far as needed. Positions count batches.

    Later epochs are never prefetched, because scripts call `set_epoch` in between.
    """

    def __init__(
        self,
        setup: SamplerSetup,
        keys: Iterator[Any],
        describe: Callable[[Any, list[Any]], Entry],
        spares: SparePool | None,
        *,
        rows: int,
        world_size: int,
        depth: int | None,
    ) -> None:
        """`keys` is an iterator over the sampler. With no `spares`, any sample may replace one."""
        self.world_size, self.depth = world_size, depth
        self._setup, self._unread, self._describe = setup, keys, describe
        self._spares, self._rows = spares, rows
        self._error: Exception | None = None  # the sampler's own, kept until its batch is due
        self._read = self._samples_read = self._largest_batch = 0
        self._undelivered: dict[int, Entry] = {}  # new workers need them again
        self._ended = False

    @property
    def samples(self) -> int:
        if self._ended:
            return max(1, self._samples_read)
        return max(1, self._samples_read, self._setup.estimate_samples(self._largest_batch))

    def keys_used(self) -> Sequence[Any] | None:
        return self._keys_used

    @functools.cached_property
    def _keys_used(self) -> Sequence[Any] | None:
        return keys_used(self._setup.sampler, self._setup.dataset, self._largest_batch)

    def skip(self, batches: int) -> None:
        with suppress(StopIteration):
            while self._read < batches:
                self._next_keys()
        self._ended = self._read < batches

    def requests(self, epoch: int, position: int = 0) -> Iterator[BatchRequest]:
        for at in itertools.takewhile(self.read_to, itertools.count(position)):
            indices, keys, spares = self._undelivered[at]
            tasks = np.array(indices, np.int64)
            yield BatchRequest(epoch, at, at * self._rows, tasks, keys=keys, spares=spares)

    def batches_left(self, position: int) -> int:
        return max(0, len(self._setup.sampler) - position)

    def next_position(self, position: int) -> int | None:
        self._undelivered.pop(position - 1, None)
        if self.read_to(position):
            return position + 1
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return None

    def is_known_to_end(self, position: int) -> bool:
        return (
            (self._setup.may_peek or self._ended) and not self.read_to(position) and not self._error
        )

    def read_to(self, position: int) -> bool:
        """Read the sampler as far as `position`, and return whether it has a batch there."""
        new: dict[int, tuple[Any, list[Any]]] = {}
        pool = self._spares
        try:
            while not self._ended and (self._read <= position or (pool and not pool.has_enough)):
                new[self._read - 1] = self._next_keys(), pool.choose() if pool else []
        except Exception as error:
            self._ended, self._error = True, None if type(error) is StopIteration else error
        for at, (keys, spares) in new.items():
            try:
                self._undelivered[at] = self._describe(keys, spares)
            except Exception as error:
                self._read, self._ended, self._error = at, True, error
                break
        return position < self._read

    def _next_keys(self) -> Any:
        keys, batched = next(self._unread), self._setup.is_batched
        if not batched or not isinstance(keys, Sized):
            keys = list(keys) if batched else [keys]
        elif type(keys) is list:
            keys = keys.copy()  # a sampler may reuse its list
        samples = members(keys, batched=batched)
        self._read += 1
        self._samples_read += len(samples)
        self._largest_batch = max(self._largest_batch, len(samples))
        if self._spares:
            self._spares.add(samples)
        return keys


class ExactSampler(TorchSampler):
    """Reads the user's sampler at the very moments at which PyTorch does.

    A sampler may draw from the training loop's generators. Its error, too, is raised as in PyTorch:
    at once, and in place of the batch that was due.
    """

    def __init__(
        self,
        setup: SamplerSetup,
        keys: Iterator[Any],
        describe: Callable[[Any, list[Any]], Entry],
        ahead: int,
    ) -> None:
        """`ahead` is the number of batches to read at the start. It is 0 with no workers."""
        super().__init__(setup, keys, describe, None, rows=1, world_size=1, depth=0)
        self._ahead = ahead

    def note_start(self) -> Exception | None:
        try:
            for _ in range(self._ahead):
                self._read_one()
        except Exception as error:
            return error
        finally:
            self.depth = self._read
        return None

    def note_result(self, batch: LoadedBatch) -> LoadedBatch:
        if self.depth:
            self.depth -= 1
            try:
                self.depth += self._read_one()
            except Exception as error:
                return LoadedBatch(error=error)
        return batch

    def read_to(self, position: int) -> bool:
        return position < self._read or (not self._ahead and self._read_one())

    def is_known_to_end(self, position: int) -> bool:
        return position >= self._read and (self._ahead > 0 or self._ended)

    def _read_one(self) -> bool:
        """Return whether the sampler gave another batch. PyTorch asks again even after its end."""
        at = self._read
        try:
            self._undelivered[at] = self._describe(self._next_keys(), [])
        except StopIteration:
            self._ended = True
            return False
        except BaseException:
            self._read = at
            raise
        self._ended = False
        return True
