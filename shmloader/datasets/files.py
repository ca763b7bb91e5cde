"""Reads whole files, refusing one that is too large before any memory is taken for it."""

from __future__ import annotations

import os

from ..errors import ImageError


def read(path: str, limit: int) -> bytes:
    with open(path, "rb") as file:
        size = _checked(os.fstat(file.fileno()).st_size, limit)
        data = file.read() if size else file.read(limit + 1)  # pipes and devices state no size
    _checked(len(data), limit)
    return data


def read_into(path: str, buffer: memoryview, limit: int) -> int:
    """The file's length. The file is in `buffer` only if that is no more than fits."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if (size := _checked(os.fstat(fd).st_size, limit)) > len(buffer):
            return size
        length = 0
        while length < len(buffer) and (count := os.readv(fd, [buffer[length:]])):
            length += count
        return _checked(length + len(os.read(fd, 1) if length == len(buffer) else b""), limit)
    finally:
        os.close(fd)


def _checked(size: int, limit: int) -> int:
    if size > limit:
        raise ImageError(
            f"the file has {size:,} bytes, over the limit of {limit:,}. To allow it, raise the "
            "dataset's max_file_bytes."
        )
    return size
