"""Walks a folder, on this machine or at a URL, listing many of its subfolders at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from ..errors import DatasetError, printable
from ..storage.filesystem import FileSystem, is_http, join
from .tree import is_visible

_THREADS = 16

_Identity = tuple[int, int]
_Folder = TypeVar("_Folder")


class ScanListener(Protocol):
    """Is told of each folder's visible files. A local file's number is its inode."""

    dangling: list[str]

    def is_image(self, name: str) -> bool: ...
    def add(self, folder: str, files: Iterable[tuple[str, int]]) -> None: ...


def _walk(top: _Folder, visit: Callable[[_Folder], list[_Folder]]) -> None:
    pool, level = ThreadPoolExecutor(_THREADS), visit(top)
    try:
        while level:
            level = [child for children in pool.map(visit, level) for child in children]
    finally:
        pool.shutdown(cancel_futures=True)


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def scan_folder(root: str, listener: ScanListener) -> None:
    def visit(found: tuple[str, frozenset[_Identity]]) -> list[tuple[str, frozenset[_Identity]]]:
        folder, ancestors = found
        path = os.path.join(root, folder)
        try:
            # A link to a folder above would loop, and is left out.
            if (identity := _identity(path)) in ancestors:
                return []
            files, folders = _list(path, listener, is_root=not folder)
        except OSError as error:
            raise DatasetError(f"Cannot list {printable(path)}: {error.strerror}") from error
        listener.add(folder, files)
        ancestors |= {identity}
        return [(os.path.join(folder, name), ancestors) for name in folders]

    above = frozenset(map(_identity, Path(root).resolve().parents))
    _walk(("", above - {_identity(root)}), visit)


def _list(
    path: str, listener: ScanListener, *, is_root: bool
) -> tuple[list[tuple[str, int]], list[str]]:
    """The listing says what each entry is, so no image costs a `stat`, even if it is a link."""
    files, folders = [], []
    with os.scandir(path) as entries:
        for entry in list(entries):
            if not is_visible(name := entry.name):
                continue
            unknown = entry.is_symlink() and not listener.is_image(name)
            if os.path.isdir(entry) if unknown else entry.is_dir(follow_symlinks=False):
                folders.append(name)
            else:
                files.append((name, entry.inode()))
                if unknown and is_root and not os.path.exists(entry):
                    listener.dangling.append(entry.path)
    return files, folders


def list_url(filesystem: FileSystem, url: str) -> list[tuple[str, bool]]:
    try:
        return [entry for entry in filesystem.list(url) if is_visible(entry[0])]
    except DatasetError:
        raise
    except Exception as error:
        raise DatasetError(
            f"Cannot list {printable(url)}: {type(error).__name__}: {error}"
        ) from error


def scan_url(root: str, listener: ScanListener, filesystem: FileSystem) -> None:
    def visit(found: tuple[str, list[int]]) -> list[tuple[str, list[int]]]:
        folder, above = found
        entries = list_url(filesystem, url := join(root, folder))
        # A web server follows links, and only its repeating itself shows that they form a loop.
        if is_http(root) and above.count(hash(tuple(entries))) > 2:
            raise DatasetError(f"The folders on this server lead in a circle: {printable(url)}")
        listener.add(folder, [(name, 0) for name, is_folder in entries if not is_folder])
        above = [*above, hash(tuple(entries))]
        return [(os.path.join(folder, name), above) for name, is_folder in entries if is_folder]

    if is_http(root) and "?" in root:
        raise DatasetError(
            "A folder's URL cannot have a query, and an archive's path must end in .zip or .tar. "
            f"For any other archive, pass a list of its one URL: {printable(root)}"
        )
    _walk(("", list[int]()), visit)
