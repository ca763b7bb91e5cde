"""Decides whether a root or a list of paths refers to folders, archives or URLs, and opens it."""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ..errors import DatasetError, OptionError, printable
from ..storage.filesystem import FileSystem, is_http, is_url, join, without_query
from .file_tables import FileTable, LooseFiles
from .index import PathTable
from .scan import list_url, walk
from .series import warn_unless_one_series, what_archives_are
from .tree import ARCHIVE_SUFFIX, FolderTree, archive_stem, is_visible


def _expand_path(path: Any) -> str:
    return os.path.expanduser(os.fsdecode(path))


def path_list(given: Any, problem: str) -> list[str]:
    """Return one path or several as a list of strings, or raise OptionError with this text."""
    paths = [given] if isinstance(given, str | bytes | os.PathLike) else given
    try:
        return list(map(_expand_path, paths))
    except TypeError:
        raise OptionError(problem) from None


def check_path(path: object) -> str:
    """Return one of the paths of an ImageList as a string, or raise OptionError."""
    try:
        return _expand_path(path)
    except TypeError:
        raise OptionError(
            f"ImageList takes a list of paths, but this one holds a {type(path).__name__}. Pass "
            "the labels as the second argument. For some of the samples of another dataset, use "
            "dataset.subset(indices)."
        ) from None


def check_root(root: object) -> Any:
    """Return the root of an ImageFolder as a string or a list of them, or raise OptionError."""
    problem = f"root must be a path, a URL or a list of archives, not {type(root).__name__}"
    paths = path_list(root, problem)
    return paths[0] if isinstance(root, str | bytes | os.PathLike) else paths


def open_root(
    root: str | list[str], filesystem: FileSystem, known_classes: Collection[str]
) -> tuple[FolderTree, FileTable]:
    """Scan the root of an ImageFolder, and return its folder tree and its table of images."""
    if isinstance(root, str) and _is_folder(root):
        return _open_folder(root, filesystem)
    from .members import scan_archives  # imported late, because zipfile and tarfile are slow

    patterns = [root] if isinstance(root, str) else root
    found: list[tuple[str, str]] = []
    for pattern in patterns:
        matches = expand_glob(pattern, filesystem)
        found += map(_archive, matches)
        stems = [archive_stem(os.path.basename(match)) or "" for match in matches]
        if len(matches) > 1 and not known_classes and what_archives_are(stems) == "shards":
            warn_unless_one_series(pattern, matches)
    if not found or len(set(found)) < len(found):
        raise OptionError("If root is a list, it must name at least one archive, and none twice")
    tree = FolderTree(", ".join(map(without_query, patterns[:3])), in_archive=True)
    return tree, scan_archives(found, tree, filesystem, known_classes)


def open_paths(paths: PathTable, filesystem: FileSystem) -> FileTable:
    """Return the table for an ImageList. The first path decides whether it reads from archives."""
    first = _split(paths[0]) if paths else None
    if not first or not first[1]:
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
                f"The first path is inside an archive, so this one must be too: {printable(path)}"
            )
    return find_members(wanted, filesystem)


def _is_folder(root: str) -> bool:
    return not ("*" in root or _split(root)) if is_url(root) else os.path.isdir(root)


def _open_folder(root: str, filesystem: FileSystem) -> tuple[FolderTree, FileTable]:
    tree = FolderTree(root if is_url(root) else os.path.abspath(root))
    tree.dangling = walk(root, filesystem, tree.add, tree.is_image)
    numbers = b"".join(listing.numbers for *_, listing in tree.listings())
    inodes = None if is_url(root) else np.frombuffer(numbers, np.uint64)
    return tree, LooseFiles(filesystem, PathTable(_paths(root, tree)), inodes)


def _paths(root: str, tree: FolderTree) -> Iterator[str]:
    """Yield the full path or URL of each image, in sample order."""
    for _, folder, listing in tree.listings():
        prefix = os.path.join(join(root, folder), "")
        if is_http(root):
            yield from (join(prefix, name) for name in listing.names)
        else:
            yield from map(prefix.__add__, listing.names)


def _split(location: str) -> tuple[str, str] | None:
    """Split "a.zip/cat/0.jpg" into ("a.zip", "cat/0.jpg"). Returns None outside an archive."""
    path, query = location, ""
    if is_http(location):  # a signed URL has a query
        path, *rest = location.partition("?")
        query = "".join(rest)
    host_ends = path.find("/", path.index("://") + 3) if is_url(location) else 0
    for match in ARCHIVE_SUFFIX.finditer(path, host_ends) if host_ends >= 0 else ():
        if is_url(location) or os.path.isfile(path[: match.end()]):
            return path[: match.end()] + query, path[match.end() + 1 :]
    return None


def _archive(location: str) -> tuple[str, str]:
    """Return the archive that a root names, and the folder in it, which may be ""."""
    if inside := _split(location):
        return inside
    if is_url(location) or os.path.isfile(location):
        return location, ""
    if os.path.isdir(location):
        raise OptionError(
            f"{printable(location)} is a folder, but a list or pattern as root takes only "
            "archives. To choose files from several folders, use ImageList."
        )
    problem = "is not a folder" if os.path.exists(location) else "does not exist"
    raise DatasetError(
        f"{printable(os.path.abspath(location))} {problem}. Give the folder that holds one "
        "subfolder of images for each class, or an archive of it."
    )


def expand_glob(pattern: str, filesystem: FileSystem) -> list[str]:
    """Return the sorted matches of a glob pattern, or `[pattern]` if it is a plain path."""
    if is_url(pattern):
        folder, _, name = pattern.rpartition("/")
        if "*" not in name:
            return [pattern]
        files = (file for file, is_folder in list_url(filesystem, folder) if not is_folder)
        found = [join(folder, file) for file in fnmatch.filter(files, name)]
    elif os.path.exists(pattern) or _split(pattern) or glob.escape(pattern) == pattern:
        return [pattern]
    else:
        named = set(pattern.split("/"))  # only a wildcard skips the system's folders
        found = [
            path
            for path in glob.glob(pattern, recursive=True)
            if all(is_visible(part) or part[:1] == "." or part in named for part in path.split("/"))
        ]
    if not found:
        raise DatasetError(f"{printable(pattern)} does not exist, and matches no file as a pattern")
    return sorted(found)
