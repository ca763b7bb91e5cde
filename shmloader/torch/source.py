"""Calls a PyTorch dataset as PyTorch's own workers do."""

from __future__ import annotations

import numbers
import operator
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.utils import data

from ..batch.records import BatchRequest, FailedSample, LoadedBatch
from ..datasets.source import BatchSource, SampleSource, Traits
from ..diagnostics import timing
from ..epoch.states import length_of
from ..errors import Failure, is_quit
from ..hooks import pending
from ..hooks.patches import is_patched
from ..hooks.translation import NotNative
from ..imaging import context
from ..rng.reseeding import warning_of_fixed_seed
from ..rng.seeds import substitutes
from ..storage import opens
from . import internals
from .arguments import Arguments
from .batches import collation
from .folders import FolderSource, native_source
from .sampler import is_index_list, like, members


def _only_indexes_tensors(loader: Arguments) -> bool:
    """Return whether a batch can neither draw random numbers nor meet an image."""
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return (
        type(dataset) is data.TensorDataset
        and all(type(tensor) is torch.Tensor for tensor in dataset.tensors)
        and not (is_patched(data.TensorDataset) or is_patched(data.Subset))
        and loader.collate_fn in (data.default_collate, data.default_convert)
        and loader.worker_init_fn is None
    )


def _traits_of(loader: Arguments) -> Traits:
    runs_user_code = not _only_indexes_tensors(loader)
    # Several workers would disturb each other's seeks, so only then is PyTorch not followed.
    is_racy = loader.num_workers > 1 and not loader.is_stream
    return Traits(
        runs_user_code=runs_user_code,
        calls_pillow=runs_user_code,
        loads_batches=True,
        is_stateful=loader.is_exact,
        is_exact=loader.extras.exact,
        has_own_file_positions=is_racy or not loader.is_exact,
    )


