"""The training process's hold on the cache, which outlives any one set of workers."""

from __future__ import annotations

from typing import Any

from .. import interrupts
from ..datasets import keeping
from ..datasets.access import Access
from ..memory.cache import Cache


class CacheOwner:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held: tuple[Cache, object, interrupts.Finalizer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheOwner, (self._budget,)  # a copy of a loader starts with an empty one

    def cache_for(self, access: Access) -> Cache | None:
        if not self._budget:
            return None
        signature = keeping.signature(access)
        if not self._held or self._held[1] != signature:
            with interrupts.postponed():
                self.drop()
                cache = Cache(len(access.dataset), self._budget)
                self._held = (
                    cache,
                    signature,
                    interrupts.Finalizer(self, cache.close, at_exit=False),
                )
        return self._held[0]

    def drop(self) -> None:
        held, self._held = self._held, None
        if held:
            held[2].run()
