"""A cache in a folder, which all loaders, ranks and runs of one user share.

    CACHE_DIR/shmloader-UID/VERSION/usage       the bytes in use, and the bytes that found no room
    CACHE_DIR/shmloader-UID/VERSION/AB/CDEF...  the record with key ABCDEF...: a checksum, then data

A record that fails its checksum counts as missing. So a killed writer or any damage costs only the
time to make it again. Each record is a file, so that writers do not wait for each other. Records
are read and not mapped, because a mapped file that is cut short would kill its reader.
"""

from __future__ import annotations

import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import xxhash

from .. import system
from ..errors import OptionError, printable, warn
from .store import Cache, runs_short_of_memory

VERSION = "4"

_CHECKSUM_BYTES = 8
_USAGE = struct.Struct("<qq")
BLOCK = 4096  # a file takes whole blocks
_LEFT_FREE = 1 << 30  # for checkpoints and logs; a small disk keeps a twentieth
_LOCK_SECONDS = 2.0  # a process that holds the lock for longer has been stopped
_PAUSE_SECONDS = 30.0  # without writes, after one has failed


@dataclass
class _Usage:
    used: int
    refused: int = 0


class DiskCache(Cache):
    """Keeps records in `directory`. With no `budget`, it takes up to half of the free space."""

    def __init__(self, directory: str, budget: int | None = None) -> None:
        import shutil  # slow to import

        self.directory = directory
        self._folder = os.path.join(own_folder(directory), VERSION)
        self._paused_until = 0.0
        try:
            self._make_folders()
            self.budget = budget or (shutil.disk_usage(directory).free + self.used) // 2
        except OSError as error:
            raise OptionError(f"Cannot use {printable(directory)} as cache_dir: {error}") from None
        for name in set(os.listdir(own_folder(directory))) - {VERSION}:
            shutil.rmtree(os.path.join(own_folder(directory), name), ignore_errors=True)

    @property
    def used(self) -> int:
        with suppress(OSError), open(self._usage_path, "rb", 0) as file:
            if usage := _parse_usage(file.read(64)):
                return usage.used
        return 0

    def __contains__(self, key: int) -> bool:
        """Return whether there is such a record, and if so, have the system start to read it."""
        try:
            fd = os.open(self._path(key), os.O_RDONLY)
        except OSError:
            return False
        system.will_read(fd)
        os.close(fd)
        return True

    def get(self, key: int) -> memoryview | None:
        with suppress(OSError), open(self._path(key), "rb", 0) as file:
            if (size := os.fstat(file.fileno()).st_size) > self.budget:
                return None
            record = np.empty(size, np.uint8).data
            data = record[_CHECKSUM_BYTES:].toreadonly()
            if file.readinto(record) == size and record[:_CHECKSUM_BYTES] == _checksum(key, [data]):
                with suppress(OSError):
                    os.utime(file.fileno())  # for `evict`
                return data
        return None

    def has_room(self, length: int) -> bool:
        if time.monotonic() < self._paused_until:
            return False
        size = _on_disk(_CHECKSUM_BYTES + length)
        if self.used + size <= self.budget:
            return True
        with self._pausing_after_errors(), self._usage() as usage:
            usage.refused += size
        return False

    def put(self, key: int, parts: Sequence[bytes | memoryview]) -> None:
        if time.monotonic() < self._paused_until or self.get(key) is not None:
            return
        with self._pausing_after_errors():
            if self._reserve(size := _on_disk(_CHECKSUM_BYTES + sum(map(len, parts)))):
                try:
                    self._write(self._path(key), [_checksum(key, parts), *parts])
                except OSError:
                    with suppress(OSError):
                        os.unlink(self._path(key))
                    with self._usage() as usage:
                        usage.used = max(0, usage.used - size)
                    raise

    def forget_refusals(self) -> None:
        with self._pausing_after_errors(), self._usage() as usage:
            usage.refused = 0

    def evict(self, unused_since: float) -> bool:
        """Make room for what was refused, from records that nobody has used since that time.

        Returns False if there were too few of them.
        """
        with self._pausing_after_errors():
            with self._usage() as usage:
                before, wanted, usage.refused = usage.used, usage.refused, 0
            if not wanted:
                return True
            found = sorted(records(self.directory))
            used = sum(size for _, size, _ in found)
            for last_use, size, path in found:
                if used + wanted <= self.budget or last_use >= unused_since:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
            with self._usage() as usage:  # others may have written meanwhile
                usage.used = used + max(0, usage.used - before)
            return used + wanted <= self.budget
        return False

    @property
    def _usage_path(self) -> str:
        return f"{self._folder}/usage"

    def _path(self, key: int) -> str:
        return f"{self._folder}/{key >> 120:02x}/{key:032x}"

    def _make_folders(self) -> None:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(own := own_folder(self.directory), 0o700)
        # In a folder such as /tmp, another user could have made it, and could then choose pixels.
        if not stat.S_ISDIR((status := os.lstat(own)).st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{printable(own)} is not a folder that belongs to you")
        os.chmod(own, 0o700)
        os.makedirs(self._folder, 0o700, exist_ok=True)

    def _open(self, path: str) -> int:
        """Open a file for writing. Its folders may be new, or may have been cleared."""
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            self._make_folders()
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def _write(self, path: str, parts: list[bytes | memoryview]) -> None:
        fd, length = self._open(path), sum(map(len, parts))
        try:
            if os.writev(fd, parts) < length:
                raise OSError("only a part of a record could be written")
            if os.fstat(fd).st_size > length:  # it replaces a damaged record
                os.ftruncate(fd, length)
        finally:
            os.close(fd)

    def _reserve(self, size: int) -> bool:
        with self._usage() as usage:
            if usage.used + size > self.budget:
                usage.refused += size
                return False
            disk = os.statvfs(self._folder)
            free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
            if free - size < min(_LEFT_FREE, total // 20):
                raise OSError("the disk is nearly full")
            if runs_short_of_memory(usage.used, size):  # the folder may be on a tmpfs
                raise OSError("the memory is nearly full")
            usage.used += size
            return True

    @contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Lock the usage file, and yield its numbers. They are written back at the block's end."""
        fd = self._open(self._usage_path)
        try:
            _lock(fd)
            usage = _parse_usage(os.pread(fd, 64, 0))
            if not usage:
                usage = _Usage(sum(size for _, size, _ in records(self.directory)))
                os.ftruncate(fd, 0)
            yield usage
            numbers = _USAGE.pack(usage.used, usage.refused)
            os.pwrite(fd, numbers + _checksum(0, [numbers]), 0)
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a fork by another thread may hold the file open
            os.close(fd)

    @contextmanager
    def _pausing_after_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # the cache is being cleared
            pass
        except OSError as error:
            if not self._paused_until:
                cause = error.strerror or error
                warn(f"The cache in {printable(self.directory)} takes no more for now: {cause}")
            self._paused_until = time.monotonic() + _PAUSE_SECONDS


def own_folder(directory: str) -> str:
    """Return the only folder in `directory` that this user's cache touches."""
    return os.path.join(directory, f"shmloader-{os.geteuid()}")


def records(directory: str) -> Iterator[tuple[float, int, str]]:
    """Yield the time of the last use, the bytes on disk and the path of each record."""
    for number in range(256):
        folder = os.path.join(own_folder(directory), VERSION, f"{number:02x}")
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime, _on_disk(status.st_size), entry.path


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _checksum(key: int, parts: Sequence[bytes | memoryview]) -> bytes:
    """The key is a part of it, so that a record under another's name is not used."""
    digest = xxhash.xxh3_64(key.to_bytes(16, "little"))
    for part in parts:
        digest.update(part)
    return digest.digest()


def _parse_usage(data: bytes) -> _Usage | None:
    numbers, checksum = data[: _USAGE.size], data[_USAGE.size :]
    return _Usage(*_USAGE.unpack(numbers)) if checksum == _checksum(0, [numbers]) else None


def _lock(fd: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.0002)
    raise TimeoutError("another process holds its lock")
