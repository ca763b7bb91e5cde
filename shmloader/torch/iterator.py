"""The drop-in's iterator. It pins or moves each batch, and counts those that it has yielded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .. import interrupts
from ..epoch.iterator import EpochIterator
from ..errors import SampleError, warn
from ..pipeline.pipeline import Pipeline
from . import internals
from .arguments import Arguments
from .pinning import join_transfers
from .transfer import Arrival, PinTransfer, Transfer


class FileError(SampleError, OSError):
    """A SampleError that is also an OSError, which torchvision raises for a bad file."""


class WorkerSampleError(SampleError, RuntimeError):
    """A sample killed its worker or timed out. PyTorch raises a RuntimeError for both."""


class WorkerFileError(FileError, WorkerSampleError):
    """A file killed its worker or timed out."""


class _Started(NamedTuple):
    batch: Any
    arrive: Arrival


class TorchIterator(internals.PrivateNames, Iterator[Any]):
    """Wraps an EpochIterator. If the next batch is loaded already, its transfer starts early.

    That batch is only looked at, and stays in the pipeline until its turn. So the sampler, the
    errors and the position do not depend on how fast the workers are.
    """

    def __init__(
        self,
        epoch: EpochIterator,
        transfer: Transfer,
        on_yield: Callable[[int | None], None],
        loader: Arguments,
        *,
        keys: Iterator[Any],
        seed: int | None,
        by_row: bool,
    ) -> None:
        self._keys, self._seed = keys, seed
        self._epoch, self._transfer, self._on_yield = epoch, transfer, on_yield
        self._loader, self._by_row, self._yielded = loader, by_row, 0
        self._taken: list[Any] = []  # the batch to yield next; it stays here after a Ctrl-C
        self._started: _Started | None = None
        if self._transfer.works_ahead:
            interrupts.Finalizer(self, join_transfers, at_exit=True)

    def __len__(self) -> int:
        return len(self._epoch)

    def __next__(self) -> Any:
        profiled = internals.profiled(has_workers=self._loader.num_workers > 0)
        with self._epoch.prefetcher.lock(), profiled:
            asked = time.perf_counter()
            try:
                self._taken = self._taken or [self._take()]
                batch = self._start(self._taken[0])()
            except Exception:  # StopIteration too
                self._taken, self._started = [], None
                self._on_yield(self._epoch.position)
                raise
            self._started = None
            self._transfer.note_wait(asked, self._epoch.prefetcher.pipeline)
            if self._transfer.works_ahead:
                self._start_next()
            self._taken = []
            self._on_yield(self._epoch.position)
            self._yielded += 1
            self._warn_if_too_long()
            return batch

    def stop_workers(self) -> None:
        """End this epoch, and stop its workers even if they are persistent."""
        self._epoch.prefetcher.close()
        self._epoch.abort()

    def state(self) -> internals.IteratorState:
        loader, pipeline = self._loader, self._pipeline()
        pending = len(pipeline.pending) if pipeline else 0
        return internals.IteratorState(
            dataset=loader.dataset,
            index_sampler=loader.sampler if loader.batch_sampler is None else loader.batch_sampler,
            sampler_iter=self._keys,
            auto_collation=loader.batch_sampler is not None,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            num_workers=loader.num_workers,
            persistent_workers=loader.persistent_workers,
            prefetch_factor=loader.prefetch_factor,
            drop_last=loader.drop_last,
            timeout=loader.timeout,
            pin_memory=isinstance(self._transfer, PinTransfer),
            base_seed=self._seed,
            num_yielded=self._yielded,
            rcvd_idx=self._yielded,
            send_idx=self._yielded + pending,
            tasks_outstanding=pending,
            workers=pipeline.processes if pipeline else [],
            shutdown=not pipeline,
        )

    def _warn_if_too_long(self) -> None:
        """The warning has PyTorch's words, which scripts may filter."""
        length = self._loader.reported_length
        if length is not None and self._yielded > length:
            warn(
                f"Length of IterableDataset {self._loader.dataset} was reported to be {length}"
                f"(when accessing len(dataloader)), but {self._yielded} samples have been fetched. "
                "For multiprocessing data-loading, this often means that each worker's replica "
                "yields all the samples. Use get_worker_info() to give each its share."
            )

    def _take(self) -> Any:
        """Return the epoch's next batch. An error gets the base classes that scripts catch."""
        try:
            return next(self._epoch)
        except SampleError as error:
            if not self._by_row and not self._loader.num_workers:
                raise
            kind: type[SampleError]
            if type(error) is SampleError and error.__cause__ is None:  # no code raised anything
                kind = WorkerFileError if self._by_row else WorkerSampleError
            elif self._by_row:
                kind = FileError
            elif type(error) is SampleError and self._loader.extras.options.on_error == "raise":
                kind = WorkerSampleError  # such as from sys.exit(), which ends PyTorch's worker
            else:
                raise
            raise kind(str(error), error.index, error.path) from error.__cause__

    def _start(self, batch: Any) -> Arrival:
        """Start a batch's transfer, unless it is under way already."""
        if not self._started or self._started.batch is not batch:
            self._started = _Started(batch, self._transfer.start(batch, self._pipeline()))
        return self._started.arrive

    def _start_next(self) -> None:
        with interrupts.postponed():
            upcoming = pipeline.peek() if (pipeline := self._pipeline()) else None
        if upcoming and upcoming.samples:
            with suppress(Exception):  # it is started again in its turn, and can raise then
                self._start(upcoming.data)

    def _pipeline(self) -> Pipeline | None:
        pipeline = self._epoch.prefetcher.pipeline
        return pipeline if isinstance(pipeline, Pipeline) else None
