"""Lets what users stored with earlier releases open: their pickles and their saved states.

Release 1 is commit c10333b, and release 2 is commit e969f83. Both had the version 0.1.0.

A pickle names the module, the class and the attributes of each object in it. When one of those
names changes, add a row to `MOVED`. This module finds the package's classes by their names, and
only when a pickle needs them, so that it costs nothing at import.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from abc import ABC
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

State = dict[str, Any]  # the pickled attributes of an object


def _current(name: str) -> Any:
    """Return what a name such as "datasets.index:PathTable" stands for."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f"shmloader.{module}"), attribute)


def _loose_files_1(state: State) -> Any:
    loose_files = _current("datasets.file_tables:LooseFiles")
    return loose_files(state["places"], state["paths"], state["_inodes"])


def _archive_members_1(state: State) -> Any:
    """In release 1, the path of a member held the query of its archive's URL."""
    archives = [state["_archives"][number] for number in state["_table"][:, 0].tolist()]
    without_query = _current("storage.filesystem:without_query")
    pairs = zip(archives, state["paths"], strict=True)
    paths = (without_query(archive) + path[len(archive) :] for archive, path in pairs)
    table = _current("datasets.index:PathTable")(paths)
    return _archive_members_2(state | {"filesystem": state["places"], "paths": table})


def _archive_members_2(state: State) -> Any:
    extent_table, rows = _current("datasets.file_tables:ExtentTable"), state["_table"][:, None]
    return extent_table(state["filesystem"], state["paths"], state["_archives"], rows)


def _shard_members_2(state: State) -> Any:
    """Release 2 kept the extents of labels apart from those of images, with no shard's number."""
    images, labels = state["_table"][:, None], state["_label_extents"]
    shards = images[:, :, :1].repeat(labels.shape[1], axis=1)
    rows = np.hstack([images, np.dstack([shards, labels])])
    return _current("datasets.file_tables:ExtentTable")(
        state["filesystem"], state["paths"], state["_archives"], rows, state["_extensions"]
    )


def _table_rows_2(state: State) -> Any:
    names = "filesystem", "paths", "_places", "_table_files", "row_groups", "_copied"
    return _current("datasets.tables.reading:RowTable")(*(state[name] for name in names))


def _selected_files_2(state: State) -> Any:
    return state["_whole"].select(state["_indices"])


# Each key is an old "module:Class", or an old "module" for all of its classes that have no row.
# The value is the new name, or a function that makes the new object from the old attributes.
# An old module must either be gone, or be imported before `install` is called.
MOVED: dict[str, str | Callable[[State], Any]] = {
    # Release 1
    "datasets.sources:Files": _loose_files_1,
    "datasets.sources:Members": _archive_members_1,
    "storage.places:Places": "storage.filesystem:FileSystem",
    # Release 2
    "datasets.file_tables:ArchiveMembers": _archive_members_2,
    "datasets.shards.table:ShardMembers": _shard_members_2,
    "datasets.subsets.table:SelectedFiles": _selected_files_2,
    "datasets.subsets.table:_SelectedPaths": "datasets.index:SelectedPaths",
    "datasets.tables.row_groups": "datasets.tables.reading",
    "datasets.tables.rows:TableRows": _table_rows_2,
    "datasets.tables.scratch": "datasets.tables.files",
    "datasets.tables.table_files": "datasets.tables.reading",
    "memory.disk_cache": "cache.disk",
}


def install() -> None:
    """Make the old names in `MOVED` importable. A module that is gone gets an empty stand-in."""
    for old in {name.partition(":")[0] for name in MOVED}:
        module = sys.modules.setdefault(f"shmloader.{old}", types.ModuleType(f"shmloader.{old}"))
        vars(module)["__getattr__"] = functools.partial(_find, old)


def _find(module: str, name: str) -> Any:
    new = MOVED.get(f"{module}:{name}")
    if callable(new):
        return type(name, (_Replaced,), {"convert": staticmethod(new)})
    if new:
        return _current(new)
    if module in MOVED and not name.startswith("__"):  # tools ask every module for `__file__`
        return _current(f"{MOVED[module]}:{name}")
    raise AttributeError(f"module 'shmloader.{module}' has no attribute {name!r}")


class _Replaced(ABC):  # Python can only change its class to another subclass of ABC
    """An object of a class that is gone. It turns into its successor when it is unpickled."""

    convert: Callable[[State], Any]

    def __setstate__(self, state: State) -> None:
        new = self.convert(state)
        self.__class__ = type(new)
        vars(self).update(vars(new))


def dataset_attributes(state: State) -> State:
    """Return the attributes of an image dataset, given those in a pickle of any release."""
    renamed = {"_files" if name == "_source" else name: value for name, value in state.items()}
    return {"_mode": "RGB", "_background": None} | renamed


def stats_fields(state: State) -> State:
    """Return the fields of a `Stats`. The others that release 1 lacks have defaults there."""
    return {"full_decodes": {}, "step_times": {}, "source_formats": {}} | state


class ToTensorDefaults:
    """A `ToTensor` of release 1 has no attributes, so pickle calls no `__setstate__` for it."""

    dtype, channels_last = "float32", False


def tar_checksum(header: memoryview) -> int | None:
    """Return the checksum in a tar's header. Release 1 pickled extents of codec -1 with that."""
    try:
        return int(bytes(header[148:156]).strip(b"\0 "), 8)
    except ValueError:
        return None


def paths_in_old_states(table: Any) -> Iterator[list[str]]:
    """Yield the other lists of paths from which release 1 may have described a table of extents.

    At an HTTP URL it unquoted the paths. Under a signed URL, it used the archive's name instead.
    """
    without_query, archives = _current("storage.filesystem:without_query"), table.locations()
    pairs = zip(archives, table.paths, strict=True)
    yield [path if without_query(archive) == archive else archive for archive, path in pairs]
    yield archives
