"""Calls a PyTorch dataset as PyTorch's own workers do."""

from __future__ import annotations

import numbers
import random
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker

from ..datasets.source import PathOf, SampleSource
from ..epoch.states import length_of
from ..imaging.lazy import pending
from ..rng.reseeding import warning_of_fixed_seed
from .arguments import Arguments
from .batches import tensor_parts
from .keys import is_index_list, like
from .translation.folders import FolderSource
from .translation.rules import NotNative


class TorchSource(SampleSource):
    """Any indexed PyTorch dataset. `CollatedFormat` fetches a batch's samples from it."""

    def __init__(
        self, loader: Arguments, seed: int, native: FolderSource | None, path_of: PathOf | None
    ) -> None:
        """`native` loads the same samples as `loader.dataset`, but faster."""
        super().__init__(loader.dataset, path_of or (native.path if native else None))
        self.is_stateful, self.is_exact = loader.is_exact, loader.extras.exact
        self.where = ""  # names the worker in errors
        self.init_error: Any = None  # if worker_init_fn raised, it is every batch's error
        self._native, self._seed = native, seed
        self._num_workers, self._worker_init_fn = loader.num_workers, loader.worker_init_fn
        self._batched = loader.batch_sampler is not None

    @property
    def size(self) -> int:
        return length_of(self.dataset) or 1

    def name(self, index: int) -> str:
        return f"the batch that starts with {super().name(index)}"

    def start_worker(self, worker_id: int) -> None:
        self.where, seed = f"in DataLoader worker process {worker_id}", self._seed + worker_id
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(worker._generate_state(self._seed, worker_id))
        worker._worker_info = worker.WorkerInfo(
            id=worker_id, num_workers=self._num_workers, seed=seed, dataset=self.dataset
        )
        tensor_parts.keep_out_of_dev_shm()
        if self._worker_init_fn:
            try:
                watch = warning_of_fixed_seed(self._worker_init_fn, self.dataset)
                with nullcontext() if self.is_stateful else watch:
                    self._worker_init_fn(worker_id)
            except Exception:
                self.init_error = ExceptionWrapper(where=self.where)
            if self._native:  # the function may have changed the dataset
                self._native = None
                with suppress(NotNative):
                    self._native = FolderSource(self.dataset)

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
