"""Local files. One that is too large is refused before any memory is taken for it."""

from __future__ import annotations

import os
import stat

from .. import system
from ..errors import ImageError

_MOST_PULLED = 64 << 20  # of one file: a dataset may want only a frame of a long video
_discarded = bytearray(1 << 18)  # never looked at, so threads may share it


def read(path: str, limit: int) -> bytes:
    # Few system calls: after each, a reader thread has to win the GIL back.
    fd = os.open(path, os.O_RDONLY)
    try:
        size = checked(os.fstat(fd).st_size, limit)
        data = os.read(fd, size + 1)
        if len(data) != size:  # it is growing, or huge, or a pipe, which states no size
            with open(fd, "rb", closefd=False) as file:
                data += file.read(limit + 1 - len(data))
        checked(len(data), limit)
        return data
    finally:
        os.close(fd)


def read_into(path: str, buffer: memoryview, limit: int) -> int:
    """The file's length. The file is in `buffer` only if that is no more than fits."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if (size := checked(os.fstat(fd).st_size, limit)) > len(buffer):
            system.will_read(fd)
            return size
        if (length := os.readv(fd, [buffer])) == size < len(buffer):
            return size
        while length < len(buffer) and (count := os.readv(fd, [buffer[length:]])):
            length += count
        return checked(length + len(os.read(fd, 1) if length == len(buffer) else b""), limit)
    finally:
        os.close(fd)


def read_range(path: str, start: int, stop: int) -> bytes:
    """Fewer bytes only if the file ends first."""
    with open(path, "rb", 0) as file:
        parts = []
        while start < stop and (part := os.pread(file.fileno(), stop - start, start)):
            parts.append(part)
            start += len(part)
    return b"".join(parts)


def pull(path: str | bytes) -> int:
    """Bring a file into the page cache, and return how many bytes that was."""
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        return 0  # reading a pipe would take its data from the dataset
    length = 0
    with open(path, "rb", 0) as file:
        while length < min(status.st_size, _MOST_PULLED) and (count := file.readinto(_discarded)):
            length += count
    return length


def checked(size: int, limit: int) -> int:
    if size > limit:
        raise ImageError(
            f"the file has {size:,} bytes, over the limit of {limit:,}. To allow it, raise the "
            "dataset's max_file_bytes."
        )
    return size
