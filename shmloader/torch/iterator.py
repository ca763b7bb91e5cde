"""The drop-in's iterator: it pins or moves each batch, and counts those that it hands over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from .. import interrupts
from ..epochs import Epoch
from .transfer import Arrival, Transfer


class _Fetched(NamedTuple):
    arrive: Arrival | None
    error: Exception | None
    batches: int | None  # how many are delivered with this one; None if it ends the epoch


class BatchIterator(Iterator[Any]):
    def __init__(
        self,
        epoch: Epoch,
        steps: Iterator[tuple[Any, ...]],
        delivered: Callable[[int | None], None],
        transfer: Transfer | None,
        *,
        pin: bool,
    ) -> None:
        self._epoch = epoch
        self._steps = steps
        self._delivered = delivered
        self._transfer = transfer
        self._pin = pin
        self._ahead: _Fetched | None = None
        if transfer:
            interrupts.Finalizer(self, transfer.wait, at_exit=False)

    def __len__(self) -> int:
        return len(self._epoch)

    def __next__(self) -> Any:
        fetched = self._ahead or self._fetch()
        if self._transfer and not fetched.error:  # the next is copied while this one is used
            self._ahead = fetched  # in case of Ctrl-C
            self._ahead = self._fetch()
        else:
            self._ahead = None
        self._delivered(fetched.batches)
        if fetched.arrive:
            return fetched.arrive()
        try:
            assert fetched.error
            raise fetched.error
        finally:
            del fetched  # or the error and its traceback would keep each other, and the workers

    def _fetch(self) -> _Fetched:
        try:
            while not (step := next(self._steps)):
                pass
            return _Fetched(self._send(step[0]), None, self._epoch.position)
        except Exception as error:  # StopIteration too
            if self._transfer:
                self._transfer.wait()
            return _Fetched(None, error, self._epoch.position)

    def _send(self, batch: Any) -> Arrival:
        if self._transfer:
            return self._transfer.start(batch, getattr(self._epoch, "batcher", None))
        ready = pin_memory(batch) if self._pin else batch
        return lambda: ready
