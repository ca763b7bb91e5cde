"""Nameless temporary files on disk, which the workers share with the training process."""

from __future__ import annotations

import fcntl
import os
import pickle
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...errors import DatasetError, printable
from ...memory import frozen

_ENTRY = struct.Struct("<q")  # where a row's record starts, or 0
_HEADER = struct.Struct("<qq")  # the row's number and its size


def scratch_folder() -> str:
    """Return the folder for large temporary files. /tmp is often in memory, and /var/tmp is not."""
    is_chosen = tempfile.tempdir not in (None, "/tmp") or "TMPDIR" in os.environ
    return "/var/tmp" if not is_chosen and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def new_file() -> IO[bytes]:
    with explaining_errors():
        return tempfile.TemporaryFile(dir=scratch_folder())


@contextmanager
def explaining_errors() -> Iterator[None]:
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
        with new_file() as file, explaining_errors():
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
        with self._locks.setdefault(os.getpid(), threading.Lock()), explaining_errors():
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
