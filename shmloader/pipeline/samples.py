"""Loads one sample with its own randomness. The decoders and SequentialLoader share this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..datasets.access import Access
from ..order import sample_seed
from ..randomness import ForeignGenerators, set_sample_seed


class SampleMaker:
    def __init__(self, access: Access, seed: int) -> None:
        self._access = access
        self._seed = seed
        self._foreign = None if access.is_builtin else ForeignGenerators(access.dataset)

    def make(self, epoch: int, position: int, index: int, data: memoryview | None = None) -> Any:
        """The sample, from `data` if that has been read already."""
        if data is None and self._access.splits:
            data = self._access.read(index)
        seed = sample_seed(self._seed, epoch, position, index)
        while True:
            # Beside a user's code the steps draw from the global `random`, as they do outside a
            # loader, so that reseeding it crops an image and its mask alike.
            if self._foreign:
                self._foreign.seed(seed)
            else:
                set_sample_seed(seed)
            try:
                sample = self._access.decode(index, data)
            finally:
                set_sample_seed(None)
            # A sample that itself imported torch drew from an unseeded generator: do it again.
            if not (self._foreign and self._foreign.notice_torch()):
                return sample

    @contextmanager
    def leaving_generators_alone(self) -> Iterator[None]:
        with self._foreign.preserved() if self._foreign else nullcontext():
            yield