class TorchSource(BatchSource):
    """Any indexed PyTorch dataset. One task fetches and collates a whole batch, as in PyTorch."""

    def __init__(
        self, loader: Arguments, seed: int, native: FolderSource | None, *, never_empty: bool
    ) -> None:
        """`native` loads the same samples as `loader.dataset`, but faster.

        `never_empty` replaces one sample if all of a batch are skipped, as ranks need.
        """
        path_of = None if loader.is_stream else loader.extras.path_of
        super().__init__(loader.dataset, _traits_of(loader), path_of=path_of)
        self._where = ""  # names the worker in errors, and is empty in the training process
        self._init_error: Any = None  # if worker_init_fn raised, it is every batch's error
        self._native, self._seed = native, seed
        self._watches_subsets = self.traits.runs_user_code and not is_patched(data.Subset)
        self._num_workers, self._worker_init_fn = loader.num_workers, loader.worker_init_fn
        self._collate_fn, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._on_error, self._never_empty = loader.extras.options.on_error, never_empty
        # A user's batch sampler may group samples by shape, and then only those fit the batch.
        self._is_grouped = self._batched and type(loader.batch_sampler) is not data.BatchSampler

    @property
    def size(self) -> int:
        # PyTorch's iterator does not ask for the length, which may be slow or have side effects.
        return 1 if self.traits.is_stateful else length_of(self.dataset) or 1

    def __getstate__(self) -> dict[str, Any]:
        # `path_of` may be a lambda, and only the feeder calls it.
        return vars(self) | {"_path_of": None, "reader": None}

    def for_feeder(self) -> SampleSource:
        # It needs no dataset, and no torch.
        return BatchSource(None, self.traits, path_of=self._path_of)

    def keys_of(self, request: BatchRequest) -> Sequence[Any]:
        with suppress(Exception):  # the worker raises it in the batch's turn
            keys, _ = pickle.loads(request.keys) if self._num_workers else request.keys
            return members(keys, batched=self._batched)
        return ()

    def path(self, index: int) -> str | None:
        return self._native.path(index) if self._native else super().path(index)

    def start_worker(self, worker_id: int) -> None:
        self._where = f"in DataLoader worker process {worker_id}"
        if self.traits.is_stateful:
            internals.take_worker_signals()
        internals.become_worker(worker_id, self._num_workers, self._seed, self.dataset)
        collation.keep_out_of_dev_shm()
        if self._worker_init_fn:
            try:
                watch = warning_of_fixed_seed(self._worker_init_fn, self.dataset)
                with nullcontext() if self.traits.is_stateful else watch:
                    self._worker_init_fn(worker_id)
            except Exception:
                self._init_error = internals.wrapped_error(self._where)
            if self._native:  # the function may have changed the dataset
                self._native = None
                with suppress(NotNative):
                    self._native = native_source(self.dataset)

    def stop_worker(self) -> None:
        internals.cease_to_be_worker()

    def decode(self, index: int, data: Any) -> LoadedBatch:
        """Return the batch, with its `data` in a list. In a worker, its `error` is wrapped.

        The format empties that list, to see which of the tensors the dataset has kept.
        """
        timing.note_images(0)
        if self._init_error is not None:
            return LoadedBatch(error=self._init_error)
        try:
            batch = self._batch(index, data)
        except Exception as error:
            return LoadedBatch(error=internals.wrapped_error(self._where) if self._where else error)
        timing.note_images(batch.samples)
        return batch._replace(data=[batch.data])

    def _batch(self, index: int, given: Any) -> LoadedBatch:
        keys, spares = pickle.loads(given) if self._where else given
        failed: list[FailedSample] = []
        asked = len(members(keys, batched=self._batched))
        if self._on_error == "raise":
            samples = self._fetch(keys)
        elif (samples := self._fetch_what_loads(keys, spares, failed)) is None:
            return LoadedBatch(failed=failed)
        count = max(1, asked - sum(not each.replaced for each in failed))
        batch = LoadedBatch(self._collate(samples), count, failed)
        opens.loaded(members(keys, batched=self._batched))  # for __getitems__ and collate_fn
        return batch

    def _collate(self, samples: Any) -> Any:
        samples = samples if self._batched else samples[0]
        if self._collate_fn is data.default_convert:
            samples = collation.with_bfloat16_tensors(samples)
        with collation.bfloat16_arrays:
            if self._where and self._collate_fn is data.default_collate:
                return collation.collate_lazily(samples)
            has_slot = context.current().allocate and context.lazy_images()
            with collation.stacking_in_slot() if has_slot else nullcontext():
                return self._collate_fn(samples)

    def _fetch(self, keys: Any) -> Any:
        """Return the samples for these keys."""
        if self._has_getitems and not self._is_plain_subset(keys):
            return self.dataset.__getitems__(keys)
        return [self._sample(key) for key in keys]

    @property
    def _has_getitems(self) -> bool:
        return self._batched and not self._native and bool(getattr(self.dataset, "__getitems__", 0))

    def _is_plain_subset(self, keys: Any) -> bool:
        """Return whether `__getitems__` would only load each sample, unseen by `opens`."""
        dataset = self.dataset
        while type(dataset) is data.Subset and "__getitems__" not in vars(dataset):
            dataset = dataset.dataset
        is_plain = self._watches_subsets and not getattr(dataset, "__getitems__", None)
        return is_plain and list not in map(type, keys)

    def _sample(self, key: Any) -> Any:
        is_native = self._native and isinstance(key, numbers.Integral)
        sample = self._native.sample(key) if self._native and is_native else self.dataset[key]
        pending.settle()
        opens.loaded((key,))
        return sample

    def _fetch_what_loads(self, keys: Any, spares: list[Any], failed: list[FailedSample]) -> Any:
        """Return what `_fetch` gives without the bad samples, or None if none is left."""
        is_one_key = not self._batched and is_index_list(keys[0])

        def fetch(some: list[Any]) -> Any:
            return self._fetch([like(keys[0], some)] if is_one_key else some)

        if together := self._has_getitems or is_one_key:
            with suppress(Exception):
                return self._fetch(keys)
        loaded: list[tuple[Any, Any]] = []  # each key, and what was fetched for it alone
        each_key = members(keys, batched=self._batched)
        for row, key in enumerate(each_key):
            try:
                loaded.append((key, fetch([key])))
            except Exception as error:
                if is_quit(error):
                    raise
                index, before = -1, len(loaded)
                with suppress(TypeError):
                    index = operator.index(key)
                is_last_chance = self._never_empty and not loaded and row == len(each_key) - 1
                replaces = self._on_error == "replace" or is_last_chance
                for other in self._substitutes(index, each_key, spares) if replaces else ():
                    with suppress(Exception):
                        loaded.append((other, fetch([other])))
                        break
                failed.append(FailedSample(index, Failure.of(error), len(loaded) > before))
        if not loaded:
            return None
        if together:  # only the dataset knows how to join its samples
            return fetch([key for key, _ in loaded])
        return [sample for _, (sample,) in loaded]

    def _substitutes(self, failed: int, batch: list[Any], spares: list[Any]) -> Iterator[Any]:
        """The batch is one task, so the pipeline cannot replace one of its samples."""
        seed = random.getrandbits(63)
        if self._is_grouped:
            yield from substitutes(seed, 0, 0, failed, batch)
        yield from substitutes(seed, 0, 0, failed, spares or length_of(self.dataset) or 1)
