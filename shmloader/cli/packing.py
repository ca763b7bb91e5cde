"""Chooses the files of a pack and their names: from files, from shards, or from any dataset."""

from __future__ import annotations

import io
import json
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..datasets.images import ImageList
from ..datasets.scan import walk
from ..datasets.series import archives_are_classes, what_archives_are
from ..datasets.shards.listing import refuse_unusable
from ..datasets.shards.samples import group, split_name
from ..datasets.tree import archive_stem, image_test, is_visible, is_visible_path
from ..errors import DatasetError, name_sample, printable, warn
from ..storage import archives, tars, zips
from ..storage.extents import Contents
from ..storage.filesystem import FileSystem, without_query
from ..storage.pack_writer import PackWriter, StoredFile
from .sources import NamedFiles, files_in_archive

CLASSES = "__meta__/classes.json"  # WebDataset takes no such name for a sample


def sample_key(name: str) -> str:
    """Return the part of a name that all members of its sample share."""
    return parts[0] if (parts := split_name(name)) else name


def gather_files(source: str, writer: PackWriter, out: str) -> Contents:
    """Add the visible files of a folder or an archive, and return what else was found there."""
    is_image, found = image_test(), Contents()
    own_name = os.path.relpath(out, source)  # skip an earlier pack inside the source folder

    def has_images(*names: str) -> bool:
        return any(map(is_visible_path, filter(is_image, names)))

    inner, has_image = set[str](), False
    with _reading(source, found) as files:
        for name, file in files:
            if found.unusable:
                _report(source, found)  # it may raise, so the user need not wait for the end
            has_image = has_image or has_images(name)
            if name == own_name:
                continue
            if not has_image and _stem(name) and is_visible_path(name):
                inner.add(name)
            else:
                writer.add(name, file)
    if inner:  # only the first reading shows whether they are the data, or lie beside it
        extracted = _InnerArchives(source, found, writer)
        add = writer.add if has_image or has_images(*found.links) else extracted.add
        with _reading(source, Contents()) as files:
            for name, file in files:
                if name in inner:
                    add(name, file)
        extracted.choose_names()
    writer.files |= tars.follow_links(found, writer.files)
    _report(source, found)
    writer.files = {name: entry for name, entry in writer.files.items() if is_visible_path(name)}
    if not has_images(*writer.files):
        raise DatasetError(f"No images in {printable(source)}")
    return found


@contextmanager
def _reading(source: str, found: Contents) -> Iterator[NamedFiles]:
    """Yield the files of a folder or an archive in stored order, and note all else in `found`."""
    if not os.path.isdir(source):
        with open(source, "rb") as file, files_in_archive(file, source, found) as files:
            yield _progress(files, "file")
        return
    by_inode: list[tuple[int, str]] = []

    def add(folder: str, files: list[tuple[str, int]]) -> None:
        found.folders.add(folder)
        by_inode.extend([(inode, os.path.join(folder, name)) for name, inode in files])

    def in_folder() -> NamedFiles:
        for _, name in _progress(sorted(by_inode), "file"):
            if os.path.isfile(path := os.path.join(source, name)):
                with open(path, "rb") as file:
                    yield name, file
            else:
                found.unusable[name] = "is a link to nothing, or is not a regular file"

    walk(source, FileSystem(None), add, image_test())
    found.is_unwrapped = True
    yield in_folder()


def _progress(items: Any, unit: str) -> Iterator[Any]:
    yield from tqdm(items, "Reading", leave=False, mininterval=0.5, unit=unit)


def _report(source: str, found: Contents) -> None:
    """Raise DatasetError for an unusable image, and warn about any other visible file, once."""
    if found.guessed:
        warn(zips.encoding_warning(source, min(found.guessed)))
    is_image = image_test()
    for name in filter(is_visible_path, found.unusable):
        error = archives.unusable(source, name, found.unusable[name])
        if is_image(name):
            raise error
        warn(f"{error}. It is left out; if it is a folder, so are its images.")
    found.guessed.clear()
    found.unusable.clear()


def _store_archive(
    file: IO[bytes], location: str, writer: PackWriter, group_of: Callable[[str], str]
) -> tuple[list[tuple[str, StoredFile]], Contents]:
    """Store an archive's files in the writer. Return them and its links, and all else found."""
    found = Contents()
    with files_in_archive(file, location, found) as files:
        members = [(name, writer.store(group_of(name), data)) for name, data in files]
    members += tars.follow_links(found, dict(members)).items()
    return members, found


def _stem(archive: str) -> str:
    return archive_stem(posixpath.basename(archive)) or ""


