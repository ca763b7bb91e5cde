"""The base class of the datasets that must look through large files to find their samples."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from ..memory.disk_cache import DiskCache
from ..options import folder_path
from .images import ImageList, PathLike


class ListedImages(ImageList, ABC):
    """An image dataset that lists its samples when they are first needed.

    So a loader that is made later can still supply the listing from its `cache_dir`.
    """

    _disk_cache: DiskCache | None = None
    _listed_names: tuple[str, ...] = ("_files", "_labels")  # the attributes that `_list` sets

    def _init_cache(self, cache_dir: PathLike | None) -> None:
        if cache_dir is not None:
            self._disk_cache = DiskCache(folder_path("cache_dir", cache_dir))

    @abstractmethod
    def _list(self, cache: DiskCache | None) -> None:
        """Find the samples, and set the attributes in `_listed_names`."""

    def _use_cache(self, cache: DiskCache) -> None:
        self._disk_cache = cache

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in self._listed_names:
                self._listed_at = time.time()
                self._list(self._disk_cache)
            return object.__getattribute__(self, name)
