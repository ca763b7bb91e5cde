"""Finds the files of a table, opens them, and notices when one has changed."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from ...errors import DatasetError, OptionError, ShmLoaderError, printable
from ...storage.filesystem import FileSystem, is_url, join
from ..file_tables import without_query
from ..roots import expand_glob
from ..scan import list_url
from ..tree import is_visible

TABLE_SUFFIX = re.compile(r"\.(parquet|parq|pq|arrow|arrows|feather|ipc)$", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test|eval)(?![a-z])", re.I)
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_MOST_LINKS = 4  # in one path, as links may form a circle. Any remote folder may be a link.


class TableFile(NamedTuple):
    """A file as it was when it was listed."""

    location: str
    version: str | None  # for the cache's keys
    stamp: object  # unlike the version, it always exists for a local file, and survives a chmod

    @classmethod
    def at(cls, location: str, filesystem: FileSystem) -> TableFile:
        return cls(location, filesystem.version(location), _stamp(location, filesystem, False))

    def check(self, filesystem: FileSystem, *, may_reuse: bool = False) -> None:
        """Raise if the file has changed. Call it after reading, so that no change is missed."""
        if _stamp(self.location, filesystem, may_reuse) != self.stamp:
            raise DatasetError(
                f"{printable(self.location)} has changed since it was listed, so its rows may "
                "have moved. Make a new ImageTable."
            )


def _stamp(location: str, filesystem: FileSystem, may_reuse: bool) -> object:
    if is_url(location):
        return filesystem.version(location, may_reuse=may_reuse)
    status = os.stat(location)
    return status.st_size, status.st_mtime_ns


def find_files(given: Sequence[str], filesystem: FileSystem) -> list[str]:
    """Return the files that paths, URLs, patterns and folders name, with local paths absolute."""
    found: list[str] = []
    for pattern in given:
        for match in expand_glob(pattern, filesystem):
            location = match if is_url(match) else filesystem.local(match)
            if _is_folder(location):
                found += _files_in(location, filesystem)
            elif is_url(location) or os.path.exists(location):
                found.append(location)
            else:
                raise DatasetError(f"{printable(location)} does not exist")
    if not found or len(set(found)) < len(found):
        raise OptionError("The table must name at least one file, and none twice")
    return found


def open_file(location: str, filesystem: FileSystem) -> IO[bytes]:
    """Open a file without a buffer, which would fetch the images next to a column of labels."""
    file = filesystem.open(location)
    assert isinstance(file, io.BufferedReader)
    return file.detach()  # type: ignore[return-value]


@contextmanager
def naming_errors(location: str) -> Iterator[None]:
    """Turn an error of pyarrow or of the storage into a DatasetError that names the file."""
    try:
        yield
    except (ShmLoaderError, MemoryError):
        raise
    except Exception as error:
        raise DatasetError(
            f"Cannot read {printable(location)} as a table. If it is damaged or incomplete, "
            f"download it again. {type(error).__name__}: {error}"
        ) from error


def _is_folder(location: str) -> bool:
    if is_url(location):
        return without_query(location) == location and not TABLE_SUFFIX.search(location)
    return os.path.isdir(location)


def _files_in(folder: str, filesystem: FileSystem) -> list[str]:
    """Return the tables below a folder. They must be of one split."""
    names = sorted(_walk(folder, filesystem, _MOST_LINKS))
    # `Dataset.map` writes its results beside the files that it read.
    tables = [
        n for n in names if TABLE_SUFFIX.search(n) and not re.search(r"(^|/)cache-.*arrow$", n)
    ]
    if not tables:
        raise DatasetError(
            f"{printable(folder)} has no .parquet or .arrow files. For a folder of image files, "
            "use ImageFolder."
        )
    is_dict = "dataset_dict.json" in names
    splits = sorted({n.partition("/")[0] if is_dict else _split_of(n) for n in tables} - {""})
    if len(splits) > 1:
        name = next((n for n in tables if "train" in n), tables[0])
        example = join(folder, re.sub(r"\d{3,}[^/]*(?=\.\w+$)", "*", name)).replace("%2A", "*")
        raise DatasetError(
            f"{printable(folder)} holds several splits: {', '.join(splits)}. Name the files of "
            f'one, as in "{printable(example)}".'
        )
    return [join(folder, name) for name in tables]


def _split_of(path: str) -> str:
    shard = _HUB_SHARD.match(os.path.basename(path))
    if shard and shard[1] != "data":  # `save_to_disk` gives that name to the shards of any split
        return shard[1]
    return str((_SPLIT.findall(path) or [""])[-1])


def _walk(folder: str, filesystem: FileSystem, depth: int) -> Iterator[str]:
    """Yield the relative path of each visible file below a folder."""
    if is_url(folder):
        entries = list_url(filesystem, folder)
    else:
        with naming_errors(folder), os.scandir(folder) as found:
            entries = [(entry.name, entry.is_dir()) for entry in found]
    for name, is_folder in entries:
        below = join(folder, name)
        if is_visible(name) and not is_folder:
            yield name
        elif is_visible(name) and (left := depth - (is_url(below) or os.path.islink(below))) >= 0:
            yield from (f"{name}/{path}" for path in _walk(below, filesystem, left))
