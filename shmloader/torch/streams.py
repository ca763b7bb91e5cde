"""The sampler and the source for an IterableDataset.

Each worker has a replica of the dataset, and batch k is asked of worker k % n. A worker whose
replica has ended answers with no samples. The epoch ends when all have done so.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..batch.records import BatchRequest, LoadedBatch
from ..epoch.sampler import BatchSampler
from ..hooks import pending
from .arguments import Arguments
from .source import TorchSource


class StreamSampler(BatchSampler):
    """Asks for batches without end. A position counts the requests, and is also their index."""

    world_size = samples = 1

    def __init__(self, loader: Arguments, depth: int) -> None:
        self.depth = depth
        self._workers, self._ended = max(1, loader.num_workers), 0

    def requests(self, epoch: int, position: int = 0) -> Iterator[BatchRequest]:
        for at in itertools.count(position):
            yield BatchRequest(epoch, at, at, np.array([at], np.int64))

    def note_result(self, batch: LoadedBatch) -> LoadedBatch:
        has_ended = not batch.samples and batch.error is None and not batch.failed
        self._ended = self._ended + 1 if has_ended else 0
        return batch

    def batches_left(self, position: int) -> int:
        raise TypeError("The iterator of an IterableDataset has no length")

    def next_position(self, position: int) -> int | None:
        return None if self.is_known_to_end(position) else position + 1

    def is_known_to_end(self, position: int) -> bool:
        return self._ended >= self._workers


class StreamSource(TorchSource):
    """One replica of an IterableDataset."""

    def __init__(self, loader: Arguments, seed: int) -> None:
        super().__init__(loader, seed, None, never_empty=False)
        self._batch_size = len(next(iter(loader.batch_sampler))) if self._batched else 1
        self._least = self._batch_size if loader.drop_last else 1
        self._samples: Iterator[Any] = iter(() if loader.num_workers else self.dataset)
        self._is_new = False  # whether `_samples` was made as the worker started, and is unused
        self._start_error: Exception | None = None  # if that failed

    @property
    def opens_unknown_files(self) -> bool:
        return False  # no key says which

    def keys_of(self, request: BatchRequest) -> Sequence[Any]:
        return ()

    def name(self, index: int) -> str:
        return f"batch {index} of the stream"

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        try:
            if self._init_error is None:
                self._samples, self._is_new = iter(self.dataset), True
        except Exception as error:
            self._start_error = error

    def stop_worker(self) -> None:
        super().stop_worker()
        self._end()  # this runs the `finally` blocks of an unfinished generator

    def _end(self) -> None:
        """Give no more samples in this epoch."""
        self._samples = iter(())

    def _batch(self, index: int, given: Any) -> LoadedBatch:
        if samples := self._take(index):
            try:
                return LoadedBatch(self._collate(samples), len(samples))
            except StopIteration:  # in PyTorch, collate_fn can end a replica too
                self._end()
        return LoadedBatch()

    def _take(self, position: int) -> list[Any]:
        """Return the samples of this replica's next batch, or none if it has ended."""
        is_new, error = self._is_new, self._start_error
        self._is_new, self._start_error = False, None
        if error:
            raise error
        if position < self._num_workers and not is_new:  # it is its first turn in a later epoch
            self._end()  # in case the next line raises
            self._samples = iter(self.dataset)
        samples: list[Any] = []
        try:
            while len(samples) < self._batch_size:
                samples.append(next(self._samples))
                pending.settle()
        except StopIteration:
            self._end()
        return samples if len(samples) >= self._least else []
