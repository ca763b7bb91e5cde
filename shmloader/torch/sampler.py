"""Gives the pipeline the batches of a PyTorch sampler."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..batch.records import BatchRequest
from ..epoch.sampler import BatchSampler
from ..errors import OptionError
from ..pipeline.ipc.messages import dumps

Entry = tuple[list[int], Any]  # a request's indices and its keys


def row_entry(size: int, rows: int, keys: Any) -> Entry:
    """Describe a batch in which each sample is a task. `size` is the dataset's length."""
    if len(keys) > rows:
        raise OptionError("To raise the batch size within an epoch, pass native=False")
    return [range(size)[operator.index(key)] for key in keys], b""


def collated_entry(keys: Any, *, batched: bool, pickled: bool) -> Entry:
    """Describe a batch that is one task. The keys may be any objects."""
    # The first index goes into the seed, so that ranks with one seed augment differently.
    first = keys[0] if isinstance(keys, list) and keys else keys
    index = int(first) % 2**63 if isinstance(first, numbers.Integral) else 0
    keys = keys if batched else [keys]
    return [index], dumps(keys) if pickled else keys


class TorchSampler(BatchSampler):
    """One epoch of a user's sampler, which is read only as far as needed. Positions count batches.

    Later epochs are never prefetched, because scripts call `set_epoch` in between.
    """

    def __init__(
        self,
        sampler: Any,
        keys: Iterator[Any],
        describe: Callable[[Any], Entry],
        *,
        rows: int,
        samples: int,
        world_size: int,
        may_peek: bool,
    ) -> None:
        """`keys` is an iterator over `sampler`. `may_peek` allows reading it one batch early."""
        self.world_size = world_size
        self._sampler, self._unread, self._describe = sampler, keys, describe
        self._rows, self._samples, self._may_peek = rows, samples, may_peek
        self._error: Exception | None = None  # the sampler's own, kept until its batch is due
        self._read = 0
        self._undelivered: dict[int, Entry] = {}  # new workers need them again
        self._ended = False

    @property
    def samples(self) -> int:
        return self._samples

    def skip(self, batches: int) -> None:
        self._read = sum(1 for _ in itertools.islice(self._unread, batches))
        self._ended = self._read < batches

    def requests(self, epoch: int, position: int = 0) -> Iterator[BatchRequest]:
        for at in itertools.takewhile(self._has, itertools.count(position)):
            indices, keys = self._undelivered[at]
            yield BatchRequest(epoch, at, at * self._rows, np.array(indices, np.int64), keys=keys)

    def batches_left(self, position: int) -> int:
        return max(0, len(self._sampler) - position)

    def next_position(self, position: int) -> int | None:
        self._undelivered.pop(position - 1, None)
        if self._has(position):
            return position + 1
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return None

    def is_known_to_end(self, position: int) -> bool:
        return (self._may_peek or self._ended) and not self._has(position) and not self._error

    def _has(self, position: int) -> bool:
        while self._read <= position and not self._ended:
            try:
                self._undelivered[self._read] = self._describe(next(self._unread))
                self._read += 1
            except Exception as error:
                self._ended, self._error = True, None if type(error) is StopIteration else error
        return position < self._read
