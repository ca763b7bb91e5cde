"""The iterator that a PyTorch loader gets under `install`."""

from __future__ import annotations

from typing import Any

from ..internals import IteratorState, MultiProcessingIterator
from ..runner import TorchRunner
from .records import record_of


class InstalledIterator(MultiProcessingIterator):
    """Owns the workers, as PyTorch's iterator does. So they live exactly as long as PyTorch's.

    It must not refer to the loader, which refers to it if the workers are persistent.
    """

    def __init__(self, loader: Any, runner: TorchRunner) -> None:
        self._runner = runner
        self.start_epoch(loader)

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def start_epoch(self, loader: Any) -> None:
        self._batches = self._runner.start(loader)
        record_of(loader).note_epoch(self._runner.epochs.counters)

    def state(self) -> IteratorState:
        return self._batches.state()

    def stop_workers(self) -> None:
        self._batches.stop_workers()
