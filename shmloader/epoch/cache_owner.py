"""Decides how long a loader's cache lives."""

from __future__ import annotations

import os
from typing import Any

from .. import interrupts
from ..datasets.index import LazyList
from ..datasets.source import ImageSource, SampleSource
from ..memory.cache import Cache
from ..transforms.compose import split_fixed


class CacheOwner:
    """Holds a loader's cache in the training process, where it outlives the workers."""

    def __init__(self) -> None:
        self._held: tuple[Cache, object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheOwner, ()  # a copy of a loader starts with an empty cache

    def cache_for(self, source: SampleSource, budget: int) -> Cache:
        """Return the cache. It is a new one if the source has changed since the last call."""
        # A fork needs its own, because its parent may empty the inherited one at any moment.
        signature = os.getpid(), _signature(source)
        if not self._held or self._held[1] != signature:
            with interrupts.postponed():
                self._held = None  # not closed, because an unfinished epoch may still use it
                self._held = Cache(source.size, budget), signature
        return self._held[0]

    def drop(self) -> None:
        """Free the cache. The workers that use it must have stopped."""
        held, self._held = self._held, None
        if held:
            held[0].close()


def _signature(source: SampleSource) -> object:
    """Return a value that changes when the cached data is out of date, as after a new Resize."""
    transforms = source.transforms if isinstance(source, ImageSource) else []
    steps = [repr(split_fixed(transform)[0]) for transform in transforms]
    metadata = isinstance(source, ImageSource) and source.needs_metadata
    # Our own datasets' paths cannot change, but those that are looked up in torchvision's can.
    paths = source.file_table.paths if source.file_table else ()
    return source.size, steps, metadata, isinstance(paths, LazyList) and hash(tuple(paths))
