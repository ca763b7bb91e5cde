"""The drop-in's two batch formats: fixed rows as tensors, and whatever `collate_fn` returns."""

from __future__ import annotations

import functools
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, default_collate, default_convert

from ...batch.dtypes import to_torch
from ...batch.formats import BatchFormat, RowFormat, WrittenRows
from ...batch.layout import Columns
from ...batch.parts import read_parts, write_parts
from ...batch.records import FailedSample, LoadedBatch
from ...epoch.states import length_of
from ...errors import Failure, is_quit
from ...imaging.lazy.pending import is_enabled
from ...memory.leases import Bytes
from ...memory.ring import Ring
from ...rng.seeds import substitutes
from .. import internals
from ..arguments import Arguments
from ..keys import members
from ..source import TorchSource
from . import collation
from .placement import Placement
from .tensor_parts import Kept, batch_of, parts_of


class TensorRowFormat(RowFormat):
    """Rows of `(image, label)`, yielded as `default_collate` would: as a list of tensors."""

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        batch = super().assemble(columns, rows, copy=copy)
        return batch._replace(data=batch.data and _as_tensors(batch.data))


def _as_tensors(data: Any) -> Any:
    """The image of a row is a list if it has several views. A label may be a string or a tuple."""
    if isinstance(data, np.ndarray):
        return to_torch(data)
    if isinstance(data, dict):
        return {key: _as_tensors(value) for key, value in data.items()}
    is_group = isinstance(data[0], np.ndarray) or type(data[0]) in (list, tuple, dict)
    return list(map(_as_tensors, data)) if is_group else tuple(data)


class CollatedFormat(BatchFormat):
    """One worker fetches and collates a whole batch, as in PyTorch. It may have any structure."""

    collates = True
    _placement: Placement | None = None  # in a worker

    def __init__(self, loader: Arguments, *, never_empty: bool) -> None:
        """`never_empty` replaces one sample if all of a batch are skipped, as ranks need."""
        self._collate_fn, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._on_error, self._never_empty = loader.extras.options.on_error, never_empty
        # A user's batch sampler may group samples by shape, and then only those fit the batch.
        self._is_grouped = self._batched and type(loader.batch_sampler) is not BatchSampler
        self._kept = Kept.SHARED_IF_LARGE if loader.is_stream else Kept.SHARED
        if not loader.extras.exact:
            self._kept = Kept.COPIED

    def loader(self, source: Any) -> Callable[[int, Any], LoadedBatch]:
        return functools.partial(self._load, source)

    def _load(self, source: Any, index: int, data: Any) -> LoadedBatch:
        """Return the batch. In a worker, its `error` is wrapped and its `data` is in a list.

        `write` empties that list, to see which of the tensors the dataset has kept.
        """
        if source.init_error is not None:
            return LoadedBatch(error=source.init_error)
        try:
            batch = self._batch(source, index, data)
        except Exception as error:
            return LoadedBatch(
                error=internals.wrapped_error(source.where) if source.where else error
            )
        return batch._replace(data=[batch.data]) if source.where else batch

    def attach(self, map_again: Callable[[], Ring]) -> None:
        self._placement = Placement(map_again())

    def filling(self, slot: int) -> AbstractContextManager[None]:
        assert self._placement
        return self._placement.filling(slot)

    def columns(self, slot: Bytes) -> Columns:
        return [slot]

    def write(self, value: Any, columns: Columns, row: int) -> list[object]:
        assert self._placement
        held = [value._replace(data=value.data and value.data.pop())]
        parts = parts_of(held, self._placement.start_of, self._kept)
        memory = write_parts(parts, columns[0], self._placement.used)
        return [] if memory is columns[0] else [memory]

    def assemble(self, columns: Columns, rows: WrittenRows, *, copy: bool) -> LoadedBatch:
        if not rows:
            return LoadedBatch()
        batch: LoadedBatch = batch_of(read_parts(rows[0][0] if rows[0] else columns[0], copy=copy))
        return batch._replace(error=internals.unwrapped_error(batch.error))

    def _batch(self, source: Any, index: int, data: Any) -> LoadedBatch:
        keys, spares = pickle.loads(data) if source.where else data
        failed: list[FailedSample] = []
        each_key = members(keys, batched=self._batched)
        if self._on_error == "raise":
            samples = source.fetch(keys)
        elif (samples := self._fetch_what_loads(source, keys, spares, failed)) is None:
            return LoadedBatch(failed=failed)
        count = max(1, len(each_key) - sum(not each.replaced for each in failed))
        return LoadedBatch(self._collate(source, samples), count, failed)

    def _collate(self, source: TorchSource, samples: Any) -> Any:
        samples = samples if self._batched else samples[0]
        if self._collate_fn is default_convert:
            samples = collation.with_bfloat16_tensors(samples)
        with collation.bfloat16_arrays:
            if source.where and self._collate_fn is default_collate:
                return collation.collate_lazily(samples)
            with collation.stacking_in_slot() if source.where and is_enabled() else nullcontext():
                return self._collate_fn(samples)

    def _fetch_what_loads(
        self, source: TorchSource, keys: Any, spares: list[Any], failed: list[FailedSample]
    ) -> Any:
        """Return what `source.fetch` gives without the bad samples, or None if none is left."""
        if together := source.fetches_together(keys):
            with suppress(Exception):
                return source.fetch(keys)
        loaded: list[tuple[Any, Any]] = []  # each key, and what was fetched for it alone
        each_key = members(keys, batched=self._batched)
        for row, key in enumerate(each_key):
            try:
                loaded.append((key, source.fetch_some(keys, [key])))
            except Exception as error:
                if is_quit(error):
                    raise
                index = -1
                with suppress(TypeError):
                    index = operator.index(key)
                last_chance = self._never_empty and not loaded and row == len(each_key) - 1
                replaces = self._on_error == "replace" or last_chance
                tries = self._substitutes(source, index, each_key, spares) if replaces else ()
                loaded += (other := _first_that_loads(source, keys, tries))
                failed.append(FailedSample(index, Failure.of(error), bool(other)))
        if not loaded:
            return None
        if together:  # only the dataset knows how to join its samples
            return source.fetch_some(keys, [key for key, _ in loaded])
        return [sample for _, (sample,) in loaded]

    def _substitutes(
        self, source: TorchSource, failed: int, batch: list[Any], spares: list[Any]
    ) -> Iterator[Any]:
        seed = random.getrandbits(63)
        if self._is_grouped:
            yield from substitutes(seed, 0, 0, failed, batch)
        yield from substitutes(seed, 0, 0, failed, spares or length_of(source.dataset) or 1)


def _first_that_loads(
    source: TorchSource, keys: Any, tries: Iterable[Any]
) -> list[tuple[Any, Any]]:
    for key in tries:
        with suppress(Exception):
            return [(key, source.fetch_some(keys, [key]))]
    return []
