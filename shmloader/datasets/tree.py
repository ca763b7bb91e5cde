"""The rules for which files are images, and for their order and class, on any kind of storage."""

from __future__ import annotations

import os
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from ..errors import DatasetError, printable
from ..imaging.settings import user_plugins

LOOSE = "."  # the class of images that lie directly in the root

_SUFFIXES = "jpg jpeg jpe jfif png webp avif bmp gif tif tiff ppm pgm pbm pnm jp2"
# These are certainly images, so the user is warned when they are left out.
_NEEDS_PLUGIN = (".heic", ".heif", ".jxl")


def is_visible(name: str) -> bool:
    return name[:1] != "." and name != "__MACOSX"


def is_visible_path(path: str) -> bool:
    return all(map(is_visible, path.split("/")))


class Listing(NamedTuple):
    """One folder's images, in order. The names are one string, because there may be millions."""

    joined_names: str
    numbers: array[int]  # for each image, its inode or its row in a table of archive members

    @property
    def names(self) -> list[str]:
        return self.joined_names.split("/") if self.numbers else []


class FolderTree:
    """The folders and images that a scan has found.

    Folders are named relative to the root, which is "". Several threads may call `add` at once.
    """

    def __init__(self, title: str) -> None:
        plugins = user_plugins()
        added = (suffix for suffix, name in Image.EXTENSION.items() if name in plugins)
        self._suffixes = (*(f".{suffix}" for suffix in _SUFFIXES.split()), *added)
        self.title = printable(title)
        self._folders: dict[str, Listing] = {}
        self._other_suffixes: list[Counter[str]] = []
        self.dangling: list[str] = []

    def is_image(self, name: str) -> bool:
        return name.lower().endswith(self._suffixes)

    def add(self, folder: str, files: Iterable[tuple[str, int]]) -> None:
        """Record a folder and its visible files, as (name, number). Only the images are kept."""
        names, numbers, others = [], array("Q"), Counter[str]()
        for name, number in sorted(files):
            if self.is_image(name):
                names.append(name)
                numbers.append(number)
            else:
                others[os.path.splitext(name)[1].lower()] += 1
        self._folders[folder] = Listing("/".join(names), numbers)
        if others:
            self._other_suffixes.append(others)

    def unwrap(self, known_classes: Collection[str]) -> None:
        """Remove wrapper folders: while the root holds just one folder, make that the root."""
        while len(self.classes) == 1 and self.classes[0] not in (LOOSE, *known_classes):
            wrapper = self.classes[0]
            inside = {
                folder[len(wrapper) + 1 :]: listing
                for folder, listing in self._folders.items()
                if folder
            }
            if not any(inside) and LOOSE not in known_classes:
                return  # it has no subfolders, so it is the only class
            self._folders = inside

    @property
    def classes(self) -> list[str]:
        """The sorted top-level folders, and then LOOSE if the root itself has images."""
        names = sorted({folder.partition("/")[0] for folder in self._folders} - {""})
        return [*names, LOOSE] if "" in self._folders and self._folders[""].numbers else names

    def classes_look_alike(self) -> bool:
        """Return whether two classes have a subfolder of the same name."""
        inside = {tuple(folder.split("/")[:2]) for folder in self._folders if "/" in folder}
        return len({subfolder for _, subfolder in inside}) < len(inside)

    def listings(self) -> list[tuple[str, str, Listing]]:
        """Return (class, folder, images) for each folder that has images, in sample order."""
        filled = (folder for folder, listing in self._folders.items() if listing.numbers)
        ordered = sorted(filled, key=lambda folder: (not folder, folder.partition("/")[0], folder))
        return [(f.partition("/")[0] or LOOSE, f, self._folders[f]) for f in ordered]

    def omissions(self) -> Iterator[str]:
        """Yield a warning for each thing that was left out but that the user probably wants."""
        others = self._other_files()
        if counts := [f"{others[suffix]} {suffix}" for suffix in _NEEDS_PLUGIN if suffix in others]:
            yield (
                f"Images in {self.title} were left out: {', '.join(counts)}. To include "
                "them, register a Pillow plugin for the format first."
            )
        if ".cls" in others and len(self.classes) == 1:
            yield (
                f"The .cls files in {self.title} are not read: labels come from folders, so all "
                "images have the same label. To set the labels yourself, use ImageList."
            )
        if self.dangling:
            yield (
                f"{printable(min(self.dangling))} is a link to nothing. If it is a class folder, "
                "its images are missing, and the classes after it get lower labels."
            )

    def nothing_found(self) -> DatasetError:
        """Return the error for a tree without images. It lists the files that were found."""
        kinds = ", ".join(
            f"{count} {printable(suffix) or 'with no extension'}"
            for suffix, count in self._other_files().most_common(8)
        )
        return DatasetError(
            f"No images in {self.title}. "
            + (f"Files found: {kinds}. " if kinds else "It has no visible files. ")
            + f"The image extensions are: {', '.join(sorted(set(self._suffixes)))}. "
            "For other names, use ImageList; for other formats, register a Pillow plugin first."
        )

    def _other_files(self) -> Counter[str]:
        """Count the files that are not images, by extension."""
        total = Counter[str]()
        for counts in self._other_suffixes:
            total.update(counts)
        return total
