"""ScanListener a dataset's images inside archives."""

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

Inside = tuple[str, str]  # an archive, and a name in it

_AT_ONCE = 4  # archives being indexed


class _Rows:
    """The files met so far, numbered."""

    def __init__(self, filesystem: FileSystem, archive_names: Iterable[str]) -> None:
        self._filesystem = filesystem
        self._archives = {name: number for number, name in enumerate(dict.fromkeys(archive_names))}
        self._names: list[Inside] = []
        self._table = array("q")

    def contents(self) -> Iterator[tuple[str, Contents]]:
        names = list(self._archives)
        if len(names) == 1:  # in this thread, where Ctrl-C can stop it
            yield names[0], self._index(names[0])
            return
        with ThreadPoolExecutor(_AT_ONCE) as pool:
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
        self._names.append((archive, name))
        self._table.extend((self._archives[archive], *extent))
        return len(self._names) - 1

    def source(self, numbers: list[int]) -> ArchiveMembers:
        table = np.frombuffer(self._table, np.int64).reshape(-1, 1 + len(Extent._fields))
        paths = PathTable("/".join(self._names[number]) for number in numbers)
        return ArchiveMembers(self._filesystem, paths, list(self._archives), table[numbers])


def scan_archives(
    roots: list[Inside], tree: FolderTree, filesystem: FileSystem, known_classes: Collection[str]
) -> ArchiveMembers:
    """Fill `tree` as if the archives had all been extracted into one folder."""
    rows = _Rows(filesystem, (archive for archive, _ in roots))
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
                f"The classes are taken to be {', '.join(map(printable, tree.classes[:3]))} and so "
                "on, but those have subfolders of the same names. If these are the classes, name "
                'each archive with its wrapper folder: ["a.zip/a", "b.zip/b"].'
            )
    return rows.source([number for *_, listing in tree.listings() for number in listing.numbers])


def _collect(
    archive: str,
    inner: str,
    contents: Contents,
    is_image: Callable[[str], bool],
    rows: _Rows,
    folders: dict[str, list[tuple[str, int]]],
) -> None:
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


def find_members(wanted: list[Inside], filesystem: FileSystem) -> ArchiveMembers:
    rows, numbers = _Rows(filesystem, (archive for archive, _ in wanted)), [0] * len(wanted)
    by_archive = defaultdict(list)
    for index, (archive, name) in enumerate(wanted):
        by_archive[archive].append((index, clean_name(name)))
    for archive, contents in rows.contents():
        for index, name in by_archive[archive]:
            if name not in contents.files:
                raise _unusable(archive, name, contents)
            numbers[index] = rows.add(archive, name, contents.files[name])
    return rows.source(numbers)


def _unusable(archive: str, name: str, contents: Contents) -> DatasetError:
    problem = contents.unusable.get(name, "is missing")
    return DatasetError(f"In {printable(archive)}, {printable(name)} {problem}")
