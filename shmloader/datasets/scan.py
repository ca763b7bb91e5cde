"""Finds the images below a folder, and their classes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ..errors import DatasetError, printable
from ..imaging.settings import user_plugins

LOOSE = "."  # the class of images that lie directly in the root

_SUFFIXES = "jpg jpeg jpe jfif png webp avif bmp gif tif tiff ppm pgm pbm pnm jp2"
# Certainly pictures, so leaving them out without a word would lose data.
_NEEDS_PLUGIN = (".heic", ".heif", ".jxl")

_Identity = tuple[int, int]


def _image_suffixes() -> set[str]:
    plugins = user_plugins()
    added = {suffix for suffix, name in Image.EXTENSION.items() if name in plugins}
    return added | {f".{suffix}" for suffix in _SUFFIXES.split()}


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


class Scan:
    def __init__(self, root: str) -> None:
        self._suffixes = _image_suffixes()
        self.passed_over: Counter[str] = Counter()
        self._dangling: list[str] = []
        if not os.path.isdir(root):
            problem = "is not a folder" if os.path.exists(root) else "does not exist"
            raise DatasetError(
                f"{printable(os.path.abspath(root))} {problem}. Give the folder that holds one "
                "subfolder of images for each class."
            )
        real = Path(root).resolve()
        self._ancestors = frozenset(map(_identity, (real, *real.parents)))
        self._root = root
        self._loose, self._folders = self._list(root, self._ancestors)

    @property
    def classes(self) -> list[str]:
        return sorted(self._folders) + ([LOOSE] if self._loose else [])

    def images(self, name: str) -> Iterator[str]:
        """The paths of one class, sorted by folder and then by file name."""
        if name == LOOSE:
            found = {self._root: self._loose}
        else:
            found = self._walk(os.path.join(self._root, name), self._folders[name])
        for folder, files in sorted(found.items()):
            prefix = os.path.join(folder, "")
            yield from (prefix + file for file in sorted(files))

    def _walk(self, top: str, identity: _Identity) -> dict[str, list[str]]:
        found = {}
        stack = [(top, self._ancestors | {identity})]
        while stack:
            folder, ancestors = stack.pop()
            found[folder], folders = self._list(folder, ancestors)
            stack += [(os.path.join(folder, n), ancestors | {i}) for n, i in folders.items()]
        return found

    def _list(
        self, folder: str, ancestors: frozenset[_Identity]
    ) -> tuple[list[str], dict[str, _Identity]]:
        """Visible images and subfolders. A link to a folder above would loop, and is left out."""
        files, folders = [], {}
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name.startswith(".") or name == "__MACOSX":
                        continue
                    # is_dir() raises for a link to itself, where isdir() says no.
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        if (identity := _identity(entry.path)) not in ancestors:
                            folders[name] = identity
                    elif (suffix := os.path.splitext(name)[1].lower()) in self._suffixes:
                        files.append(name)
                    else:
                        self.passed_over[suffix] += 1
                        if folder == self._root and not os.path.exists(entry):
                            self._dangling.append(entry.path)
        except OSError as error:
            raise DatasetError(f"Cannot list {printable(folder)}: {error.strerror}") from error
        return files, folders

    def omissions(self) -> Iterator[str]:
        """What was left out, though the user probably meant it to be in."""
        if counts := [f"{self.passed_over[s]} {s}" for s in _NEEDS_PLUGIN if s in self.passed_over]:
            yield (
                f"Images in {printable(self._root)} were left out: {', '.join(counts)}. To include "
                "them, register a Pillow plugin for the format first."
            )
        if self._dangling:
            yield (
                f"{printable(min(self._dangling))} is a link to nothing. If it is a class folder, "
                "its images are missing and the later classes' labels have moved down."
            )

    def nothing_found(self) -> DatasetError:
        kinds = ", ".join(
            f"{count} {printable(suffix) or 'with no extension'}"
            for suffix, count in self.passed_over.most_common(8)
        )
        return DatasetError(
            f"No images in {printable(os.path.abspath(self._root))}. "
            + (f"Files found: {kinds}. " if kinds else "It has no visible files. ")
            + f"Images are known by these extensions: {', '.join(sorted(self._suffixes))}. "
            "For other names, use ImageList; for other formats, register a Pillow plugin first."
        )
