"""Decides which files make a table."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import DatasetError, OptionError, printable
from ...storage.filesystem import FileSystem, is_url, join
from .. import series
from ..file_tables import without_query
from ..roots import expand_glob
from ..scan import scan_folder, scan_url
from .opening import naming_errors

TABLE_SUFFIX = re.compile(r"\.(parquet|parq|pq|arrow|arrows|feather|ipc)$", re.I)
# pyarrow and Spark skip names that start with "_", and `Dataset.map` writes the other kind.
_NO_DATA = re.compile(r"(^|/)(_[^/=]*(/|$)|cache-[^/]*arrow$)")
_LOGS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
}
_MOST_JSON_BYTES = 64 << 20


def find_files(given: Sequence[str], filesystem: FileSystem) -> list[str]:
    """Return the files that paths, URLs, patterns and folders name, with local paths absolute."""
    found: list[str] = []
    for pattern in given:
        matches = expand_glob(pattern, filesystem)
        files = [file for match in matches for file in _files_at(match, filesystem)]
        if matches != [pattern]:
            files = _without_repeats(files)
            series.warn_unless_one_series(pattern, files)
        found += files
    if not found or len(set(found)) < len(found):
        raise OptionError("The table must name at least one file, and none twice")
    return found


def _files_at(given: str, filesystem: FileSystem) -> list[str]:
    if is_url(given):
        is_file = without_query(given) != given or TABLE_SUFFIX.search(given)
        return [given] if is_file else _files_in(given, filesystem)
    if not os.path.exists(path := filesystem.local(given)):
        raise DatasetError(f"{printable(path)} does not exist")
    return _files_in(path, filesystem) if os.path.isdir(path) else [path]


def _files_in(folder: str, filesystem: FileSystem) -> list[str]:
    """Return the tables below a folder. They must be the whole of one series."""
    names = _names_in(folder, filesystem)
    _refuse_logged_tables(folder, names)
    tables = [name for name in names if TABLE_SUFFIX.search(name) and not _NO_DATA.search(name)]
    for name in names:
        if posixpath.basename(name) == "state.json":
            tables = _as_saved(folder, name, tables, filesystem)
    groups = _groups(folder, names, tables, filesystem)
    if not groups:
        raise DatasetError(
            f"{printable(folder)} has no .parquet or .arrow files. For a folder of image files, "
            "use ImageFolder."
        )
    if len(groups) > 1:
        raise DatasetError(
            f"{printable(folder)} holds several splits or configurations, by the names of its "
            f"files. Pass one of these, or a list of them: {series.describe(groups, folder)}."
        )
    if problem := series.why_incomplete(groups[0]):
        raise DatasetError(
            f"In {printable(folder)}, {problem}. Download or save it again. To load some of the "
            "shards, pass a pattern or a list."
        )
    return [join(folder, name) for name in groups[0]]


def _names_in(folder: str, filesystem: FileSystem) -> list[str]:
    """Return the sorted relative paths of the visible files below a folder."""
    names: list[str] = []

    def add(below: str, files: Iterable[tuple[str, int]]) -> None:
        names.extend([posixpath.join(below, name) for name, _ in files])

    if is_url(folder):
        scan_url(folder, add, filesystem)
    else:
        scan_folder(folder, add, lambda name: False)
    return sorted(names)


def _refuse_logged_tables(folder: str, names: list[str]) -> None:
    for kind, log in _LOGS.items():
        if any(map(log.search, names)):
            raise DatasetError(
                f"{printable(folder)} is a table of {kind}. Its files may hold deleted rows, and "
                "only its log says which. Read it with its own library, and pass that Arrow table."
            )


def _as_saved(folder: str, state: str, tables: list[str], filesystem: FileSystem) -> list[str]:
    """Keep only the shards that a state.json lists, as `save_to_disk` leaves older ones."""
    if (entries := _field(join(folder, state), "_data_files", filesystem)) is None:
        return tables
    start = state.removesuffix("state.json")
    with naming_errors(join(folder, state)):
        listed = [start + entry["filename"] for entry in entries]
    if missing := sorted(set(listed).difference(tables)):
        raise DatasetError(
            f"{printable(join(folder, missing[0]))} is missing, though state.json lists that "
            "shard. Download or save the dataset again."
        )
    return [name for name in tables if posixpath.dirname(name) != start[:-1]] + listed


def _groups(
    folder: str, names: list[str], tables: list[str], filesystem: FileSystem
) -> list[list[str]]:
    """Return the tables of each split."""
    has_dict = "dataset_dict.json" in names
    if has_dict and (splits := _field(join(folder, "dataset_dict.json"), "splits", filesystem)):
        groups = [[name for name in tables if name.startswith(f"{split}/")] for split in splits]
        if missing := [split for split in splits if f"{split}/state.json" not in names]:
            raise DatasetError(
                f"{printable(join(folder, missing[0]))} is missing, though dataset_dict.json lists "
                "that split. Download it again, or pass the folder of another split."
            )
        return list(filter(None, groups))
    kept = set(_without_repeats([join(folder, name) for name in tables]))
    return series.series_of([name for name in tables if join(folder, name) in kept])


def _field(location: str, name: str, filesystem: FileSystem) -> Any:
    """Return a field of one of the JSON files that `save_to_disk` writes, or None."""
    with naming_errors(location):
        content = json.loads(filesystem.read(location, _MOST_JSON_BYTES))
    return content.get(name) if isinstance(content, dict) else None


def _without_repeats(locations: list[str]) -> list[str]:
    """Leave out the links to a file that is there already."""
    if is_url(locations[0] if locations else ""):
        return locations
    by_file: dict[str, list[str]] = {}
    for path in locations:
        by_file.setdefault(os.path.realpath(path), []).append(path)
    kept = set[str]()
    for real, paths in by_file.items():
        # The hub's cache keeps equal shards as links to one file.
        numbered = {series.shard_number(path): path for path in reversed(paths)}
        numbered.pop(None, None)
        own = [path for path in paths if os.path.basename(path) == os.path.basename(real)]
        kept.update([real] if real in paths else numbered.values() or (own or paths)[:1])
    return [path for path in locations if path in kept]
