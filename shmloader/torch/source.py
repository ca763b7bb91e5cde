"""Calls a PyTorch dataset as PyTorch's own workers do."""

from __future__ import annotations

import numbers
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.utils import data

from ..datasets.source import BatchSource, PathOf, SampleSource
from ..epoch.states import length_of
from ..imaging.lazy import pending
from ..imaging.lazy.patches import is_patched
from ..rng.reseeding import warning_of_fixed_seed
from . import internals
from .arguments import Arguments
from .batches import collation
from .keys import is_index_list, like
from .translation.folders import FolderSource, native_source
from .translation.rules import NotNative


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


class TorchSource(BatchSource):
    """Any indexed PyTorch dataset. `CollatedFormat` fetches a batch's samples from it."""

    def __init__(
        self, loader: Arguments, seed: int, native: FolderSource | None, path_of: PathOf | None
    ) -> None:
        """`native` loads the same samples as `loader.dataset`, but faster."""
        super().__init__(loader.dataset, path_of or (native.path if native else None))
        self.is_stateful, self.is_exact = loader.is_exact, loader.extras.exact
        # Several workers would disturb each other's seeks, so only then is PyTorch not followed.
        is_racy = loader.num_workers > 1 and not loader.is_stream
        self.has_own_file_positions = is_racy or not loader.is_exact
        self.runs_user_code = not _only_indexes_tensors(loader)
        self.where = ""  # names the worker in errors
        self.init_error: Any = None  # if worker_init_fn raised, it is every batch's error
        self._native, self._seed = native, seed
        self._num_workers, self._worker_init_fn = loader.num_workers, loader.worker_init_fn
        self._batched = loader.batch_sampler is not None

    @property
    def size(self) -> int:
        # PyTorch's iterator does not ask for the length, which may be slow or have side effects.
        return 1 if self.is_stateful else length_of(self.dataset) or 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_path_of": None}  # it may be a lambda, and only the feeder calls it

    def for_feeder(self) -> SampleSource:
        path_of = self._path_of
        if self._native and path_of == self._native.path:
            path_of = list(map(path_of, range(self.size))).__getitem__
        source = BatchSource(None, path_of)  # it needs neither the dataset nor torch
        source.is_stateful = self.is_stateful
        return source

    def start_worker(self, worker_id: int) -> None:
        self.where = f"in DataLoader worker process {worker_id}"
        if self.is_stateful:
            internals.take_worker_signals()
        internals.become_worker(worker_id, self._num_workers, self._seed, self.dataset)
        collation.keep_out_of_dev_shm()
        if self._worker_init_fn:
            try:
                watch = warning_of_fixed_seed(self._worker_init_fn, self.dataset)
                with nullcontext() if self.is_stateful else watch:
                    self._worker_init_fn(worker_id)
            except Exception:
                self.init_error = internals.wrapped_error(self.where)
            if self._native:  # the function may have changed the dataset
                self._native = None
                with suppress(NotNative):
                    self._native = native_source(self.dataset)

    def stop_worker(self) -> None:
        internals.cease_to_be_worker()

    def fetch(self, keys: Any) -> Any:
        """Return the samples for these keys."""
        if self._has_getitems:
            return self.dataset.__getitems__(keys)
        return [self._sample(key) for key in keys]

    def fetches_together(self, keys: Any) -> bool:
        """Return whether the dataset loads all the samples of these keys in one call."""
        return self._has_getitems or (not self._batched and is_index_list(keys[0]))

    def fetch_some(self, keys: Any, samples: list[Any]) -> Any:
        """Fetch other samples than `keys`, in the same way."""
        is_one_key = not self._batched and is_index_list(keys[0])
        return self.fetch([like(keys[0], samples)] if is_one_key else samples)

    @property
    def _has_getitems(self) -> bool:
        return self._batched and not self._native and bool(getattr(self.dataset, "__getitems__", 0))

    def _sample(self, key: Any) -> Any:
        is_native = self._native and isinstance(key, numbers.Integral)
        sample = self._native.sample(key) if self._native and is_native else self.dataset[key]
        pending.settle()
        return sample
