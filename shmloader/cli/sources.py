"""Opens the data that a command names: as the kind of dataset that fits it, or as plain files."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, NamedTuple

from ..datasets.images import ImageFolder, ImageList
from ..datasets.scan import walk
from ..datasets.shards.dataset import ImageShards
from ..datasets.shards.listing import find_shards
from ..datasets.shards.samples import group, is_decoded, is_integer, split_name
from ..datasets.tables.dataset import ImageTable, column_names
from ..datasets.tables.files import TABLE_SUFFIX
from ..datasets.tree import archive_stem, image_test, is_visible_path
from ..errors import ShmLoaderError
from ..storage import archives, tars, zips
from ..storage.extents import Contents
from ..storage.filesystem import FileSystem, without_query
from ..transforms.compose import Transform

NamedFiles = Iterator[tuple[str, IO[bytes]]]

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
    with closing(FileSystem(None)) as filesystem:
        is_folder = os.path.isdir(source)
        files = _files_unless_images(source, filesystem) if is_folder else [without_query(source)]
        # Table files beside images or shards are taken for their metadata, as img2dataset's are.
        shards = [file for file in files if is_folder and archive_stem(os.path.basename(file))]
        if not shards and any(map(TABLE_SUFFIX.search, files)):
            return ImageTable
        try:
            shards = shards or find_shards([source], filesystem)  # it explains a folder, too
            first = next(filter(functools.partial(_starts_well, filesystem), shards), shards[0])
            labels = _labels(first, filesystem, is_certain=has_keys, are_many=len(shards) > 1)
        except ShmLoaderError:
            if has_keys or _has_braces(source):
                raise
            return ImageFolder  # it says what is wrong
    return ImageFolder if labels is None else Shards(shards, labels)


def _files_unless_images(root: str, filesystem: FileSystem) -> list[str]:
    """Return the paths of the files below a folder, or none as soon as an image is found."""
    is_image, found = image_test(), dict[str, list[str]]()

    class HasImages(Exception):
        pass

    def add(folder: str, files: list[tuple[str, int]]) -> None:
        found[folder] = sorted(name for name, _ in files)
        if any(map(is_image, found[folder])):
            raise HasImages

    try:
        walk(root, filesystem, add, is_image)
    except HasImages:
        return []
    folders = sorted(found, key=lambda folder: folder.split("/"))
    return [os.path.join(root, folder, name) for folder in folders for name in found[folder]]


def _starts_well(filesystem: FileSystem, shard: str) -> bool:
    with archives.opened(filesystem, shard) as file:
        return archives.format_of(file) != "unknown"


def _has_braces(source: str) -> bool:
    return "{" in without_query(source) and not os.path.exists(source)


def _labels(
    shard: str, filesystem: FileSystem, *, is_certain: bool, are_many: bool
) -> tuple[str, ...] | None:
    """Return the labels in a shard's first samples, or None if it seems an ordinary archive."""
    names: list[str] = []
    with (
        archives.opened(filesystem, shard) as file,
        suppress(ShmLoaderError),  # it comes again when the archive is read
        files_in_archive(file, shard, Contents()) as files,
    ):
        names.extend(name for name, _ in itertools.islice(files, _MEMBERS_TO_JUDGE))
    is_image = image_test()
    samples = [
        (key, members)
        for key, members in group({name: name for name in names}.items(), shard)
        if any(map(is_image, members.values()))
    ]
    counts = Counter(extension for _, members in samples for extension in members)
    labels = [name for name in counts if is_decoded(name) and 2 * counts[name] >= len(samples)]
    # Class folders may have a caption beside each image, too.
    is_flat = not any("/" in key for key, _ in samples)
    if not (is_certain or any(map(is_integer, labels)) or (labels and (is_flat or are_many))):
        return None
    return tuple(sorted(labels, key=lambda name: (not is_integer(name), name != "txt", name)))


@contextmanager
def files_in_archive(file: IO[bytes], location: str, found: Contents) -> Iterator[NamedFiles]:
    """Yield an iterator over the files of a zip or any tar. Damage raises DatasetError.

    They come in stored order, and all else is noted in `found`. A tar's hidden files are included,
    because links may point to them.
    """
    format = archives.format_of(file)
    with archives.explaining_damage(file, location, format):
        yield (_in_zip if format == "zip" else _in_tar)(file, found)


def _in_tar(file: IO[bytes], found: Contents) -> NamedFiles:
    with tarfile.open(fileobj=file, mode="r:*") as archive:
        for name, member in tars.files(archive, found):
            if data := archive.extractfile(member):
                yield name, data


def _in_zip(file: IO[bytes], found: Contents) -> NamedFiles:
    with zipfile.ZipFile(file) as archive:
        for name, member, _ in zips.files(archive, found):
            if is_visible_path(name) or split_name(name):
                with archive.open(member) as data:
                    yield name, data
