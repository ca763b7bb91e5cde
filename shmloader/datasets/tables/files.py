"""The files of a table: which they are, how they are opened, and the temporary ones."""

from __future__ import annotations

import fcntl
import io
import json
import os
import pickle
import posixpath
import re
import struct
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from ...errors import DamagedFile, DatasetError, OptionError, ShmLoaderError, printable
from ...memory import frozen
from ...storage.filesystem import FileSystem, is_url, join, without_query
from .. import series
from ..roots import expand_glob
from ..scan import walk

TABLE_SUFFIX = re.compile(r"\.(parquet|parq|pq|arrow|arrows|feather|ipc)$", re.I)
# pyarrow and Spark skip names that start with "_", and `Dataset.map` writes the other kind.
_NO_DATA = re.compile(r"(^|/)(_[^/=]*(/|$)|cache-[^/]*arrow$)")
_LOGS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
}
_MOST_JSON_BYTES = 64 << 20
_ENTRY = struct.Struct("<q")  # where a row's record starts, or 0
_HEADER = struct.Struct("<qq")  # the row's number and its size


def find_files(given: Sequence[str], filesystem: FileSystem) -> list[str]:
    """Return the files that paths, URLs, patterns and folders name, with local paths absolute."""
    found: list[str] = []
    for pattern in given:
        matches = expand_glob(pattern, filesystem)
        files = [file for match in matches for file in _files_at(match, filesystem)]
        if matches != [pattern]:
            files = _without_repeats(files)
            series.warn_unless_one_series(pattern, files)
        found += files
    if not found or len(set(found)) < len(found):
        raise OptionError("The table must name at least one file, and none twice")
    return found


def _files_at(given: str, filesystem: FileSystem) -> list[str]:
    if is_url(given):
        is_file = without_query(given) != given or TABLE_SUFFIX.search(given)
        return [given] if is_file else _files_in(given, filesystem)
    if not os.path.exists(path := filesystem.local(given)):
        raise DatasetError(f"{printable(path)} does not exist")
    return _files_in(path, filesystem) if os.path.isdir(path) else [path]


def _files_in(folder: str, filesystem: FileSystem) -> list[str]:
    """Return the tables below a folder. They must be the whole of one series."""
    names = _names_in(folder, filesystem)
    _refuse_logged_tables(folder, names)
    tables = [name for name in names if TABLE_SUFFIX.search(name) and not _NO_DATA.search(name)]
    for name in names:
        if posixpath.basename(name) == "state.json":
            tables = _as_saved(folder, name, tables, filesystem)
    groups = _groups(folder, names, tables, filesystem)
    if not groups:
        raise DatasetError(
            f"{printable(folder)} has no .parquet or .arrow files. For a folder of image files, "
            "use ImageFolder."
        )
    if len(groups) > 1:
        raise DatasetError(
            f"{printable(folder)} holds several splits or configurations, by the names of its "
            f"files. Pass one of these, or a list of them: {series.describe(groups, folder)}."
        )
    if problem := series.why_incomplete(groups[0]):
        raise DatasetError(
            f"In {printable(folder)}, {problem}. Download or save it again. To load some of the "
            "shards, pass a pattern or a list."
        )
    return [join(folder, name) for name in groups[0]]


def _names_in(folder: str, filesystem: FileSystem) -> list[str]:
    """Return the sorted relative paths of the visible files below a folder."""
    names: list[str] = []

    def add(below: str, files: Iterable[tuple[str, int]]) -> None:
        names.extend([posixpath.join(below, name) for name, _ in files])

    walk(folder, filesystem, add)
    return sorted(names)


def _refuse_logged_tables(folder: str, names: list[str]) -> None:
    for kind, log in _LOGS.items():
        if any(map(log.search, names)):
            raise DatasetError(
                f"{printable(folder)} is a table of {kind}. Its files may hold deleted rows, and "
                "only its log says which. Read it with its own library, and pass that Arrow table."
            )


def _as_saved(folder: str, state: str, tables: list[str], filesystem: FileSystem) -> list[str]:
    """Keep only the shards that a state.json lists, as `save_to_disk` leaves older ones."""
    if (entries := _field(join(folder, state), "_data_files", filesystem)) is None:
        return tables
    start = state.removesuffix("state.json")
    with naming_errors(join(folder, state)):
        listed = [start + entry["filename"] for entry in entries]
    if missing := sorted(set(listed).difference(tables)):
        raise DatasetError(
            f"{printable(join(folder, missing[0]))} is missing, though state.json lists that "
            "shard. Download or save the dataset again."
        )
    return [name for name in tables if posixpath.dirname(name) != start[:-1]] + listed


