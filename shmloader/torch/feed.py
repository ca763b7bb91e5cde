"""One epoch of a user's sampler, read no further than the pipeline asks."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import OptionError
from ..order import Step
from ..pipeline.messages import dumps


class Feed:
    """A Course whose positions count batches. With `batch_size`, each sample is a row."""

    block = 0

    def __init__(
        self,
        sampler: Any,
        keys: Iterator[Any],
        size: int,
        batch_size: int | None,
        *,
        ranks: int,
        may_peek: bool,
        pickles_keys: bool,
    ) -> None:
        self.size = size
        self.samples = max(1, size // ranks)
        self.world_size = ranks if batch_size else 1
        self.pickles_keys = pickles_keys
        self.rows = batch_size or 1
        self._by_row = batch_size is not None
        self._sampler = sampler
        self._unread = keys
        self._may_peek = may_peek
        self._error: Exception | None = None  # the sampler's, kept until its batch is due
        self._read = 0
        self._undelivered: dict[int, tuple[list[int], Any]] = {}  # new workers need them again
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

    def keys_of(self, number: int) -> Any:
        return self._undelivered[number][1]

    def end_of(self, begin: int) -> int | None:
        self._undelivered.pop(begin - 1, None)
        if self._has(begin):
            return begin + 1
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return None

    def is_known_to_end(self, begin: int) -> bool:
        return (self._may_peek or self._ended) and not self._has(begin) and not self._error

    def _has(self, number: int) -> bool:
        while self._read <= number and not self._ended:
            try:
                self._undelivered[self._read] = self._noted(next(self._unread))
                self._read += 1
            except Exception as error:
                self._ended, self._error = True, None if type(error) is StopIteration else error
        return number < self._read

    def _noted(self, keys: Any) -> tuple[list[int], Any]:
        if self._by_row and len(keys) > self.rows:
            raise OptionError("To raise the batch size within an epoch, pass native=False")
        if self._by_row:
            return [range(self.size)[operator.index(key)] for key in keys], b""
        # Its first index goes into its seed, so that ranks with one seed augment differently.
        first = keys[0] if isinstance(keys, list) and keys else keys
        index = int(first) % 2**63 if isinstance(first, numbers.Integral) else 0
        return [index], dumps(keys) if self.pickles_keys else keys
