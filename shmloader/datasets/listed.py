"""The base class of the datasets that must look through large files to find their samples."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..cache.disk import DiskCache
from ..errors import DamagedFile, DatasetError, warn
from ..options import folder_path
from ..storage.filesystem import is_url
from .images import ImageList, PathLike
from .scan import THREADS, thread_map

Result = TypeVar("Result")
# It is given each damaged file, and raises unless the others are to load without it.
OnDamage = Callable[[DamagedFile], None]


class ListedImages(ImageList, ABC):
    """An image dataset that lists its samples when they are first needed.

    So a loader that is made later can still supply the listing from its `cache_dir`, and say
    whether a damaged file is to be left out.
    """

    _disk_cache: DiskCache | None = None
    _skips_damage = False

    def _init_cache(self, cache_dir: PathLike | None) -> None:
        if cache_dir is not None:
            self._disk_cache = DiskCache(folder_path("cache_dir", cache_dir))

    @abstractmethod
    def _list(self, cache: DiskCache | None, on_damage: OnDamage) -> None:
        """Find the samples, and set `_files` and `_labels`."""

    def _use_cache(self, cache: DiskCache) -> None:
        self._disk_cache = cache

    def _use_policy(self, on_error: str) -> None:
        self._skips_damage = on_error != "raise"
        super()._use_policy(on_error)

    def _list_now(self) -> None:
        damaged: list[DamagedFile] = []

        def on_damage(error: DamagedFile) -> None:
            if not self._skips_damage:
                raise DatasetError(
                    f'{error}\nA loader with on_error="skip" leaves such a file out, if it is made '
                    "before anything needs the dataset's length."
                ) from error.__cause__
            damaged.append(error.with_traceback(None))

        self._listed_at = time.time()
        self._list(self._disk_cache, on_damage)
        self._damaged = tuple(damaged)
        if damaged:
            warn(
                f"{len(damaged)} of the dataset's files are left out, with all their samples; "
                f"loader.errors lists them. The first: {damaged[0]}"
            )

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in ("_files", "_labels"):
                self._list_now()
            return object.__getattribute__(self, name)


def each_intact(
    function: Callable[[str], Result], locations: Sequence[str], on_damage: OnDamage | None = None
) -> Generator[tuple[str, Result], None, None]:
    """Yield each file that is not damaged, with its result. Raises if all are damaged.

    With `on_damage`, all files are wanted, so those at URLs are listed ahead in threads. Close the
    generator to stop that.
    """

    def attempt(location: str) -> Result | DamagedFile:
        try:
            return function(location)
        except DamagedFile as error:
            return error

    # For local files, threads would only wait for each other's GIL.
    threads = THREADS if on_damage and any(map(is_url, locations)) else 1
    first, has_intact = None, False
    with thread_map(threads) as each:
        for location, result in zip(locations, each(attempt, locations), strict=True):
            if isinstance(result, DamagedFile):
                first = first or result
                if on_damage:
                    on_damage(result)
            else:
                has_intact = True
                yield location, result
    if first and not has_intact:
        raise first
