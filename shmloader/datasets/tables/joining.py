"""Joins listings into what an ImageTable holds: its rows, its labels and its class names."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...cache.disk import DiskCache
from ...errors import DatasetError, printable, warn
from ...storage.filesystem import FileSystem, is_url, join, without_query
from ..index import PathTable
from ..labels import label_array
from ..listed import OnDamage, each_intact
from . import AT_PATH, FILE, GROUP, IN_COPY, NO_IMAGE, NO_LABEL, SIZE, columns
from .files import naming_errors, scratch_folder
from .listing import Lister
from .reading import Listing, RowGroups, RowTable, TableFile


class Listed(NamedTuple):
    rows: RowTable
    labels: list[NDArray[Any]]  # of each column
    nulls: list[NDArray[np.bool_] | None]  # of each column: which rows are null, if any are
    classes: list[str] | None  # of the first column


def list_files(
    locations: list[str],
    filesystem: FileSystem,
    image: str,
    labels: tuple[str, ...],
    cache: DiskCache | None,
    on_damage: OnDamage,
) -> Listed:
    """List the rows of Parquet and Arrow files, one file after another."""

    def list_file(location: str) -> tuple[TableFile, Any]:
        with naming_errors(location):
            file = TableFile.at(location, filesystem)
        listing, digest = lister.list_file(location, file.version, lambda: file.check(filesystem))
        return file._replace(listing=Listing(image, labels, digest)), listing

    with closing(Lister(filesystem, image, labels, cache)) as lister:
        found = [pair for _, pair in each_intact(list_file, locations, on_damage)]
        copied = lister.copied()
    files, listings = [file for file, _ in found], [listing for _, listing in found]
    locations = [file.location for file in files]
    listing = _concatenate(listings, locations, labels)
    places = _places(listing)
    places[:, FILE] = np.repeat(np.arange(len(files)), list(map(len, listings)))
    if copied is not None:
        warn(
            f"{printable(locations[places[places[:, GROUP] == IN_COPY][0, FILE]])} is an Arrow "
            "file that is compressed or at a URL. So each rank and each run copies its images "
            f"({len(copied) / 1e6:,.0f} MB in all) to a temporary file in "
            f"{printable(scratch_folder())}. Save it uncompressed on this machine."
        )
    groups = _number_groups(places)
    row_groups = RowGroups(filesystem, files, image, groups, cache) if len(groups) else None
    paths = PathTable(p for file, part in found for p in _paths(file.location, part, filesystem))
    values, nulls = _mark_rows(places, listing, labels)
    rows = RowTable(filesystem, paths, places, files, row_groups, copied)
    return Listed(rows, values, nulls, next(iter(_classes(listing)), None))


def list_table(
    table: Any, indices: Any, filesystem: FileSystem, image: str, labels: tuple[str, ...]
) -> Listed:
    """List the rows of an Arrow table, or only those at `indices`."""
    with closing(Lister(filesystem, image, labels, None)) as lister:
        locations, listing = lister.list_table(table)
        copied = lister.copied()
    files = [TableFile.at(location, filesystem) for location in locations]
    numbers = np.arange(len(listing)) if indices is None else indices.to_numpy()
    listing = listing.take(numbers)
    places = _places(listing)
    pairs = zip(numbers.tolist(), _given_paths(listing), strict=True)
    paths = PathTable(os.path.expanduser(path) if path else f"row {n}" for n, path in pairs)
    values, nulls = _mark_rows(places, listing, labels)
    rows = RowTable(filesystem, paths, places, files, None, copied)
    return Listed(rows, values, nulls, next(iter(_classes(listing)), None))


def _concatenate(listings: list[Any], locations: list[str], labels: tuple[str, ...]) -> Any:
    """Join the listings of shards. Their labels must mean the same."""
    filled = [pair for pair in zip(listings, locations, strict=True) if len(pair[0])]
    first, first_location = filled[0] if filled else (listings[0], "")
    schema = first.schema
    for (listing, location), (number, label) in itertools.product(filled, enumerate(labels)):
        has_same_classes = _classes(listing)[number] == _classes(first)[number]
        problem, name = None if has_same_classes else "other class names than", f"label {number}"
        try:
            own = pa.schema([listing.schema.field(name)])
            schema = pa.unify_schemas([schema, own], promote_options="permissive")
        except pa.ArrowException:
            problem = f"the type {listing[name].type}, not {schema.field(name).type} as"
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


def _mark_rows(
    places: NDArray[np.int64], listing: Any, labels: tuple[str, ...]
) -> tuple[list[NDArray[Any]], list[NDArray[np.bool_] | None]]:
    """Mark the rows that lack bytes or a label. Return the values and the nulls of each label."""
    if (empty := places[:, SIZE] == 0).any():
        has_path = np.fromiter(map(bool, _given_paths(listing)), bool)
        places[empty, GROUP] = np.where(has_path[empty], AT_PATH, NO_IMAGE)
    arrays, nulls = list[NDArray[Any]](), list[NDArray[np.bool_] | None]()
    for number, (label, classes) in enumerate(zip(labels, _classes(listing), strict=True)):
        column = listing[f"label {number}"].combine_chunks()
        if column.null_count == len(column):
            raise DatasetError(f"Column {label!r} is null in every row. Pass label=None.")
        values, is_valid = columns.label_values(column, label), columns.valid(column)
        places[~is_valid, GROUP] = NO_LABEL
        if classes and (count := np.count_nonzero(values[is_valid] == -1)):
            warn(
                f"{count:,} of {len(values):,} rows have the label -1, which means that their "
                "class is not known. They are loaded with that label."
            )
        arrays.append(label_array(values, len(places)))
        nulls.append(~is_valid if column.null_count else None)
    return arrays or [label_array(None, len(places))], nulls