class _InnerArchives:
    """Extracts the archives in a source, with the classes that ImageFolder would give them."""

    def __init__(self, source: str, found: Contents, writer: PackWriter) -> None:
        self._source, self._found, self._writer = source, found, writer
        self._is_image = image_test()
        self._files: dict[str, dict[str, StoredFile]] = {}  # the visible ones in each archive
        self._folders: dict[str, set[str]] = {}

    def add(self, archive: str, file: IO[bytes]) -> None:
        """Store an archive's files in the writer. They get their names in `choose_names`."""
        # Reading an archive needs seeks, which are very slow inside a compressed one.
        with tempfile.TemporaryFile(dir=self._writer.scratch) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            location = os.path.join(self._source, archive)
            members, found = _store_archive(copy, location, self._writer, f"{archive}/".__add__)
        _report(location, found)
        self._files[archive] = {name: entry for name, entry in members if is_visible_path(name)}
        self._folders[archive] = found.folders - {""}
        self._found.is_unwrapped = False

    def choose_names(self) -> None:
        """Put the files in the folder that held their archive, or in a class folder in that."""
        are_classes, entries = self._are_classes(), self._writer.files
        taken, labelled = set[str](), set[str]()  # the keys of samples
        for archive, files in sorted(self._files.items()):
            top = posixpath.dirname(archive)
            if are_classes:
                self._found.folders.add(top := posixpath.join(top, _stem(archive)))
            self._found.folders |= {posixpath.join(top, name) for name in self._folders[archive]}
            samples = defaultdict(list)
            for name in files:
                samples[sample_key(name)].append(name)
            for key, members in samples.items():
                folder, stem = posixpath.split(posixpath.join(top, key))
                ends = [name[len(key) :] for name in members]
                has_label = not all(map(self._is_image, members))
                # A name in two archives is two samples, and a label must stay with its own image.
                new, avoided = posixpath.join(folder, stem), taken if has_label else labelled
                while new in avoided or any(new + end in entries for end in ends):
                    stem = f"{_stem(archive).replace('.', '_')}-{stem}"
                    new = posixpath.join(folder, stem)
                taken.add(new)
                if has_label:
                    labelled.add(new)
                for name, end in zip(members, ends, strict=True):
                    entries[new + end] = files[name]

    def _are_classes(self) -> bool:
        images = {name: list(filter(self._is_image, files)) for name, files in self._files.items()}
        if any("/" in name for names in images.values() for name in names):
            return False
        stems = [_stem(archive) for archive, names in images.items() if names]
        advice = (
            "they do not become classes. If each archive is one class, extract each into a folder "
            "of its name, and pack those."
        )
        return archives_are_classes(stems, printable(self._source), advice)


def gather_shards(source: str, shards: list[str], writer: PackWriter, out: str) -> None:
    """Add every member of the shards. A sample whose key is taken gets another one."""
    shards = [shard for shard in shards if os.path.abspath(shard) != os.path.abspath(out)]
    stems = [_stem(without_query(shard)) or "shard" for shard in shards]
    keys, may_be_classes = set[str](), what_archives_are(stems) == "classes"
    with closing(FileSystem(None)) as filesystem:
        for shard, stem in zip(_progress(shards, "shard"), stems, strict=True):
            top = os.path.relpath(os.path.dirname(shard), source) if os.path.isdir(source) else "."
            if may_be_classes:  # as in cat.tar and dog.tar, whose names must not be lost
                top = posixpath.join(top, stem)
            with archives.naming_errors(shard):
                file = filesystem.open(shard)
            with file:
                members, found = _store_archive(file, shard, writer, sample_key)
            refuse_unusable(shard, found)
            _report(shard, found)
            # Any other file is a group of its own.
            others = [(n, {"": e}) for n, e in members if is_visible_path(n) and not split_name(n)]
            for key, entries in [*group(members, shard), *others]:
                folder, name = posixpath.split(posixpath.normpath(posixpath.join(top, key)))
                while (key := posixpath.join(folder, name)) in keys:
                    name = f"{stem.replace('.', '_')}-{len(keys)}-{name}"
                keys.add(key)
                for extension, entry in entries.items():
                    writer.files[f"{key}.{extension}" if extension else key] = entry
    if os.path.isdir(source):
        _warn_of_other_files(source, out)


def _warn_of_other_files(folder: str, out: str) -> None:
    others = [
        name
        for name in filter(is_visible, os.listdir(folder))
        if os.path.isfile(os.path.join(folder, name)) and not archive_stem(name)
    ]
    if others:
        warn(
            f"{len(others)} files beside the shards, such as {printable(min(others))}, are not in "
            f"{printable(out)}. If they hold labels, keep them."
        )


def gather_dataset(dataset: ImageList, writer: PackWriter) -> tuple[str, ...]:
    """Add each sample's image and labels as WebDataset members, and return the labels' names."""
    extensions: dict[str, None] = {}
    for index in _progress(range(len(dataset)), "image"):
        try:
            file, data = dataset._split(index, dataset.read(index))
            members = _label_members(dataset._decode_label(index, data))
        except (OSError, TypeError, ValueError) as error:
            sample = name_sample(index, dataset._paths[index])
            raise DatasetError(f"Cannot pack {sample}: {error}") from error
        extensions |= dict.fromkeys(members)
        members[_image_extension(bytes(file))] = bytes(file)
        for extension, content in members.items():
            writer.add(f"{index:09}.{extension}", io.BytesIO(content))
    if classes := getattr(dataset, "classes", None):
        writer.add(CLASSES, io.BytesIO(json.dumps(list(classes)).encode()))
        warn(f"The labels are stored as numbers. The class names are in the pack's {CLASSES}.")
    return tuple(extensions)


def _image_extension(file: bytes) -> str:
    with suppress(Exception), Image.open(io.BytesIO(file)) as image:
        extension = str(image.format).lower()
        if image_test()(f".{extension}"):
            return extension
    return "jpg"  # the content decides how it is decoded


def _label_members(label: Any) -> dict[str, bytes]:
    if not isinstance(label, tuple):
        return dict([_encoded(label)])
    return {f"{n}.{extension}": data for n, (extension, data) in enumerate(map(_encoded, label))}


def _encoded(label: Any) -> tuple[str, bytes]:
    """Return an extension and bytes from which ImageShards gets this label again."""
    if isinstance(label, str):
        return "txt", label.encode()
    if isinstance(label, bytes):
        return "bin", label
    if type(label) is int:
        return "cls", b"%d" % label
    if isinstance(label, np.ndarray | np.generic) and not label.dtype.hasobject:
        np.save(saved := io.BytesIO(), label, allow_pickle=False)
        return "npy", saved.getvalue()
    return "json", json.dumps(label, default=_as_list).encode()


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a pack cannot hold a label of type {type(value).__name__}")
