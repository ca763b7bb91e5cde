"""What both loaders share: counting epochs, and walking through one."""

from __future__ import annotations

import dataclasses
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

from . import interrupts
from .checks import whole_number
from .datasets.access import Access
from .datasets.mixing import warn_if_sorted_by_class
from .errors import SampleError, ShmLoaderError
from .failures import FailureLog
from .options import Options
from .order import Order, Step, block_length
from .pipeline.messages import Notes
from .pipeline.tally import Tally
from .stats import Stats

_Self = TypeVar("_Self", bound="Loader")


class Loader(ABC):
    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset = dataset
        access = self._access()  # refuses what is no dataset now, rather than at the first epoch
        self._options = options
        self._next_epoch = 0
        self._errors: list[SampleError] = []
        self._tally = Tally(0, self._parameters(access))
        # Not a WeakSet, whose callback is Python code and could swallow a Ctrl-C.
        self._epochs: list[weakref.ref[Epoch]] = []
        if options.shuffle == "blocks":
            warn_if_sorted_by_class(access, self._order(access).block)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def errors(self) -> list[SampleError]:
        """The failures so far of the epoch that was started last."""
        return list(self._errors)

    def __len__(self) -> int:
        """Batches in an epoch."""
        return self._order(self._access()).batches

    def stats(self) -> Stats:
        """Where the time went in the epoch that was started last, up to its latest batch."""
        return self._tally.stats(len(self._errors))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` starts."""
        self._next_epoch = whole_number("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Any]:
        access = self._access()
        epoch = self._start(access, self._order(access), self._next_epoch)
        self._epochs = [*(ref for ref in self._epochs if ref() is not None), weakref.ref(epoch)]
        self._errors, self._tally = epoch.failures.errors, epoch.tally
        self._next_epoch += 1
        return epoch

    def close(self) -> None:
        """End all unfinished epochs and stop the workers. A later `iter()` starts afresh."""
        for ref in self._epochs:
            if (epoch := ref()) is not None:
                epoch.abort()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epochs": []}  # a copy has no part in the original's iterators

    def _parameters(self, access: Access) -> dict[str, Any]:
        return dataclasses.asdict(self._options) | {"engine": access.engine}

    def _order(self, access: Access) -> Order:
        o, size = self._options, len(self._dataset)
        block = block_length(access.mean_bytes) if o.shuffle == "blocks" else 0
        return Order(
            size, o.batch_size, bool(o.shuffle), o.drop_last, o.seed, block, access.stored_order
        )

    @abstractmethod
    def _access(self) -> Access: ...

    @abstractmethod
    def _start(self, access: Access, order: Order, epoch: int) -> Epoch: ...


class Epoch(Iterator[Any]):
    """The iterator. After a SampleError it can go on with the next batch."""

    def __init__(self, loader: Loader, access: Access, order: Order, epoch: int) -> None:
        self.failures = FailureLog(loader._options, epoch, order.samples, access.path)
        self.tally = Tally(epoch, loader._parameters(access), access.storage)
        self._loader = loader  # an iterator keeps its loader alive
        self._access = access
        self._order = order
        self._epoch = epoch
        self._number = 0
        self._aborted = False

    def __len__(self) -> int:
        return self._order.batches

    def __next__(self) -> Any:
        # A traceback keeps this iterator alive, so workers must not wait for it to be dropped.
        try:
            batch = self._advance()
        except SampleError:
            self._release()
            raise
        except BaseException as error:
            self._release(broken=True)
            if isinstance(error, Exception):
                self._refuse_if_aborted()  # whatever broke, close() broke it
            raise
        if batch is None:
            raise StopIteration
        return batch

    def abort(self) -> None:
        self._aborted = True
        self._release()
        self.failures.sum_up()

    def _advance(self) -> Any:
        batch = None
        while batch is None and self._number < self._order.batches:
            self._refuse_if_aborted()
            asked = time.perf_counter()
            batch = self._fetch()
            self.tally.waited_since(asked, delivered=batch is not None)
            # A close() from another thread or a signal handler may have emptied the slot.
            self._refuse_if_aborted()
            self._number += 1
            if self._number == self._order.batches:
                self._release()
                self.failures.sum_up()
        return batch

    def _refuse_if_aborted(self) -> None:
        if self._aborted:
            raise ShmLoaderError("The loader was closed before this epoch ended.") from None

    def _judge(self, step: Step, notes: Notes) -> None:
        if not notes.failures:
            return
        if not self.failures.errors:  # a `break` must not silence them
            interrupts.Finalizer(self, self.failures.sum_up, at_exit=True)
        try:
            self.failures.record(step, notes)
        except SampleError:
            self._number += 1
            raise

    @abstractmethod
    def _fetch(self) -> Any:
        """Batch `_number`, once `_judge` has seen it; None if it has no rows left."""

    def _release(self, *, broken: bool = False) -> None:
        """Let go of what only this epoch needs. `broken`: it was cut short at any point."""
