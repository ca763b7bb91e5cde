"""One epoch of a user's sampler, read no further than the pipeline asks."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..order import Step
from ..pipeline.messages import dumps

_END = object()


class Feed:
    """A Course whose positions count batches. With `batch_size`, each sample is a row."""

    block = 0

    def __init__(
        self, sampler: Any, size: int, batch_size: int | None, world_size: int, *, may_peek: bool
    ) -> None:
        self.size = self.samples = size
        self.rows = batch_size or 1
        self.world_size = world_size
        self._by_row = batch_size is not None
        self._sampler = sampler
        self._unread = iter(sampler)
        self._may_peek = may_peek
        self._read = 0
        self._undelivered: dict[int, tuple[list[int], bytes]] = {}  # new workers need them again
        self._ended = False

    def skip(self, batches: int) -> None:
        self._read = sum(1 for _ in itertools.islice(self._unread, batches))
        self._ended = self._read < batches

    def steps(self, epoch: int, begin: int = 0) -> Iterator[Step]:
        for number in itertools.takewhile(self._has, itertools.count(begin)):
            indices, keys = self._undelivered[number]
            yield Step(epoch, number, number * self.rows, np.array(indices, np.int64), keys=keys)

    def steps_after(self, epoch: int) -> Iterator[Step]:
        return iter(())  # scripts call set_epoch in between

    def steps_left(self, begin: int) -> int:
        return max(0, len(self._sampler) - begin)

    def end_of(self, begin: int) -> int | None:
        self._undelivered.pop(begin - 1, None)
        return begin + 1 if self._has(begin) else None

    def is_known_to_end(self, begin: int) -> bool:
        return (self._may_peek or self._ended) and not self._has(begin)

    def _has(self, number: int) -> bool:
        while self._read <= number and not self._ended:
            if (keys := next(self._unread, _END)) is _END:
                self._ended = True
            else:
                self._undelivered[self._read] = self._noted(keys)
                self._read += 1
        return number < self._read

    def _noted(self, keys: Any) -> tuple[list[int], bytes]:
        if self._by_row:
            return [range(self.size)[operator.index(key)] for key in keys], b""
        # Its first index goes into its seed, so that ranks with one seed augment differently.
        first = keys[0] if isinstance(keys, list) and keys else keys
        return [int(first) % 2**63 if isinstance(first, numbers.Integral) else 0], dumps(keys)
