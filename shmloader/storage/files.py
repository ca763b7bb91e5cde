"""Reads local files. A file that is too large is rejected before memory is allocated for it."""

from __future__ import annotations

import functools
import os
import stat
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from .. import system
from ..errors import ImageError

try:
    from ._files import read_many as _read_many
except ImportError:
    _HAS_NATIVE_READS = False
else:
    _HAS_NATIVE_READS = True

# The bytes of many paths, end to end, and the int64 offsets at which they start or end.
EncodedPaths = tuple[memoryview, memoryview]

MOST_PULLED = 64 << 20  # for each file, as a dataset may need only part of a long video
_READ_AHEAD = 128 << 10  # bytes; by default, the kernel takes no more from one request
_LONGEST_REQUEST = 0.5  # seconds; a mount may hang
_discarded = bytearray(1 << 18)  # nothing reads it, so threads can share it


def read(path: str, limit: int) -> bytes:
    """Return a file's bytes. Raises ImageError if there are more than `limit`."""
    # Make few system calls, because a reader thread must wait for the GIL after each one.
    fd = os.open(path, os.O_RDONLY)
    try:
        size = check_size(os.fstat(fd).st_size, limit)
        data = os.read(fd, size + 1)
        if len(data) != size:  # the file is growing, is very large, or is a pipe without a size
            with open(fd, "rb", closefd=False) as file:
                data += file.read(limit + 1 - len(data))
        check_size(len(data), limit)
        return data
    finally:
        os.close(fd)


def read_into(path: str, buffer: memoryview, limit: int) -> int:
    """Read a file into `buffer`, and return its length.

    A length above that of `buffer` means that the file did not fit.
    """
    fd = os.open(path, os.O_RDONLY)
    try:
        if (size := check_size(os.fstat(fd).st_size, limit)) > len(buffer):
            system.will_read(fd)
            return size
        if (length := os.readv(fd, [buffer])) == size < len(buffer):
            return size
        while length < len(buffer) and (count := os.readv(fd, [buffer[length:]])):
            length += count
        return check_size(length + len(os.read(fd, 1) if length == len(buffer) else b""), limit)
    finally:
        os.close(fd)


def read_many_into(
    folder: str,
    paths: EncodedPaths,
    indices: Sequence[int],
    buffer: memoryview,
    limit: int,
    lengths: array[int],
) -> int:
    """Read the first of these files end to end into `buffer` in one call, and return their number.

    It stops before a URL or a file that fails or is too large, and reads none if the C module is
    not built. Each length is stored in `lengths` at once, so another thread can see which read
    hangs. Relative paths start at `folder`.
    """
    if not _HAS_NATIVE_READS:
        return 0
    return _read_many(folder, paths, array("q", indices), buffer, min(limit, sys.maxsize), lengths)


def read_range(path: str, start: int, stop: int) -> bytes:
    """Return bytes `start` to `stop` of a file, or fewer if the file ends first."""
    fd, parts = os.open(path, os.O_RDONLY), []
    try:
        while start < stop and (part := os.pread(fd, stop - start, start)):
            parts.append(part)
            start += len(part)
    finally:
        os.close(fd)
    return b"".join(parts)


def version(path: str) -> str | None:
    """Return text that names a file and changes whenever it does, or None if there is none."""
    status = os.stat(path)
    changed = status.st_ctime_ns
    # The clock of a file system moves in ticks. Until the next one, a change would not show.
    tick = 20_000_000 if changed % 1_000_000_000 else 2_000_000_000
    if not stat.S_ISREG(status.st_mode) or abs(time.time_ns() - changed) < tick:
        return None
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def pull(path: str | bytes, most: int = MOST_PULLED) -> int:
    """Read a file into the page cache, and return the number of bytes read."""
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        return 0  # reading a pipe would take its data from the dataset
    length, buffers = 0, [memoryview(_discarded)[:most]]
    fd = os.open(path, os.O_RDONLY)
    try:
        if (wanted := min(status.st_size, most)) > 2 * _READ_AHEAD:
            _request_whole(fd, wanted)
        while length < wanted and (count := os.readv(fd, buffers)):
            length += count
    finally:
        os.close(fd)
    return length


@functools.cache
def _request_lock(pid: int) -> threading.Lock:
    """Each process has its own, because a fork may inherit a held one."""
    return threading.Lock()


def _request_whole(fd: int, length: int) -> None:
    """Queue a large file's reads together. Among those of other files, each would cost a seek."""
    lock = _request_lock(os.getpid())
    if lock.acquire(timeout=_LONGEST_REQUEST):
        try:
            for start in range(0, length, _READ_AHEAD):
                system.will_read(fd, start, _READ_AHEAD)
        finally:
            lock.release()


def pull_all(paths: Sequence[str], threads: int) -> int:
    """Do `pull` for several files at once, and return their bytes. Those that fail count as 0."""
    waiting, lengths = deque(paths), [0]

    def work() -> None:
        with suppress(IndexError):  # none is waiting
            while True:
                with suppress(OSError, ValueError):
                    lengths.append(pull(waiting.popleft()))

    started: list[threading.Thread] = []
    try:
        with suppress(RuntimeError):  # no more threads can be started
            while waiting and len(started) < min(threads, len(paths)) - 1:
                (thread := threading.Thread(None, work, "shmloader-reader", daemon=True)).start()
                started.append(thread)
        work()
    finally:
        waiting.clear()
    for thread in started:
        thread.join()
    return sum(lengths)


def check_size(size: int, limit: int) -> int:
    """Return `size`, or raise ImageError if it is above `limit`."""
    if size > limit:
        raise ImageError(
            f"the file has {size:,} bytes, over the limit of {limit:,}. To allow it, raise the "
            "dataset's max_file_bytes."
        )
    return size
