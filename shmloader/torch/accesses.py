"""How the pipeline calls a PyTorch dataset for a whole batch."""

from __future__ import annotations

import numbers
import pickle
import random
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate
from torch.utils.data._utils import worker

from ..datasets.access import Access, PathOf
from ..errors import Failure
from ..order import mix, substitute
from . import packing
from .folders import NativeFolders
from .packing import Outcome
from .rules import Unknown


class WorkerSetup(NamedTuple):
    """What PyTorch does as a worker starts."""

    dataset: Any
    num_workers: int
    seed: int
    worker_init_fn: Callable[[int], None] | None

    def run(self, seat: int) -> None:
        seed = self.seed + seat
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(mix(seed) >> 32)
        worker._worker_info = worker.WorkerInfo(
            id=seat, num_workers=self.num_workers, seed=seed, dataset=self.dataset
        )
        packing.keep_out_of_dev_shm()
        if self.worker_init_fn:
            self.worker_init_fn(seat)


class Batches:
    """Fetches and collates as PyTorch's workers do."""

    def __init__(
        self,
        setup: WorkerSetup,
        native: NativeFolders | None,
        collate_fn: Any,
        *,
        batched: bool,
        on_error: str,
        refill: bool,
    ) -> None:
        """`refill`: a batch must not be left out, even if all its samples are skipped."""
        self.dataset = setup.dataset
        self.native = native
        self._collate_fn = collate_fn
        self._setup = setup
        self._batched = batched
        self._on_error = on_error
        self._refill = refill
        self._broken: Any = None
        self._where: str | None = None  # None in the training process

    def enter_decoder(self, seat: int) -> None:
        self._where = f"in DataLoader worker process {seat}"
        if self._collate_fn is default_collate:
            self._collate_fn = packing.collate_lazily
        try:
            self._setup.run(seat)
        except Exception:
            self._broken = ExceptionWrapper(where=self._where)
        if self.native and self._setup.worker_init_fn:  # which may have changed anything
            self.native = None
            with suppress(Unknown):
                self.native = NativeFolders(self.dataset)

    def make(self, keys: Any) -> Outcome:
        try:
            return Outcome(error=self._broken) if self._broken is not None else self._make(keys)
        except Exception as error:
            return Outcome(error=ExceptionWrapper(where=self._where) if self._where else error)

    def _make(self, keys: Any) -> Outcome:
        failures: list[tuple[int, Failure, bool]] = []
        if not self._batched:
            keys = [keys]
        elif not isinstance(keys, Sized):
            keys = list(keys)
        if self._on_error == "raise":
            samples = self._fetch(keys)
        else:
            samples = self._fetch_what_loads(list(keys), failures)
            if not samples:
                return Outcome(None, 0, tuple(failures))
        count = len(keys) - sum(not replaced for *_, replaced in failures)
        batch = self._collate_fn(samples if self._batched else samples[0])
        return Outcome(batch, max(1, count), tuple(failures))

    def _sample(self, key: Any) -> Any:
        if self.native and isinstance(key, numbers.Integral):
            return self.native.sample(key)
        return self.dataset[key]

    def _fetch(self, keys: Any) -> Any:
        if self._batched and not self.native and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(keys)
        return [self._sample(key) for key in keys]

    def _fetch_what_loads(self, keys: list[Any], failures: list[tuple[int, Failure, bool]]) -> Any:
        samples: list[Any] = []
        for row, key in enumerate(keys):
            try:
                samples += self._fetch([key])
            except Exception as error:
                index = int(key) if isinstance(key, numbers.Integral) else -1
                last_chance = self._refill and not samples and row == len(keys) - 1
                stand_in = (
                    self._stand_in(index) if self._on_error == "replace" or last_chance else []
                )
                samples += stand_in
                failures.append((index, Failure.of(error), bool(stand_in)))
        return samples

    def _stand_in(self, failed: int) -> list[Any]:
        attempt, seed = 0, random.getrandbits(63)  # the batch's own generator
        while (index := substitute(len(self.dataset), seed, 0, 0, failed, attempt)) is not None:
            with suppress(Exception):
                return list(self._fetch([index]))
            attempt += 1
        return []


class _Keyed:
    """The least that passes for a dataset."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return 1

    def __getitem__(self, keys: Any) -> Outcome:
        return self.batches.make(keys)


class BatchAccess(Access):
    whole_batches = True

    def __init__(self, batches: Batches, path_of: PathOf | None, *, batched: bool) -> None:
        super().__init__(_Keyed(batches), path_of)
        self._batched = batched

    def enter_decoder(self, seat: int) -> None:
        self.dataset.batches.enter_decoder(seat)

    def name(self, index: int) -> str:
        return f"the batch that starts with {super().name(index)}"

    def pull(self, index: int, keys: bytes) -> int:
        given = pickle.loads(keys)
        return sum(Access.pull(self, key, b"") for key in (given if self._batched else [given]))

    def decode(self, index: int, data: Any) -> Any:
        """In the training process the keys come as they are, in a list."""
        return self.dataset[data[0] if isinstance(data, list) else pickle.loads(data)]
