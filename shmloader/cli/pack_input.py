"""Reads the input of `shmloader pack`: a folder, a tar or a zip."""

from __future__ import annotations

import os
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from ..datasets.scan import scan_folder
from ..datasets.shards.grouping import split_name
from ..datasets.tree import FolderTree, is_visible_path
from ..errors import DatasetError, printable, warn
from ..storage import archives, tars, zips

InputFile = tuple[str, IO[bytes]]


class PackInput:
    """The visible files of a folder, tar or zip, in the order in which they are stored.

    A tar's hidden files are included too, because links may point to them. `folders`, `links` and
    `is_unwrapped` are final only after all the files have been read. With `file`, the archive is
    read from that, and `source` only names it.
    """

    def __init__(self, source: str, file: IO[bytes] | None = None) -> None:
        self.folders: set[str] = set()
        self.links: dict[str, str] = {}
        self.is_unwrapped = self._is_folder = not file and os.path.isdir(source)
        self.is_image = FolderTree(source).is_image
        self._source, self._file = source, file
        self._warnings: set[str] = set()  # so that a second reading does not repeat them
        self._by_inode: list[tuple[int, str]] = []
        if self._is_folder:
            scan_folder(source, self._add_folder, self.is_image)

    @property
    def count(self) -> int | None:
        """The number of files in a folder. It is None for an archive, which is read only once."""
        return len(self._by_inode) or None

    def _add_folder(self, folder: str, files: Iterable[tuple[str, int]]) -> None:
        self.folders.add(folder)
        self._by_inode += [(inode, os.path.join(folder, name)) for name, inode in files]

    @contextmanager
    def reading(self) -> Iterator[Iterator[InputFile]]:
        """Yield an iterator of (name, open file). Damage in an archive raises DatasetError."""
        if self._is_folder:
            yield self._in_folder()
            return
        with self._file or open(self._source, "rb") as file:
            format = archives.format_of(file)
            with archives.explaining_damage(file, self._source, format):
                yield self._in_zip(file) if format == "zip" else self._in_tar(file)

    def refuse_or_skip(self, name: str, problem: str) -> None:
        """Raise DatasetError for an unusable image, and warn about any other visible file."""
        if not is_visible_path(name):
            return
        message = f"In {printable(self._source)}, {printable(name)} {problem}"
        if self.is_image(name):
            raise DatasetError(message)
        self._warn(f"{message}. It is left out; if it is a folder, so are its images.")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _in_folder(self) -> Iterator[InputFile]:
        for _, name in sorted(self._by_inode):
            if os.path.isfile(path := os.path.join(self._source, name)):
                with open(path, "rb") as file:
                    yield name, file
            else:
                self.refuse_or_skip(name, "is a link to nothing, or is not a regular file")

    def _in_tar(self, file: IO[bytes]) -> Iterator[InputFile]:
        with tarfile.open(fileobj=file, mode="r:*") as archive:
            for name, member in tars.files(archive, self.folders, self.links, self.refuse_or_skip):
                if data := archive.extractfile(member):
                    yield name, data

    def _in_zip(self, file: IO[bytes]) -> Iterator[InputFile]:
        with zipfile.ZipFile(file) as archive:
            self.is_unwrapped = archive.comment == zips.UNWRAPPED
            if guessed := zips.guessed_folders(archive):
                self._warn(zips.encoding_warning(self._source, min(guessed)))
            for name, member, _ in zips.files(archive, self.folders, self.refuse_or_skip):
                if is_visible_path(name) or split_name(name):
                    with archive.open(member) as data:
                        yield name, data
