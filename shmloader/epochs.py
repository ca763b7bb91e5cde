"""What both loaders share: counting epochs, and walking through one."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

from .checks import whole_number
from .datasets.access import Access
from .errors import Failure, ShmLoaderError
from .options import Options
from .order import Order, Step

_Self = TypeVar("_Self", bound="Loader")


class Loader(ABC):
    def __init__(self, dataset: Any, options: Options) -> None:
        Access(dataset)  # refuses what is no dataset now, rather than at the first epoch
        self._dataset = dataset
        self._options = options
        self._next_epoch = 0
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    def __len__(self) -> int:
        """Batches in an epoch."""
        return self._order().batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` starts."""
        self._next_epoch = whole_number("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._start(Access(self._dataset), self._order(), self._next_epoch)
        self._epochs.add(epoch)
        self._next_epoch += 1
        return epoch

    def close(self) -> None:
        """End all unfinished epochs and stop the workers. A later `iter()` starts afresh."""
        for epoch in list(self._epochs):
            epoch.abort()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _order(self) -> Order:
        o = self._options
        return Order(len(self._dataset), o.batch_size, o.shuffle, o.drop_last, o.seed)

    @abstractmethod
    def _start(self, access: Access, order: Order, epoch: int) -> Epoch: ...


class Epoch(Iterator[Any]):
    """The iterator. After an exception it can go on: from the next batch, if a sample failed."""

    def __init__(self, loader: Loader, access: Access, order: Order, epoch: int) -> None:
        self._loader = loader  # an iterator keeps its loader alive
        self._access = access
        self._order = order
        self._epoch = epoch
        self._number = 0
        self._aborted = False

    def __len__(self) -> int:
        return self._order.batches

    def __next__(self) -> Any:
        while self._number < self._order.batches:
            self._refuse_if_aborted()
            try:
                batch = self._fetch()
            except Exception:
                self._refuse_if_aborted()  # whatever broke, close() broke it
                raise
            # A close() from another thread or a signal handler may have emptied the slot.
            self._refuse_if_aborted()
            self._number += 1
            if self._number == self._order.batches:
                self._release()
            if batch is not None:
                return batch
        raise StopIteration

    def abort(self) -> None:
        self._aborted = True
        self._release()

    def _refuse_if_aborted(self) -> None:
        if self._aborted:
            raise ShmLoaderError("The loader was closed before this epoch ended.") from None

    def _judge(self, step: Step, failures: dict[int, Failure]) -> None:
        if failures:
            self._number += 1
            row = min(failures)
            index = int(step.indices[row])
            raise failures[row].as_error(index, self._access.path(index))

    @abstractmethod
    def _fetch(self) -> Any:
        """Batch `_number`, once `_judge` has seen it; None if it has no rows left."""

    def _release(self) -> None:
        """Let go of whatever only this epoch needs."""