def _groups(
    folder: str, names: list[str], tables: list[str], filesystem: FileSystem
) -> list[list[str]]:
    """Return the tables of each split."""
    has_dict = "dataset_dict.json" in names
    if has_dict and (splits := _field(join(folder, "dataset_dict.json"), "splits", filesystem)):
        groups = [[name for name in tables if name.startswith(f"{split}/")] for split in splits]
        if missing := [split for split in splits if f"{split}/state.json" not in names]:
            raise DatasetError(
                f"{printable(join(folder, missing[0]))} is missing, though dataset_dict.json lists "
                "that split. Download it again, or pass the folder of another split."
            )
        return list(filter(None, groups))
    kept = set(_without_repeats([join(folder, name) for name in tables]))
    return series.series_of([name for name in tables if join(folder, name) in kept])


def _field(location: str, name: str, filesystem: FileSystem) -> Any:
    """Return a field of one of the JSON files that `save_to_disk` writes, or None."""
    with naming_errors(location):
        content = json.loads(filesystem.read(location, _MOST_JSON_BYTES))
    return content.get(name) if isinstance(content, dict) else None


def _without_repeats(locations: list[str]) -> list[str]:
    """Leave out the links to a file that is there already."""
    if is_url(locations[0] if locations else ""):
        return locations
    by_file: dict[str, list[str]] = {}
    for path in locations:
        by_file.setdefault(os.path.realpath(path), []).append(path)
    kept = set[str]()
    for real, paths in by_file.items():
        # The hub's cache keeps equal shards as links to one file.
        numbered = {series.shard_number(path): path for path in reversed(paths)}
        numbered.pop(None, None)
        own = [path for path in paths if os.path.basename(path) == os.path.basename(real)]
        kept.update([real] if real in paths else numbered.values() or (own or paths)[:1])
    return [path for path in locations if path in kept]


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
        reason = f"{type(error).__name__}: {error}"
        # For a file that it cannot parse, pyarrow also raises an OSError that has no number.
        is_bare = type(error) is OSError and error.errno is None and not is_url(location)
        if is_bare or isinstance(error, getattr(sys.modules.get("pyarrow"), "ArrowInvalid", ())):
            raise damaged(location, reason) from error
        raise DatasetError(f"Cannot read {printable(location)} as a table. {reason}") from error


def damaged(location: str, reason: str) -> DamagedFile:
    return DamagedFile(
        f"{printable(location)} is cut off, zero-filled or damaged, so download it again. {reason}",
        location,
    )


def scratch_folder() -> str:
    """Return the folder for large temporary files. /tmp is often in memory, and /var/tmp is not."""
    is_chosen = tempfile.tempdir not in (None, "/tmp") or "TMPDIR" in os.environ
    return "/var/tmp" if not is_chosen and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def scratch_file() -> IO[bytes]:
    with explaining_scratch_errors():
        return tempfile.TemporaryFile(dir=scratch_folder())


@contextmanager
def explaining_scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Cannot write the table's images to a temporary file in {printable(scratch_folder())} "
            f"({error}). Set TMPDIR to a folder on a disk with enough space."
        ) from error


class RowStore:
    """Keeps the bytes of numbered rows. Any thread or worker may add and read them.

    The file starts with an entry for each row, which is written only when its record is whole.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        with scratch_file() as file, explaining_scratch_errors():
            file.truncate(_ENTRY.size * (rows + 1))
            self._handle = frozen.map_file(file.fileno(), 1)  # it takes the file to the workers
        self._attach()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._rows, self._handle

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._rows, self._handle = state
        self._attach()

    def get(self, row: int) -> bytes | None:
        [start] = _ENTRY.unpack(os.pread(self._fd, _ENTRY.size, _ENTRY.size * row))
        header = os.pread(self._fd, _HEADER.size, start) if start else b""
        if len(header) < _HEADER.size:
            return None
        number, size = _HEADER.unpack(header)
        # The number differs if the entry was being written as it was read.
        return os.pread(self._fd, size, start + _HEADER.size) if number == row else None

    def put(self, row: int, data: memoryview) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()), explaining_scratch_errors():
            fcntl.lockf(self._fd, fcntl.LOCK_EX)  # the kernel frees it if this process dies
            try:
                start = end = os.fstat(self._fd).st_size
                for part in (memoryview(_HEADER.pack(row, len(data))), data):
                    while part:
                        count = os.pwrite(self._fd, part, end)
                        part, end = part[count:], end + count
                os.pwrite(self._fd, _ENTRY.pack(start), _ENTRY.size * row)
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _attach(self) -> None:
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy a held lock
        if (fd := frozen.descriptor_of(pickle.PickleBuffer(self._handle.data))) is None:
            RowStore.__init__(self, self._rows)  # an ordinary pickle cannot hold a file
        else:
            self._fd = fd
