"""The rules for which files are images, and for their order and class, on any kind of storage."""

from __future__ import annotations

import os
import re
import shlex
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from ..errors import DatasetError, printable
from ..imaging.settings import user_plugins

LOOSE = "."  # the class of images that lie directly in the root
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))(?=/.|$)", re.IGNORECASE)

_SUFFIXES = "jpg jpeg jpe jfif mpo png webp avif bmp gif tif tiff ppm pgm pbm pnm jp2"
# These are certainly images, so the user is warned when they are left out.
_NEEDS_PLUGIN = (".heic", ".heif", ".jxl")
_NEEDS_LIST = (".apng", ".j2k", ".jif", ".jpf", ".jpx", ".pcx", ".qoi", ".tga")
# Programs and file systems make these for thumbnails, deleted files and snapshots.
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "network trash folder", "temporary items"}  # macOS
    | {"$recycle.bin", "recycler", "system volume information", "found.000"}  # Windows
    | {"@eadir", "@tmp", "@sharesnap", "#recycle", "#snapshot"}  # Synology
    | {"@recycle", "@recently-snapshot", "@__thumb", "~snapshot"}  # QNAP and NetApp
    | {"lost+found", "__pycache__", "_temporary"}  # the last is Spark's and Hadoop's
    | {".appledouble", ".git", ".ipynb_checkpoints", ".thumbnails", ".trash", ".trashes"}
)


def image_suffixes() -> tuple[str, ...]:
    """Return the extensions of images, with their dots. The user's Pillow plugins add to them."""
    plugins = user_plugins()
    added = (suffix for suffix, name in Image.EXTENSION.items() if name in plugins)
    return (*(f".{suffix}" for suffix in _SUFFIXES.split()), *added)


def image_test() -> Callable[[str], bool]:
    """Return a function that says whether a file has the name of an image."""
    suffixes = image_suffixes()
    return lambda name: name.lower().endswith(suffixes)


def is_visible(name: str) -> bool:
    return name[:1] != "." and not is_system_folder(name)


def is_system_folder(name: str) -> bool:
    return name.lower() in _SYSTEM_FOLDERS


def is_visible_path(path: str) -> bool:
    return all(map(is_visible, path.split("/")))


def composed(name: str) -> str:
    """Return a name with each accent joined to its letter. macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


def archive_stem(name: str) -> str | None:
    """Return "cat" for the file name "cat.tar.gz", or None if it is not an archive's name."""
    suffix = ARCHIVE_SUFFIX.search(name)
    return name[: suffix.start()] if suffix else None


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
    `title` is the root as the messages show it.
    """

    def __init__(self, title: str, *, in_archive: bool = False) -> None:
        self.is_image = image_test()
        self.title = printable(title)
        self._folders: dict[str, Listing] = {}
        self._other_suffixes: list[Counter[str]] = []
        self.in_archive = in_archive
        self._archives: list[tuple[str, str]] = []  # (folder, name) of those that were not opened
        self.dangling: list[str] = []
        self.wrappers = 0  # the number of archives, if each may have a folder around its classes

    def add(self, folder: str, files: Iterable[tuple[str, int]]) -> None:
        """Record a folder and its visible files, as (name, number). Only the images are kept."""
        names, numbers, others = [], array("Q"), Counter[str]()
        for name, number in sorted(files):
            if self.is_image(name):
                names.append(name)
                numbers.append(number)
            else:
                others[os.path.splitext(name)[1].lower()] += 1
                if archive_stem(name):
                    self._archives.append((folder, name))
        self._folders[folder] = Listing("/".join(names), numbers)
        if others:
            self._other_suffixes.append(others)

    def unwrap(self, known_classes: Collection[str]) -> None:
        """Remove wrapper folders: while the root holds just one folder, make that the root."""
        known = {LOOSE, *map(composed, known_classes)}
        while len(self.classes) == 1 and composed(self.classes[0]) not in known:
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

    def subfolders_with_images(self) -> dict[str, set[str]]:
        """Return, for each class, the folders directly in it below which there are images."""
        found = {name: set[str]() for name in self.classes}
        for folder, listing in self._folders.items():
            if listing.numbers and "/" in folder:
                found[folder.split("/")[0]].add(folder.split("/")[1])
        return found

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
        if counts := [f"{others[suffix]} {suffix}" for suffix in _NEEDS_LIST if suffix in others]:
            yield (
                f"Images in {self.title} were left out: {', '.join(counts)}. To include them, use "
                "ImageList."
            )
        if ".cls" in others:
            yield (
                f"The .cls files in {self.title} are not read: the labels come only from the names "
                "of folders. For WebDataset shards, use ImageShards. To set the labels yourself, "
                "use ImageList."
            )
        elif suffix := self._label_suffix(others):
            yield (
                f"The {suffix} files in {self.title} are not read, and all images have the same "
                f'label. For WebDataset shards, use ImageShards(..., label="{suffix[1:]}").'
            )
        # One archive is often a copy of the images. More are often classes that are not extracted.
        stems = {archive_stem(name) or "" for folder, name in self._archives if not folder}
        if len(left := stems - {name for name, *_ in self.listings()}) > 1:
            yield (
                f"{len(left)} archives in {self.title}, such as {printable(min(left))}, are not "
                "read. If they hold classes, extract each into a folder of its name."
            )
        if self.dangling:
            yield (
                f"{printable(min(self.dangling))} is a link to nothing. If it is a class folder, "
                "its images are missing, and the classes after it get lower labels."
            )

    def _label_suffix(self, others: Counter[str]) -> str | None:
        """Return the extension of the files that seem to hold an archive's only labels."""
        if not self.in_archive or len(self.classes) > 1:
            return None
        images = sum(len(listing.numbers) for listing in self._folders.values())
        return next((s for s in (".txt", ".json", ".npy") if others[s] > max(1, images / 2)), None)

    def nothing_found(self) -> DatasetError:
        """Return the error for a tree without images. It lists the files that were found."""
        if self._archives:
            return DatasetError(
                f"No images in {self.title}, but it holds archives, such as "
                f"{printable(min(self._archives)[1])}. {self._remedy_for_archives()}"
            )
        kinds = ", ".join(
            f"{count} {printable(suffix) or 'with no extension'}"
            for suffix, count in self._other_files().most_common(8)
        )
        return DatasetError(
            f"No images in {self.title}. "
            + (f"Files found: {kinds}. " if kinds else "It has no visible files. ")
            + f"The image extensions are: {', '.join(sorted(set(image_suffixes())))}. "
            "For other names, use ImageList; for other formats, register a Pillow plugin first."
        )

    def _remedy_for_archives(self) -> str:
        found = {(folder, os.path.splitext(name)[1]) for folder, name in self._archives}
        folder, suffix = min(found)
        if not self.in_archive and len(found) == 1 and suffix.lower() in (".tar", ".zip"):
            pattern = os.path.join(self.title, folder, "*" + suffix)
            return f'Pass them as the root: "{pattern}", or to ImageShards if they are WebDataset.'
        source = shlex.quote(self.title) if os.path.exists(self.title) else "LOCAL_COPY"
        return f"Convert them to one zip, and pass that: shmloader pack {source} OUT.zip"

    def _other_files(self) -> Counter[str]:
        """Count the files that are not images, by extension."""
        total = Counter[str]()
        for counts in self._other_suffixes:
            total.update(counts)
        return total
