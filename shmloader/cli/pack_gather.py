"""Chooses the files of a pack and their names, also when the source holds only other archives."""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

from tqdm import tqdm

from ..datasets.labels import what_archives_are
from ..datasets.tree import archive_stem, is_visible_path
from ..errors import DatasetError, printable, warn
from ..storage import tars
from ..storage.pack_writer import PackWriter
from .pack_input import InputFile, PackInput
from .pack_samples import sample_key


def gather(source: str, inputs: PackInput, writer: PackWriter, out: str) -> None:
    """Add the visible files to `writer`. Raises DatasetError if none of them is an image."""
    own_name = os.path.relpath(out, source)  # skip an earlier pack inside the source folder
    archives, has_images = set(), False
    with inputs.reading() as files:
        for name, file in _progress(files, inputs):
            if name == own_name:
                continue
            has_images = has_images or _is_image(inputs, name)
            if not has_images and _stem(name) and is_visible_path(name):
                archives.add(name)
            else:
                writer.add(name, file)
    if archives:  # only the first reading shows whether they are the data, or lie beside it
        extract = not _has_images(inputs, writer)
        inner = _InnerArchives(source, inputs, writer)
        with inputs.reading() as files:
            for name, file in _progress(files, inputs):
                if name in archives:
                    (inner.extract if extract else writer.add)(name, file)
        inner.choose_names()
    tars.follow_links(inputs.links, writer.files, inputs.refuse_or_skip)
    writer.files = {name: entry for name, entry in writer.files.items() if is_visible_path(name)}
    if not _has_images(inputs, writer):
        raise DatasetError(f"No images in {printable(source)}")


def _progress(files: Iterator[InputFile], inputs: PackInput) -> Iterator[InputFile]:
    yield from tqdm(files, "Reading", inputs.count, leave=False, mininterval=0.5, unit="file")


def _has_images(inputs: PackInput, writer: PackWriter) -> bool:
    return any(_is_image(inputs, name) for name in (*writer.files, *inputs.links))


def _is_image(inputs: PackInput, name: str) -> bool:
    return inputs.is_image(name) and is_visible_path(name)


def _stem(archive: str) -> str:
    return archive_stem(posixpath.basename(archive)) or ""


class _InnerArchives:
    """Extracts the archives in a source, with the classes that ImageFolder would give them."""

    def __init__(self, source: str, inputs: PackInput, writer: PackWriter) -> None:
        self._source, self._inputs, self._writer = source, inputs, writer
        self._files: dict[str, list[str]] = {}  # the visible names in each archive
        self._folders: dict[str, set[str]] = {}

    def extract(self, archive: str, file: IO[bytes]) -> None:
        """Add an archive's files to the writer, as "archive/name" until `choose_names` runs."""
        # Reading an archive needs seeks, which are very slow inside a compressed one.
        with tempfile.TemporaryFile(dir=self._writer.scratch) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            inputs, keys = PackInput(os.path.join(self._source, archive), copy), {}
            with inputs.reading() as files:
                for name, data in files:
                    keys[name] = f"{archive}/{name}"
                    self._writer.add(keys[name], data)
        entries = {name: self._writer.files.pop(key) for name, key in keys.items()}
        tars.follow_links(inputs.links, entries, inputs.refuse_or_skip)
        self._files[archive] = list(filter(is_visible_path, entries))
        self._folders[archive] = inputs.folders - {""}
        self._writer.files |= {f"{archive}/{name}": entries[name] for name in self._files[archive]}
        self._inputs.is_unwrapped = False

    def choose_names(self) -> None:
        """Move the files to the folder that held their archive, or to a class folder in that."""
        are_classes, entries = self._are_classes(), self._writer.files
        taken, labelled = set[str](), set[str]()  # the keys of samples
        for archive, names in sorted(self._files.items()):
            top = posixpath.dirname(archive)
            if are_classes:
                self._inputs.folders.add(top := posixpath.join(top, _stem(archive)))
            self._inputs.folders |= {posixpath.join(top, name) for name in self._folders[archive]}
            samples = defaultdict(list)
            for name in names:
                samples[sample_key(name)].append(name)
            for key, members in samples.items():
                folder, stem = posixpath.split(posixpath.join(top, key))
                ends = [name[len(key) :] for name in members]
                has_label = not all(map(self._inputs.is_image, members))
                # A name in two archives is two samples, and a label must stay with its own image.
                new, avoided = posixpath.join(folder, stem), taken if has_label else labelled
                while new in avoided or any(new + end in entries for end in ends):
                    stem = f"{_stem(archive).replace('.', '_')}-{stem}"
                    new = posixpath.join(folder, stem)
                taken.add(new)
                if has_label:
                    labelled.add(new)
                for name, end in zip(members, ends, strict=True):
                    entries[new + end] = entries.pop(f"{archive}/{name}")

    def _are_classes(self) -> bool:
        filled = {
            (_stem(archive), "/" in name)
            for archive, names in self._files.items()
            for name in filter(self._inputs.is_image, names)
        }
        if any(is_in_a_folder for _, is_in_a_folder in filled):
            return False
        if (verdict := what_archives_are([stem for stem, _ in filled])) == "unclear":
            warn(
                f"The archives in {printable(self._source)} have no class folders. Their names "
                "look like those of shards, so they do not become classes. If each archive is one "
                "class, extract each into a folder of its name, and pack those."
            )
        return verdict == "classes"
