"""The drop-in's two batch formats: fixed rows as tensors, and whatever `collate_fn` returns."""

from __future__ import annotations

import itertools
import numbers
import pickle
import random
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate

from ..batch.formats import BatchFormat, RowFormat, WrittenRows
from ..batch.layout import Columns
from ..batch.parts import read_parts, write_parts
from ..batch.records import FailedSample, LoadedBatch
from ..errors import Failure
from ..memory.leases import Bytes
from ..rng.seeds import substitute
from . import tensor_parts
from .source import TorchSource


class TensorRowFormat(RowFormat):
    """Rows of `(image, label)`, yielded as `default_collate` would: as a list of tensors."""

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        batch = super().assemble(columns, rows, copy=copy)
        return batch._replace(data=batch.data and list(map(torch.from_numpy, batch.data)))


class CollatedFormat(BatchFormat):
    """One worker fetches and collates a whole batch, as in PyTorch. It may have any structure."""

    collates = True

    def __init__(self, loader: Any, on_error: str, *, never_empty: bool) -> None:
        """`never_empty` replaces one sample if all of a batch are skipped, as ranks need."""
        self._collate_fn, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._on_error, self._never_empty = on_error, never_empty

    def load(self, source: Any, index: int, data: Any) -> LoadedBatch:
        """Return the batch. In a worker, its `error` is PyTorch's ExceptionWrapper."""
        if source.init_error is not None:
            return LoadedBatch(error=source.init_error)
        try:
            return self._collated(source, pickle.loads(data) if source.where else data)
        except Exception as error:
            return LoadedBatch(
                error=ExceptionWrapper(where=source.where) if source.where else error
            )

    def columns(self, slot: Bytes) -> Columns:
        return [slot]

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        memory = write_parts(tensor_parts.parts_of(value), columns[0])
        return [] if memory is columns[0] else [memory]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        if not rows:
            return LoadedBatch()
        batch: LoadedBatch = read_parts(rows[0][0] if rows[0] else columns[0], copy=copy)
        if isinstance(batch.error, ExceptionWrapper):
            try:
                batch.error.reraise()
            except Exception as error:
                return LoadedBatch(error=error.with_traceback(None))
        return batch

    def _collated(self, source: TorchSource, keys: Any) -> LoadedBatch:
        keys = keys if isinstance(keys, Sized) else list(keys)
        failed: list[FailedSample] = []
        if self._on_error == "raise":
            samples = source.fetch(keys)
        elif not (samples := self._fetch_what_loads(source, list(keys), failed)):
            return LoadedBatch(failed=failed)
        collate = self._collate_fn
        if source.where and collate is default_collate:
            collate = tensor_parts.collate_lazily
        count = max(1, len(keys) - sum(not each.replaced for each in failed))
        return LoadedBatch(collate(samples if self._batched else samples[0]), count, failed)

    def _fetch_what_loads(
        self, source: TorchSource, keys: list[Any], failed: list[FailedSample]
    ) -> list[Any]:
        samples: list[Any] = []
        for row, key in enumerate(keys):
            try:
                samples += source.fetch([key])
            except Exception as error:
                index = int(key) if isinstance(key, numbers.Integral) else -1
                last_chance = self._never_empty and not samples and row == len(keys) - 1
                replaces = self._on_error == "replace" or last_chance
                samples += (others := _replacement(source, index) if replaces else [])
                failed.append(FailedSample(index, Failure.of(error), bool(others)))
        return samples


def _replacement(source: TorchSource, failed: int) -> list[Any]:
    """Return a list of one other sample, or an empty list if none loads."""
    seed = random.getrandbits(63)  # `random` has been seeded for this batch
    for attempt in itertools.count():
        if (index := substitute(source.size, seed, 0, 0, failed, attempt)) is None:
            break
        with suppress(Exception):
            return list(source.fetch([index]))
    return []
