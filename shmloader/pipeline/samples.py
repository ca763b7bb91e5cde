"""Loads one sample with its own randomness. The decoders and SequentialLoader share this."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..datasets.access import Access
from ..datasets.keeping import keeper
from ..generators import ForeignGenerators
from ..memory.cache import Cache
from ..order import sample_seed
from ..randomness import set_sample_seed


class SampleMaker:
    def __init__(
        self, access: Access, seed: int, cache: Cache | None = None, *, in_threads: bool = False
    ) -> None:
        self.cache_hits = 0
        self._keeper = keeper(access, cache) if cache else None
        self._access = access
        self._seed = seed
        # Threads share a user's generators with each other and with the training loop.
        seeds_users_code = not (access.is_builtin or in_threads)
        self._foreign = ForeignGenerators(access.dataset) if seeds_users_code else None

    def make(self, epoch: int, position: int, index: int, data: memoryview | None = None) -> Any:
        """The sample, from `data` if that has been read already."""
        decode: Callable[[int, Any], Any] = self._access.decode
        if self._keeper and (kept := self._keeper.cache.get(index)) is not None:
            decode, data = self._keeper.decode_kept, kept
            self.cache_hits += 1
        elif self._keeper:
            decode = self._keeper.decode_and_keep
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
                sample = decode(index, data)
            finally:
                set_sample_seed(None)
            # A sample that itself imported torch drew from an unseeded generator: do it again.
            if not (self._foreign and self._foreign.notice_torch()):
                return sample

    @contextmanager
    def leaving_generators_alone(self) -> Iterator[None]:
        with self._foreign.preserved() if self._foreign else nullcontext():
            yield
