"""Every visible file of a folder, tar or zip, in the order that they lie on the disk."""

from __future__ import annotations

import os
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from ..datasets.scan import scan_folder
from ..datasets.tree import FolderTree, is_visible_path
from ..errors import DatasetError, printable, warn
from ..storage import archives, tars, zips

InputFile = tuple[str, IO[bytes]]


class PackInput:
    """`folders` and `links` are complete once it has been iterated.

    A tar's hidden files are included, since links may lead to them.
    """

    def __init__(self, source: str) -> None:
        self.folders: set[str] = set()
        self.links: dict[str, str] = {}
        self.dangling: list[str] = []
        self.is_unwrapped = os.path.isdir(source)
        self.is_image = FolderTree(source).is_image
        self._source = source
        self._by_inode: list[tuple[int, str]] = []
        if self.is_unwrapped:
            scan_folder(source, self)

    @property
    def count(self) -> int | None:
        return len(self._by_inode) or None

    def add(self, folder: str, files: Iterable[tuple[str, int]]) -> None:
        self.folders.add(folder)
        self._by_inode += [(inode, os.path.join(folder, name)) for name, inode in files]

    def __iter__(self) -> Iterator[InputFile]:
        if os.path.isdir(self._source):
            yield from self._in_folder()
            return
        with open(self._source, "rb") as file:
            is_zip = zips.is_zip(file.peek(4))
            yield from self._in_zip(file) if is_zip else self._in_tar(file)

    def explaining_damage(self) -> AbstractContextManager[None]:
        if os.path.isdir(self._source):
            return nullcontext()
        with open(self._source, "rb") as file:
            return archives.explaining_damage(self._source, file.read(tarfile.BLOCKSIZE))

    def refuse_or_leave_out(self, name: str, problem: str) -> None:
        if not is_visible_path(name):
            return
        message = f"In {printable(self._source)}, {printable(name)} {problem}"
        if self.is_image(name):
            raise DatasetError(message)
        warn(f"{message}. It is left out; if it is a folder, so are its images.")

    def _in_folder(self) -> Iterator[InputFile]:
        for _, name in sorted(self._by_inode):
            if os.path.isfile(path := os.path.join(self._source, name)):
                with open(path, "rb") as file:
                    yield name, file
            else:
                self.refuse_or_leave_out(name, "is a link to nothing, or no ordinary file")

    def _in_tar(self, file: IO[bytes]) -> Iterator[InputFile]:
        with tarfile.open(fileobj=file, mode="r:*") as archive:
            for name, member in tars.files(archive, self.folders, self.links):
                if member.isreg() and (data := archive.extractfile(member)):
                    yield name, data
                else:
                    self.refuse_or_leave_out(name, "is no ordinary file")

    def _in_zip(self, file: IO[bytes]) -> Iterator[InputFile]:
        with zipfile.ZipFile(file) as archive:
            self.is_unwrapped = archive.comment == zips.UNWRAPPED
            for name, member, _ in zips.files(archive, self.folders, self.refuse_or_leave_out):
                if is_visible_path(name):
                    with archive.open(member) as data:
                        yield name, data
