"""Joins listings into what an ImageTable holds: its rows, its labels and its class names."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import DatasetError, printable, warn
from ...memory.disk_cache import DiskCache
from ...storage.filesystem import FileSystem, is_url, join
from ..file_tables import without_query
from ..index import PathTable
from ..labels import label_array
from . import columns, scratch
from .listing import Lister
from .row_groups import RowGroups
from .rows import AT_PATH, FILE, GROUP, IN_COPY, NO_IMAGE, NO_LABEL, SIZE, TableRows

_URLS_AT_ONCE = 16


class Listed(NamedTuple):
    rows: TableRows
    labels: NDArray[Any]
    classes: list[str] | None


def list_files(
    locations: list[str],
    filesystem: FileSystem,
    image: str,
    label: str | None,
    cache: DiskCache | None,
) -> Listed:
    """List the rows of Parquet and Arrow files, one file after another."""
    with closing(Lister(filesystem, image, label, cache)) as lister:
        pool = ThreadPoolExecutor(_URLS_AT_ONCE)
        try:
            each = pool.map if any(map(is_url, locations)) else map
            found = list(each(lister.list_file, locations))
        finally:
            pool.shutdown(cancel_futures=True)
        copied = lister.copied()
    files, listings = [file for file, _ in found], [listing for _, listing in found]
    listing = _concatenate(listings, locations, label)
    places = _places(listing)
    places[:, FILE] = np.repeat(np.arange(len(files)), list(map(len, listings)))
    if copied is not None:
        warn(
            f"{printable(locations[places[places[:, GROUP] == IN_COPY][0, FILE]])} is an Arrow "
            "file that is compressed or at a URL. So each rank and each run copies its images "
            f"({len(copied) / 1e6:,.0f} MB in all) to a temporary file in "
            f"{printable(scratch.scratch_folder())}. Save it uncompressed on this machine."
        )
    groups = _number_groups(places)
    row_groups = RowGroups(filesystem, files, image, groups, cache) if len(groups) else None
    paths = PathTable(p for file, part in found for p in _paths(file.location, part, filesystem))
    labels = _mark_rows(places, listing, label)
    rows = TableRows(filesystem, paths, places, files, row_groups, copied)
    return Listed(rows, labels, _classes(listing))


def list_table(
    table: Any, indices: Any, filesystem: FileSystem, image: str, label: str | None
) -> Listed:
    """List the rows of an Arrow table, or only those at `indices`."""
    with closing(Lister(filesystem, image, label, None)) as lister:
        files, listing = lister.list_table(table)
        copied = lister.copied()
    numbers = np.arange(len(listing)) if indices is None else indices.to_numpy()
    listing = listing.take(numbers)
    places = _places(listing)
    pairs = zip(numbers.tolist(), _given_paths(listing), strict=True)
    paths = PathTable(os.path.expanduser(path) if path else f"row {n}" for n, path in pairs)
    labels = _mark_rows(places, listing, label)
    rows = TableRows(filesystem, paths, places, files, None, copied)
    return Listed(rows, labels, _classes(listing))


def _concatenate(listings: list[Any], locations: list[str], label: str | None) -> Any:
    """Join the listings of shards. Their labels must mean the same."""
    filled = [pair for pair in zip(listings, locations, strict=True) if len(pair[0])]
    first, first_location = filled[0] if filled else (listings[0], "")
    schema = first.schema
    for listing, location in filled:
        problem = "other class names than" if _classes(listing) != _classes(first) else None
        try:
            schema = pa.unify_schemas([schema, listing.schema], promote_options="permissive")
        except pa.ArrowException:
            problem = f"the type {listing['label'].type}, not {schema.field('label').type} as"
        if problem:
            raise DatasetError(
                f"Column {label!r} of {printable(location)} has {problem} in "
                f"{printable(first_location)}. Give only the files of one dataset, or pass "
                "label=None."
            )
    return pa.concat_tables([listing.cast(schema) for listing, _ in filled] or [first])


def _classes(listing: Any) -> Any:
    return json.loads(listing.schema.metadata[b"classes"])


def _places(listing: Any) -> NDArray[np.int64]:
    if not len(listing):
        raise DatasetError("The table has no rows")
    return np.column_stack([listing[n].to_numpy() for n in ("file", "group", "start", "size")])


def _number_groups(places: NDArray[np.int64]) -> NDArray[np.int64]:
    """Number the row groups of all files together, and return the table for `RowGroups`."""
    rows = np.flatnonzero(places[:, GROUP] >= 0)
    keys = places[rows, FILE] << 32 | places[rows, GROUP]
    keys, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    places[rows, GROUP] = numbers
    sizes = np.bincount(numbers, places[rows, SIZE]).astype(np.int64)
    return np.column_stack([keys >> 32, keys & 0xFFFFFFFF, counts, sizes])


def _given_paths(listing: Any) -> Iterator[str | None]:
    """Yield the path of each row that has no bytes, and None for the others."""
    for batch in listing.to_batches(1 << 16):
        pairs = zip(batch["path"].to_pylist(), batch["size"].to_numpy().tolist(), strict=True)
        yield from (None if size else path for path, size in pairs)


def _paths(location: str, listing: Any, filesystem: FileSystem) -> Iterator[str]:
    """Yield the path of each row's image, or else a name for the row."""
    name = without_query(location)
    if listing["size"].to_numpy().all():
        yield from map(f"{name}#".__add__, map(str, range(len(listing))))
        return
    folder, is_beside = os.path.dirname(name), None
    for number, path in enumerate(_given_paths(listing)):
        if not path:
            yield f"{name}#{number}"
        elif is_url(path := os.path.expanduser(path)) or os.path.isabs(path):
            yield path
        else:
            if is_beside is None:  # `datasets` writes paths that start at the working directory
                is_here = not is_url(name) and os.path.exists(filesystem.local(path))
                is_beside = not is_here or os.path.exists(join(folder, path))
            yield join(folder, path) if is_beside else path


def _mark_rows(places: NDArray[np.int64], listing: Any, label: str | None) -> NDArray[Any]:
    """Mark the rows that lack bytes or a label, and return the labels."""
    if (empty := places[:, SIZE] == 0).any():
        has_path = np.fromiter(map(bool, _given_paths(listing)), bool)
        places[empty, GROUP] = np.where(has_path[empty], AT_PATH, NO_IMAGE)
    if label is None:
        return label_array(None, len(places))
    column = listing["label"].combine_chunks()
    if column.null_count == len(column):
        raise DatasetError(f"Column {label!r} is null in every row. Pass label=None.")
    labels, is_valid = columns.label_values(column, label), columns.valid(column)
    places[~is_valid, GROUP] = NO_LABEL
    if _classes(listing) and (count := np.count_nonzero(labels[is_valid] == -1)):
        warn(
            f"{count:,} of {len(labels):,} rows have the label -1, which means that their class "
            "is not known. They are loaded with that label."
        )
    return label_array(labels, len(places))
