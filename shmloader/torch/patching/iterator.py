"""The iterator that a PyTorch loader gets under `install`."""

from __future__ import annotations

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..runner import TorchRunner
from .records import record_of


class InstalledIterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """Owns the workers, as PyTorch's iterator does. So they live exactly as long as PyTorch's.

    It must not refer to the loader, which refers to it if the workers are persistent.
    """

    def __init__(self, loader: Any, runner: TorchRunner) -> None:
        self._runner = runner
        self._reset(loader)

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start an epoch. PyTorch calls this for each later epoch of persistent workers."""
        self._batches = self._runner.start(loader)
        record_of(loader).note_epoch(self._runner.epochs.counters)

    def _shutdown_workers(self) -> None:
        self._runner.epochs.close()
