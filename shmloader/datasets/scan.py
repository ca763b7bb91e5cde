"""Walks a local or remote folder, and lists many of its subfolders in parallel."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ..errors import DatasetError, printable
from ..storage.filesystem import FileSystem, is_http, join
from .tree import is_visible

_THREADS = 16
# Ten folders that link to each other have ten million paths. These limits end such a scan early.
_MOST_REPEATS = 2000  # of local folders that hold links to folders
_MOST_HTTP_REPEATS = 100  # of listings that equal one above them

_Identity = tuple[int, int]
_Folder = TypeVar("_Folder")
# It receives a folder and its visible files, as (name, inode). At a URL, every inode is 0.
_AddFolder = Callable[[str, Iterable[tuple[str, int]]], None]


def _walk(top: _Folder, visit: Callable[[_Folder], list[_Folder]]) -> None:
    """Visit a tree level by level, in threads. `visit` returns the subfolders of a folder."""
    from concurrent.futures import ThreadPoolExecutor  # the workers have no need of it

    pool, level = ThreadPoolExecutor(_THREADS), visit(top)
    try:
        while level:
            level = [child for children in pool.map(visit, level) for child in children]
    finally:
        pool.shutdown(cancel_futures=True)


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def scan_folder(root: str, add: _AddFolder, is_image: Callable[[str], bool]) -> list[str]:
    """Call `add` for each visible folder, and return the broken links directly in `root`.

    Folders are named relative to `root`. Several threads call `add` at once.
    """
    dangling: list[str] = []
    with_links, repeats = set[_Identity](), itertools.count(1)

    def visit(found: tuple[str, frozenset[_Identity]]) -> list[tuple[str, frozenset[_Identity]]]:
        folder, ancestors = found
        path = os.path.join(root, folder)
        try:
            # Skip a link to an ancestor, because following it would never end.
            if (identity := _identity(path)) in ancestors:
                return []
            files, folders, link = _list(path, is_image, None if folder else dangling)
        except OSError as error:
            raise DatasetError(f"Cannot list {printable(path)}: {error.strerror}") from error
        if link:
            if identity in with_links and next(repeats) > _MOST_REPEATS:
                raise DatasetError(
                    f"Folders in {printable(root)} link to each other, so the same images would "
                    "be listed thousands of times. Remove the links such as "
                    f"{printable(os.path.join(os.path.realpath(path), link))}, or choose the "
                    "files with ImageList."
                )
            with_links.add(identity)
        add(folder, files)
        ancestors |= {identity}
        return [(os.path.join(folder, name), ancestors) for name in folders]

    above = frozenset(map(_identity, Path(root).resolve().parents))
    _walk(("", above - {_identity(root)}), visit)
    return dangling


def _list(
    path: str, is_image: Callable[[str], bool], dangling: list[str] | None
) -> tuple[list[tuple[str, int]], list[str], str | None]:
    """Return a folder's visible files, its subfolders, and one subfolder that is a link, if any.

    Broken links are appended to `dangling`. A link with an image's name counts as a file, so that
    no image needs a `stat` call.
    """
    files, folders, link = [], [], None
    with os.scandir(path) as entries:
        for entry in list(entries):
            if not is_visible(name := entry.name):
                continue
            unknown = entry.is_symlink() and not is_image(name)
            if os.path.isdir(entry) if unknown else entry.is_dir(follow_symlinks=False):
                folders.append(name)
                link = name if unknown else link
            else:
                files.append((name, entry.inode()))
                if unknown and dangling is not None and not os.path.exists(entry):
                    dangling.append(entry.path)
    return files, folders, link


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


def scan_url(root: str, add: _AddFolder, filesystem: FileSystem) -> None:
    """Call `add` for each visible folder below a URL, from several threads at once."""
    repeats = itertools.count(1)

    def visit(found: tuple[str, list[int]]) -> list[tuple[str, list[int]]]:
        folder, above = found
        entries = list_url(filesystem, url := join(root, folder))
        # A web server hides its links, so a repeated listing is the only sign of a loop.
        copies = above.count(hash(tuple(entries))) if is_http(root) else 0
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
    _walk(("", list[int]()), visit)
