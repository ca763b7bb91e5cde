"""Finds a dataset's images inside archives."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from urllib.parse import unquote

import numpy as np

from ..errors import DatasetError, printable, warn
from ..storage import archives, tars, zips
from ..storage.extents import Contents, Extent, clean_name
from ..storage.filesystem import FileSystem, is_http, without_query
from .file_tables import COLUMNS, ExtentTable
from .index import PathTable
from .scan import thread_map
from .series import archives_are_classes
from .tree import LOOSE, FolderTree, archive_stem, composed, is_visible, is_visible_path

MemberPath = tuple[str, str]  # an archive's location, and a path inside that archive
_Folders = dict[str, list[tuple[str, int]]]  # each folder's files, as (name, row number)

_INDEX_THREADS = 4


class _TableBuilder:
    """Indexes archives, and collects the chosen files into an ExtentTable."""

    def __init__(self, filesystem: FileSystem, archive_names: Iterable[str]) -> None:
        self._filesystem = filesystem
        self._archives = {name: number for number, name in enumerate(dict.fromkeys(archive_names))}
        self._names: list[MemberPath] = []
        self._table = array("q")

    def contents(self) -> Iterator[tuple[str, Contents]]:
        """Yield the location and the contents of each archive, in order."""
        names = list(self._archives)
        with thread_map(min(len(names), _INDEX_THREADS)) as each:
            yield from zip(names, each(self._index, names), strict=True)

    def _index(self, archive: str) -> Contents:
        with archives.opened(self._filesystem, archive) as file:
            return archives.contents(file, archive)

    def add(self, archive: str, name: str, extent: Extent) -> int:
        """Record a file, and return its row number."""
        self._names.append((archive, name))
        self._table.extend((self._archives[archive], *extent))
        return len(self._names) - 1

    def build(self, numbers: list[int]) -> ExtentTable:
        """Return a table of the rows with these numbers, in this order."""
        table = np.frombuffer(self._table, np.int64).reshape(-1, 1, COLUMNS)
        shown = {archive: without_query(archive) for archive in self._archives}
        chosen = map(self._names.__getitem__, numbers)
        paths = PathTable(f"{shown[archive]}/{name}" for archive, name in chosen)
        return ExtentTable(self._filesystem, paths, list(self._archives), table[numbers])


def scan_archives(
    roots: list[MemberPath],
    tree: FolderTree,
    filesystem: FileSystem,
    known_classes: Collection[str],
) -> ExtentTable:
    """Fill `tree` as if all archives were extracted into one folder, and return its images.

    Archives that are one class each are treated as if each were extracted into its own folder.
    """
    inner_folders = defaultdict(list)
    for archive, inner in roots:
        inner_folders[archive].append(inner)
    rows = _TableBuilder(filesystem, inner_folders)
    found: dict[str, _Folders] = {}
    guessed: dict[str, str] = {}  # the archive of each folder name whose encoding is not known
    may_be_wrapped = are_whole = not any(inner for _, inner in roots)
    for archive, contents in rows.contents():
        may_be_wrapped &= not contents.is_unwrapped
        guessed |= dict.fromkeys(contents.guessed, archive)
        found[archive] = defaultdict(list)
        for inner in inner_folders[archive]:
            _collect(archive, clean_name(inner), contents, tree.is_image, rows, found[archive])
    are_classes = are_whole and _is_each_a_class(found, tree, known_classes)
    for folder, files in _merged(found, as_classes=are_classes).items():
        tree.add(folder, files)
    if may_be_wrapped and not are_classes:
        tree.unwrap(known_classes)
        tree.wrappers = len(roots)
    if doubtful := guessed.keys() & set(tree.classes) - set(known_classes):
        warn(zips.encoding_warning(without_query(guessed[min(doubtful)]), min(doubtful)))
    return rows.build([number for *_, listing in tree.listings() for number in listing.numbers])


def _is_each_a_class(
    found: dict[str, _Folders], tree: FolderTree, known_classes: Collection[str]
) -> bool:
    """Return whether each archive is one class, as in ImageNet. It warns if that is unclear."""
    filled = [
        (archive, folder)
        for archive, folders in found.items()
        for folder, files in folders.items()
        if any(tree.is_image(name) for name, _ in files)
    ]
    if any(folder for _, folder in filled) or LOOSE in known_classes:
        return False
    names = sorted({_class_name(archive) for archive, _ in filled})
    if known_classes:
        return not set(map(composed, names)).isdisjoint(map(composed, known_classes))
    shown = "".join(f'"{printable(name)}", ' for name in names[:2])
    advice = (
        "all images have label 0. If each archive is one class, pass their names: "
        f'classes=[{shown}...]. If not, pass classes=["{LOOSE}"].'
    )
    return archives_are_classes(names, tree.title, advice)


def _class_name(archive: str) -> str:
    name = without_query(archive).rpartition("/")[2]
    if is_http(archive):
        name = unquote(name, errors="surrogateescape").replace("/", "_")
    return archive_stem(name) or name


def _merged(found: dict[str, _Folders], *, as_classes: bool) -> _Folders:
    """Return the folders of all archives. With `as_classes`, each archive is a top-level folder."""
    merged: _Folders = defaultdict(list)
    for archive, folders in found.items():
        if as_classes:
            merged[_class_name(archive)] += folders[""]  # no other folder has images
        else:
            for folder, files in folders.items():
                merged[folder] += files
    return merged


def _collect(
    archive: str,
    inner: str,
    contents: Contents,
    is_image: Callable[[str], bool],
    rows: _TableBuilder,
    folders: _Folders,
) -> None:
    """Add the visible files and folders below the archive's folder `inner` to `folders`.

    Raises DatasetError if an image, or a link that may be a folder, cannot be read.
    """
    if not inner.isascii() and inner not in contents.folders:  # it may be in the other Unicode form
        depth = inner.count("/") + 1
        stored = {"/".join(name.split("/")[:depth]) for name in contents.files}
        if inner not in stored:
            inner = min((top for top in stored if composed(top) == composed(inner)), default=inner)
    prefix = inner and inner + "/"

    def within(names: Iterable[str]) -> Iterator[tuple[str, str]]:
        return ((name, name[len(prefix) :]) for name in names if name.startswith(prefix))

    if inner and inner not in contents.folders and not any(within(contents.files)):
        raise DatasetError(f"{printable(archive)} has no folder {printable(inner)}")
    for name, relative in within(contents.unusable):
        may_be_a_folder = contents.unusable[name] in (tars.DANGLING, zips.LINK)
        if is_visible_path(relative) and (is_image(name) or may_be_a_folder):
            raise archives.unusable(archive, name, contents.unusable[name])
    for _, relative in within(contents.folders):
        if is_visible_path(relative):
            folders.setdefault(relative, [])
    for name, relative in within(contents.files):
        folder, _, file = relative.rpartition("/")
        if folder in folders or is_visible_path(folder):
            listed = folders[folder]
            if is_visible(file):
                listed.append((file, rows.add(archive, name, contents.files[name])))


def find_members(wanted: list[MemberPath], filesystem: FileSystem) -> ExtentTable:
    """Return a table of exactly these files. Raises DatasetError if one is missing or unusable."""
    rows, numbers = _TableBuilder(filesystem, (archive for archive, _ in wanted)), [0] * len(wanted)
    by_archive = defaultdict(list)
    for index, (archive, name) in enumerate(wanted):
        by_archive[archive].append((index, clean_name(name)))
    for archive, contents in rows.contents():
        stored: dict[str, str] = {}  # the names by their composed forms, if those are needed
        for index, given in by_archive[archive]:
            if given not in contents.files and not stored:
                stored = {composed(name): name for name in contents.files}
            name = given if given in contents.files else stored.get(composed(given), given)
            if name not in contents.files:
                raise archives.unusable(archive, given, contents.unusable.get(given, "is missing"))
            numbers[index] = rows.add(archive, name, contents.files[name])
    return rows.build(numbers)
