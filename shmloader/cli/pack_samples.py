"""Packs samples that have labels of their own, so that ImageShards can read the pack."""

from __future__ import annotations

import io
import json
import os
import posixpath
from contextlib import closing, suppress
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm, trange

from ..datasets.file_tables import without_query
from ..datasets.images import ImageList
from ..datasets.labels import what_archives_are
from ..datasets.shards.grouping import group, split_name
from ..datasets.tree import archive_stem, image_suffixes, is_visible, is_visible_path
from ..errors import DatasetError, name_sample, printable, warn
from ..storage import archives, tars
from ..storage.filesystem import FileSystem
from ..storage.pack_writer import PackWriter
from .pack_input import PackInput

CLASSES = "__meta__/classes.json"  # WebDataset takes no such name for a sample


def sample_key(name: str) -> str:
    """Return the part of a name that all members of its sample share."""
    return parts[0] if (parts := split_name(name)) else name


def gather_shards(source: str, shards: list[str], writer: PackWriter, out: str) -> None:
    """Add every member of the shards. A sample whose key is taken gets another one."""
    shards = [shard for shard in shards if os.path.abspath(shard) != os.path.abspath(out)]
    stems = [archive_stem(posixpath.basename(without_query(s))) or "shard" for s in shards]
    keys, may_be_classes = set[str](), what_archives_are(stems) == "classes"
    with closing(FileSystem(None)) as filesystem:
        progress = tqdm(shards, "Reading", leave=False, mininterval=0.5, unit="shard")
        for shard, stem in zip(progress, stems, strict=True):
            top = os.path.relpath(os.path.dirname(shard), source) if os.path.isdir(source) else "."
            if may_be_classes:  # as in cat.tar and dog.tar, whose names must not be lost
                top = posixpath.join(top, stem)
            members = _stored_members(shard, filesystem, writer)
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


def _stored_members(
    shard: str, filesystem: FileSystem, writer: PackWriter
) -> list[tuple[str, Any]]:
    """Store a shard's files in the writer, and return the name and the entry of each."""
    with archives.naming_errors(shard):
        inputs = PackInput(shard, filesystem.open(shard))
    with inputs.reading() as files:
        members = [(name, writer.store(sample_key(name), file)) for name, file in files]

    def refuse(name: str, problem: str) -> None:
        if split_name(name):
            raise DatasetError(f"In {printable(shard)}, {printable(name)} {problem}")

    tars.follow_links(inputs.links, found := dict(members), refuse)
    return members + [(name, found[name]) for name in inputs.links if name in found]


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
    for index in trange(len(dataset), desc="Reading", leave=False, mininterval=0.5, unit="image"):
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
        if f".{(extension := str(image.format).lower())}" in image_suffixes():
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
