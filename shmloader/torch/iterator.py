"""The drop-in's iterator. It pins or moves each batch, and counts those that it has yielded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from .. import interrupts
from ..epoch.iterator import EpochIterator
from ..errors import SampleError
from .analysis import Analysis
from .transfer import Arrival, pins, transfer_for


class FileError(SampleError, OSError):
    """A SampleError that is also an OSError, which torchvision raises for a bad file."""


class _Fetched(NamedTuple):
    arrive: Arrival | None
    error: Exception | None
    position: int | None  # after this batch; None if it ends the epoch


class TorchIterator(Iterator[Any]):
    """Wraps an EpochIterator. With a device, it stays one batch ahead of the training loop."""

    def __init__(
        self,
        loader: Any,
        analysis: Analysis,
        epoch: EpochIterator,
        on_yield: Callable[[int | None], None],
    ) -> None:
        self._epoch, self._on_yield, self._by_row = epoch, on_yield, analysis.by_row
        self._transfer, self._pin = transfer_for(loader, analysis.floats_on_device), pins(loader)
        self._ahead: _Fetched | None = None
        if self._transfer:
            interrupts.Finalizer(self, self._transfer.wait, at_exit=False)

    def __len__(self) -> int:
        return len(self._epoch)

    def __next__(self) -> Any:
        fetched = self._ahead or self._fetch()
        if self._transfer and not fetched.error:  # the next is copied while this one is used
            self._ahead = fetched  # in case of Ctrl-C
            self._ahead = self._fetch()
        else:
            self._ahead = None
        self._on_yield(fetched.position)
        if fetched.arrive:
            return fetched.arrive()
        try:
            if self._by_row and isinstance(error := fetched.error, SampleError):
                raise FileError(str(error), error.index, error.path) from error.__cause__
            assert fetched.error
            raise fetched.error
        finally:
            fetched = error = None  # type: ignore[assignment]  # or they would form a cycle

    def _fetch(self) -> _Fetched:
        try:
            return _Fetched(self._send(next(self._epoch)), None, self._epoch.position)
        except Exception as error:  # StopIteration too
            if self._transfer:
                self._transfer.wait()
            return _Fetched(None, error, self._epoch.position)

    def _send(self, batch: Any) -> Arrival:
        if self._transfer:
            return self._transfer.start(batch, self._by_row and self._epoch.prefetcher.pipeline)
        ready = pin_memory(batch) if self._pin else batch
        return lambda: ready
