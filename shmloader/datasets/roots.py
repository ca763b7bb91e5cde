"""Works out what a root or a list of paths refers to: folders, archives or URLs."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator

import numpy as np

from ..errors import DatasetError, OptionError, printable
from ..storage.filesystem import FileSystem, is_http, is_url, join
from .file_tables import FileTable, LooseFiles
from .index import PathTable
from .scan import list_url, scan_folder, scan_url
from .tree import FolderTree

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))(?=/.|$)", re.IGNORECASE)


def open_root(
    root: str | list[str], filesystem: FileSystem, known_classes: Collection[str]
) -> tuple[FolderTree, FileTable]:
    if isinstance(root, str) and _is_folder(root):
        return _open_folder(root, filesystem)
    from .members import scan_archives  # its imports would slow every start

    patterns = [root] if isinstance(root, str) else root
    found = [_archive(place) for pattern in patterns for place in _expand(pattern, filesystem)]
    if not found or len(set(found)) < len(found):
        raise OptionError("A list as root must name one archive or more, each once")
    tree = FolderTree(", ".join(patterns[:3]))
    return tree, scan_archives(found, tree, filesystem, known_classes)


def open_paths(paths: PathTable, filesystem: FileSystem) -> FileTable:
    if not len(paths) or not _leads_into_archive(paths[0]):
        return LooseFiles(filesystem, paths)
    from .members import find_members

    wanted: list[tuple[str, str]] = []
    for path in paths:
        archive = wanted[-1][0] if wanted else None
        if archive and path.startswith(archive + "/"):
            wanted.append((archive, path[len(archive) + 1 :]))
        elif inside := _split(path):
            wanted.append(inside)
        else:
            raise OptionError(
                f"The first path leads into an archive, so all must: {printable(path)}"
            )
    return find_members(wanted, filesystem)


def _leads_into_archive(path: str) -> bool:
    return (inside := _split(path)) is not None and inside[1] != ""


def _is_folder(root: str) -> bool:
    return not ("*" in root or _split(root)) if is_url(root) else os.path.isdir(root)


def _open_folder(root: str, filesystem: FileSystem) -> tuple[FolderTree, FileTable]:
    if is_url(root):
        scan_url(root, tree := FolderTree(root), filesystem)
    else:
        scan_folder(root, tree := FolderTree(os.path.abspath(root)))
    inodes = b"".join(listing.numbers for *_, listing in tree.listings())
    known = None if is_url(root) else np.frombuffer(inodes, np.uint64)
    return tree, LooseFiles(filesystem, PathTable(_paths(root, tree)), known)


def _paths(root: str, tree: FolderTree) -> Iterator[str]:
    for _, folder, listing in tree.listings():
        prefix = os.path.join(join(root, folder), "")
        if is_http(root):
            yield from (join(prefix, name) for name in listing.names)
        else:
            yield from map(prefix.__add__, listing.names)


def _split(place: str) -> tuple[str, str] | None:
    """The archive that this place names or leads into, and the rest of the way."""
    path, query = place, ""
    if is_http(place):  # a signed URL has a query
        path, *rest = place.partition("?")
        query = "".join(rest)
    host_ends = path.find("/", path.index("://") + 3) if is_url(place) else 0
    for match in _ARCHIVE.finditer(path, host_ends) if host_ends >= 0 else ():
        if is_url(place) or os.path.isfile(path[: match.end()]):
            return path[: match.end()] + query, path[match.end() + 1 :]
    return None


def _archive(place: str) -> tuple[str, str]:
    if inside := _split(place):
        return inside
    if is_url(place) or os.path.isfile(place):
        return place, ""
    if os.path.isdir(place):
        raise OptionError(
            f"{printable(place)} is a folder, but a list or pattern as root takes only archives. "
            "To choose files from several folders, use ImageList."
        )
    problem = "is not a folder" if os.path.exists(place) else "does not exist"
    raise DatasetError(
        f"{printable(os.path.abspath(place))} {problem}. Give the folder that holds one subfolder "
        "of images for each class, or an archive of it."
    )


def _expand(pattern: str, filesystem: FileSystem) -> list[str]:
    if is_url(pattern):
        folder, _, name = pattern.rpartition("/")
        if "*" not in name:
            return [pattern]
        files = (file for file, is_folder in list_url(filesystem, folder) if not is_folder)
        found = [join(folder, file) for file in fnmatch.filter(files, name)]
    elif os.path.exists(pattern) or _split(pattern) or glob.escape(pattern) == pattern:
        return [pattern]
    else:
        found = glob.glob(pattern, recursive=True)
    if not found:
        raise DatasetError(f"{printable(pattern)} does not exist, and matches no file as a pattern")
    return sorted(found)
