"""Opens the data that a command names, as the kind of dataset that fits it."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import warnings
from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple

from ..datasets.file_tables import without_query
from ..datasets.images import ImageFolder, ImageList
from ..datasets.shards.dataset import ImageShards
from ..datasets.shards.decoding import is_decoded, is_integer
from ..datasets.shards.grouping import group
from ..datasets.shards.locations import find_shards
from ..datasets.tables.dataset import ImageTable, column_names
from ..datasets.tables.locations import TABLE_SUFFIX
from ..datasets.tree import archive_stem, image_suffixes, is_visible
from ..errors import ShmLoaderError
from ..storage import archives
from ..storage.filesystem import FileSystem, is_url
from ..transforms.compose import Transform
from .pack_input import PackInput

_MEMBERS_TO_JUDGE = 64


class Shards(NamedTuple):
    """The WebDataset shards of a source, and the labels that most of their first samples have."""

    locations: list[str]
    labels: tuple[str, ...]


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a folder of images, an archive, WebDataset shards, Parquet or Arrow files, or a URL"
    parser.add_argument("data", metavar="DATA", help=kinds)
    add_key_arguments(parser)


def add_key_arguments(parser: argparse.ArgumentParser) -> None:
    add, where = parser.add_argument, "extension in shards, or its column in a table"
    add("--label-key", action="append", metavar="KEY", help=f"a label's {where}")
    add("--image-key", metavar="KEY", help=f"the image's {where}")


def open_dataset(
    source: str,
    transform: Transform | None = None,
    *,
    labels: list[str] | None = None,
    image: str | None = None,
) -> ImageList:
    """Return the dataset for a command's DATA. `labels` and `image` name parts of a sample."""
    source = os.path.expanduser(source)
    kind = kind_of(source, has_keys=bool(labels or image))
    if isinstance(kind, Shards):
        label = tuple(labels or kind.labels) or None
        return ImageShards(kind.locations, transform, label=label, image=image)
    if kind is ImageTable:
        labels = labels or [name for name in column_names(source) if name == "label"]
        columns = labels[0] if len(labels) == 1 else labels or None
        return ImageTable(source, transform, image=image or "image", label=columns)
    if _has_braces(source):
        with closing(FileSystem(None)) as filesystem:
            return ImageFolder(find_shards([source], filesystem), transform)
    return ImageFolder(source, transform)


def kind_of(source: str, *, has_keys: bool = False) -> Shards | type[ImageList]:
    """Return the shards of a source, or else the class that opens it."""
    if _is_table(source):
        return ImageTable
    return _shards_in(source, is_certain=has_keys) or ImageFolder


def _is_table(source: str) -> bool:
    """Table files beside images or shards are taken for their metadata, as img2dataset's are."""
    if is_url(source) or not os.path.isdir(source):
        return bool(TABLE_SUFFIX.search(without_query(source)))
    has_table, suffixes = False, image_suffixes()
    for _, folders, files in os.walk(source):
        folders[:] = filter(is_visible, folders)
        for name in filter(is_visible, files):
            if name.lower().endswith(suffixes) or archive_stem(name):
                return False
            has_table |= bool(TABLE_SUFFIX.search(name))
    return has_table


def _shards_in(source: str, *, is_certain: bool) -> Shards | None:
    """Return the shards that a path, pattern, URL or folder names, or None if it is not shards."""
    with closing(FileSystem(None)) as filesystem:
        try:
            locations = _locations(source, filesystem)
            first = next(
                filter(functools.partial(_starts_well, filesystem), locations), locations[0]
            )
            labels = _labels(first, filesystem, is_certain=is_certain, are_many=len(locations) > 1)
        except ShmLoaderError:
            if is_certain or _has_braces(source):
                raise
            return None  # ImageFolder says what is wrong
    return None if labels is None else Shards(locations, labels)


def _starts_well(filesystem: FileSystem, shard: str) -> bool:
    with archives.opened(filesystem, shard) as file:
        return archives.format_of(file) != "unknown"


def _has_braces(source: str) -> bool:
    return "{" in without_query(source) and not os.path.exists(source)


def _locations(source: str, filesystem: FileSystem) -> list[str]:
    if is_url(source) or not os.path.isdir(source):
        return find_shards([source], filesystem)
    found, suffixes = list[str](), image_suffixes()
    for folder, folders, files in os.walk(source):
        folders[:] = sorted(filter(is_visible, folders))
        names = sorted(filter(is_visible, files))
        if any(name.lower().endswith(suffixes) for name in names):
            found = []
            break
        found += [os.path.join(folder, name) for name in names if archive_stem(name)]
    return found or find_shards([source], filesystem)  # which explains that it is a folder


def _labels(
    shard: str, filesystem: FileSystem, *, is_certain: bool, are_many: bool
) -> tuple[str, ...] | None:
    """Return the labels in a shard's first samples, or None if it seems an ordinary archive."""
    names: list[str] = []
    with archives.opened(filesystem, shard) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the archive is read
        with suppress(ShmLoaderError), PackInput(shard, file).reading() as files:
            names.extend(name for name, _ in itertools.islice(files, _MEMBERS_TO_JUDGE))
    suffixes = image_suffixes()
    samples = [
        (key, members)
        for key, members in group({name: name for name in names}.items(), shard)
        if any(name.lower().endswith(suffixes) for name in members.values())
    ]
    counts = Counter(extension for _, members in samples for extension in members)
    labels = [name for name in counts if is_decoded(name) and 2 * counts[name] >= len(samples)]
    # Class folders may have a caption beside each image, too.
    is_flat = not any("/" in key for key, _ in samples)
    if not (is_certain or any(map(is_integer, labels)) or (labels and (is_flat or are_many))):
        return None
    return tuple(sorted(labels, key=lambda name: (not is_integer(name), name != "txt", name)))
