"""Walks a local or remote folder, and has the threads with which all listing is done."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import DatasetError, printable, warn
from ..storage.filesystem import FileSystem, has_links, is_http, is_url, join
from .tree import is_visible, is_visible_path

THREADS = 16
# Ten folders that link to each other have ten million paths. This limit ends such a scan early.
_MOST_HTTP_REPEATS = 100  # of listings that equal one above them

_Identity = tuple[int, int]
_Folder = TypeVar("_Folder")
# It receives a folder and its visible files, as (name, inode). At a URL, every inode is 0.
_AddFolder = Callable[[str, list[tuple[str, int]]], None]


@contextmanager
def thread_map(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs in threads. Work that has not started ends with the block."""
    if threads <= 1:  # use this thread, so that Ctrl-C can interrupt it
        yield map
        return
    from concurrent.futures import ThreadPoolExecutor  # the workers have no need of it

    pool = ThreadPoolExecutor(threads)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def walk(
    root: str,
    filesystem: FileSystem,
    add: _AddFolder,
    is_image: Callable[[str], bool] = lambda name: False,
) -> list[str]:
    """Call `add` for each visible folder, and return the broken links directly in `root`.

    Folders are named relative to `root`. Several threads call `add` at once. A link to a folder
    or an image that is found in another way is left out.
    """
    if is_url(root):
        _scan_url(root, add, filesystem)
        return []
    scan = _LocalScan(root, add, is_image)
    scan.run()
    if scan.repeats:
        warn(
            f"{len(scan.repeats)} links in {printable(root)}, such as "
            f"{printable(min(scan.repeats))}, are left out, because they would list the same files "
            "twice. To repeat images, use ImageList or the loader's weights=."
        )
    return scan.dangling


def _visit_levels(tops: list[_Folder], visit: Callable[[_Folder], list[_Folder]]) -> None:
    """Visit a tree level by level, in threads. `visit` returns the subfolders of a folder."""
    level = visit(tops[0]) if len(tops) == 1 else tops
    with thread_map(THREADS) as each:
        while level:
            level = [child for children in each(visit, level) for child in children]


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


class _LocalScan:
    """Lists the real folders first, and then those behind links. So a file keeps its own class."""

    def __init__(self, root: str, add: _AddFolder, is_image: Callable[[str], bool]) -> None:
        self.dangling: list[str] = []
        self.repeats: list[str] = []
        self._root, self._add, self._is_image = root, add, is_image
        self._real = functools.cache(os.path.realpath)
        self._above = frozenset(map(_identity, Path(root).resolve().parents)) - {_identity(root)}
        self._listed: dict[_Identity, str] = {}
        self._links = [""]

    def run(self) -> None:
        while self._links:
            links, self._links = sorted(self._links), []
            _visit_levels([link for link in links if self._claim(link)], self._visit)

    def _claim(self, folder: str) -> bool:
        """Return whether a folder is to be listed under this name."""
        with self._explaining(folder):
            identity = _identity(os.path.join(self._root, folder))
        if identity in self._above:
            return False
        first = self._listed.setdefault(identity, folder)
        if first != folder and first and not folder.startswith(f"{first}/"):
            self.repeats.append(folder)
            self._add(folder, [])  # if it is a class, the later ones keep their labels
        return first == folder

    def _visit(self, folder: str) -> list[str]:
        """List a folder, and return its subfolders that are no links."""
        files, folders = [], []
        with self._explaining(folder), os.scandir(os.path.join(self._root, folder)) as entries:
            for entry in list(entries):
                if not is_visible(name := entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(os.path.join(folder, name))
                elif not entry.is_symlink() or self._is_file(entry, os.path.join(folder, name)):
                    files.append((name, entry.inode()))
        self._add(folder, files)
        return list(filter(self._claim, folders))

    def _is_file(self, link: os.DirEntry[str], name: str) -> bool:
        """Return whether a link counts as a file. One with an image's name needs no `stat`."""
        if self._is_image(link.name):
            if is_repeat := self._leads_to_listed_image(link.path):
                self.repeats.append(name)
            return not is_repeat
        if os.path.isdir(link):
            self._links.append(name)
            return False
        if "/" not in name and not os.path.exists(link):
            self.dangling.append(link.path)
        return True

    def _leads_to_listed_image(self, link: str) -> bool:
        folder, name = os.path.split(os.path.join(os.path.dirname(link), os.readlink(link)))
        target, inside = os.path.join(self._real(folder), name), f"{self._real(self._root)}/"
        is_inside = target.startswith(inside) and is_visible_path(target.removeprefix(inside))
        return is_inside and self._is_image(name) and os.path.isfile(target)

    @contextmanager
    def _explaining(self, folder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = printable(os.path.join(self._root, folder))
            raise DatasetError(f"Cannot list {path}: {error.strerror}") from error


def list_url(filesystem: FileSystem, url: str) -> list[tuple[str, bool]]:
    """Return the visible entries of a remote folder, as (name, is_folder)."""
    try:
        return [entry for entry in filesystem.list(url) if is_visible(entry[0])]
    except DatasetError:
        raise
    except Exception as error:
        raise DatasetError(
            f"Cannot list {printable(url)}: {type(error).__name__}: {error}"
        ) from error


def _scan_url(root: str, add: _AddFolder, filesystem: FileSystem) -> None:
    repeats = itertools.count(1)

    def visit(found: tuple[str, list[int]]) -> list[tuple[str, list[int]]]:
        folder, above = found  # and a hash of the listing of each folder above it
        entries = list_url(filesystem, url := join(root, folder))
        # A server hides its links, so a repeated listing is the only sign of a loop.
        copies = above.count(hash(tuple(entries))) if has_links(root) else 0
        if copies > 2 or (copies and len(entries) > 1 and next(repeats) > _MOST_HTTP_REPEATS):
            raise DatasetError(f"Links on this server form a circle of folders: {printable(url)}")
        add(folder, [(name, 0) for name, is_folder in entries if not is_folder])
        above = [*above, hash(tuple(entries))]
        return [(os.path.join(folder, name), above) for name, is_folder in entries if is_folder]

    if is_http(root) and "?" in root:
        raise DatasetError(
            "A folder's URL cannot have a query, and an archive's path must end in .zip or .tar. "
            f"For any other archive, pass a list of its one URL: {printable(root)}"
        )
    _visit_levels([("", list[int]())], visit)
