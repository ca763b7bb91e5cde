"""Finds a dataset's images inside archives."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import DatasetError, printable, warn
from ..storage import archives, tars, zips
from ..storage.contents import Contents, Extent, clean_name
from ..storage.filesystem import FileSystem
from .file_tables import ArchiveMembers
from .index import PathTable
from .tree import FolderTree, is_visible, is_visible_path

MemberPath = tuple[str, str]  # an archive's location, and a path inside that archive

_INDEX_THREADS = 4


class _TableBuilder:
    """Indexes archives, and collects the chosen files into an ArchiveMembers table."""

    def __init__(self, filesystem: FileSystem, archive_names: Iterable[str]) -> None:
        self._filesystem = filesystem
        self._archives = {name: number for number, name in enumerate(dict.fromkeys(archive_names))}
        self._names: list[MemberPath] = []
        self._table = array("q")

    def contents(self) -> Iterator[tuple[str, Contents]]:
        """Yield the location and the contents of each archive, in order."""
        names = list(self._archives)
        if len(names) == 1:  # use this thread, so that Ctrl-C can interrupt it
            yield names[0], self._index(names[0])
            return
        with ThreadPoolExecutor(_INDEX_THREADS) as pool:
            yield from zip(names, pool.map(self._index, names), strict=True)

    def _index(self, archive: str) -> Contents:
        try:
            with self._filesystem.open(archive) as file:
                return archives.contents(file, archive)
        except DatasetError as error:
            if printable(archive) in str(error):
                raise
            raise DatasetError(f"Cannot open {printable(archive)}: {error}") from None
        except Exception as error:
            raise DatasetError(
                f"Cannot open {printable(archive)}: {type(error).__name__}: {error}"
            ) from error

    def add(self, archive: str, name: str, extent: Extent) -> int:
        """Record a file, and return its row number."""
        self._names.append((archive, name))
        self._table.extend((self._archives[archive], *extent))
        return len(self._names) - 1

    def build(self, numbers: list[int]) -> ArchiveMembers:
        """Return a table of the rows with these numbers, in this order."""
        table = np.frombuffer(self._table, np.int64).reshape(-1, 1 + len(Extent._fields))
        paths = PathTable("/".join(self._names[number]) for number in numbers)
        return ArchiveMembers(self._filesystem, paths, list(self._archives), table[numbers])


def scan_archives(
    roots: list[MemberPath],
    tree: FolderTree,
    filesystem: FileSystem,
    known_classes: Collection[str],
) -> ArchiveMembers:
    """Fill `tree` as if all archives were extracted into one folder, and return its images."""
    rows = _TableBuilder(filesystem, (archive for archive, _ in roots))
    folders: dict[str, list[tuple[str, int]]] = defaultdict(list)
    may_be_wrapped = not any(inner for _, inner in roots)
    for archive, contents in rows.contents():
        may_be_wrapped &= not contents.unwrapped
        for inner in (inner for name, inner in roots if name == archive):
            _collect(archive, clean_name(inner), contents, tree.is_image, rows, folders)
    for folder, files in folders.items():
        tree.add(folder, files)
    if may_be_wrapped:
        tree.unwrap(known_classes)
        if 1 < len(roots) == len(tree.classes) and not known_classes and tree.classes_look_alike():
            warn(
                f"The classes are {', '.join(map(printable, tree.classes[:3]))} and so on, but "
                "their subfolders have the same names. If the subfolders are the real classes, "
                'name each archive with its wrapper folder: ["a.zip/a", "b.zip/b"].'
            )
    return rows.build([number for *_, listing in tree.listings() for number in listing.numbers])


def _collect(
    archive: str,
    inner: str,
    contents: Contents,
    is_image: Callable[[str], bool],
    rows: _TableBuilder,
    folders: dict[str, list[tuple[str, int]]],
) -> None:
    """Add the visible files and folders below the archive's folder `inner` to `folders`.

    Raises DatasetError if an image, or a link that may be a folder, cannot be read.
    """
    prefix = inner and inner + "/"

    def within(names: Iterable[str]) -> Iterator[tuple[str, str]]:
        return ((name, name[len(prefix) :]) for name in names if name.startswith(prefix))

    if inner and inner not in contents.folders and not any(within(contents.files)):
        raise DatasetError(f"{printable(archive)} has no folder {printable(inner)}")
    for name, relative in within(contents.unusable):
        may_be_a_folder = contents.unusable[name] in (tars.DANGLING, zips.LINK)
        if is_visible_path(relative) and (is_image(name) or may_be_a_folder):
            raise _unusable(archive, name, contents)
    for _, relative in within(contents.folders):
        if is_visible_path(relative):
            folders.setdefault(relative, [])
    for name, relative in within(contents.files):
        folder, _, file = relative.rpartition("/")
        if folder in folders or is_visible_path(folder):
            listed = folders[folder]
            if is_visible(file):
                listed.append((file, rows.add(archive, name, contents.files[name])))


def find_members(wanted: list[MemberPath], filesystem: FileSystem) -> ArchiveMembers:
    """Return a table of exactly these files. Raises DatasetError if one is missing or unusable."""
    rows, numbers = _TableBuilder(filesystem, (archive for archive, _ in wanted)), [0] * len(wanted)
    by_archive = defaultdict(list)
    for index, (archive, name) in enumerate(wanted):
        by_archive[archive].append((index, clean_name(name)))
    for archive, contents in rows.contents():
        for index, name in by_archive[archive]:
            if name not in contents.files:
                raise _unusable(archive, name, contents)
            numbers[index] = rows.add(archive, name, contents.files[name])
    return rows.build(numbers)


def _unusable(archive: str, name: str, contents: Contents) -> DatasetError:
    problem = contents.unusable.get(name, "is missing")
    return DatasetError(f"In {printable(archive)}, {printable(name)} {problem}")
