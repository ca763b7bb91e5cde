"""Writes files into an uncompressed zip, in a shuffled order that depends only on their names.

Files are first distributed over temporary bucket files. Each bucket is then shuffled and written
out. In this way all disk access is sequential, which a hard disk needs to be fast.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import IO, NamedTuple

from .zips import UTF8_NAME

_BUCKETS = 128
_CHUNK = 1 << 20


class StoredFile(NamedTuple):
    """Where a file's bytes are kept until the zip is written."""

    bucket: int
    start: int
    size: int


class _Entry(zipfile.ZipInfo):
    """A zip entry whose name does not have to be valid UTF-8."""

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:
        """Encode the name as UTF-8, or else store its raw bytes unmarked, as Unix tools do."""
        try:
            return self.filename.encode(), self.flag_bits | UTF8_NAME
        except UnicodeEncodeError:
            return os.fsencode(self.filename), self.flag_bits & ~UTF8_NAME


class PackWriter(ExitStack):
    """Collects files with `add`, and then writes the zip with `write`. Use it in a `with` block.

    The buckets are unnamed files in the folder `scratch`, so a crash leaves nothing behind.
    Files for which `group_of` gives the same text stay together.
    """

    def __init__(self, scratch: str, group_of: Callable[[str], str] = str) -> None:
        super().__init__()
        self._group_of = group_of
        self.files: dict[str, StoredFile] = {}
        self.scratch = scratch
        self._buckets: dict[int, IO[bytes]] = {}

    def add(self, name: str, file: IO[bytes]) -> None:
        """Copy a file, to be written under this name."""
        self.files[name] = self.store(self._group_of(name), file)

    def store(self, group: str, file: IO[bytes]) -> StoredFile:
        """Copy a file into the bucket that the hash of `group` selects, and return its entry."""
        if (number := _hash(group)[0] % _BUCKETS) not in self._buckets:
            self._buckets[number] = self._new_bucket()
        bucket = self._buckets[number]
        start = bucket.tell()
        shutil.copyfileobj(file, bucket)
        return StoredFile(number, start, bucket.tell() - start)

    def write(
        self,
        out: IO[bytes],
        folders: Iterable[str],
        comment: bytes,
        progress: Callable[[int], object],
    ) -> None:
        """Write `folders` and `self.files` as a zip. `progress` receives each chunk's size."""
        names: dict[int, list[str]] = {number: [] for number in sorted(self._buckets)}
        for name, entry in self.files.items():
            names[entry.bucket].append(name)
        with zipfile.ZipFile(out, "w") as archive:
            archive.comment = comment
            for folder in sorted(folders):
                archive.writestr(_entry(folder + "/", stat.S_IFDIR | 0o755, 0), b"")
            for number in names:
                with self._buckets[number] as bucket:  # closing it frees disk space for the zip
                    bucket.seek(0)
                    while bucket.read(_CHUNK):  # load the page cache without seeking
                        pass
                    for name in sorted(names[number], key=lambda n: _hash(self._group_of(n))):
                        self._copy(name, bucket, archive, progress)

    def _new_bucket(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(dir=self.scratch))

    def _copy(
        self,
        name: str,
        bucket: IO[bytes],
        archive: zipfile.ZipFile,
        progress: Callable[[int], object],
    ) -> None:
        _, start, size = self.files[name]
        bucket.seek(start)
        with archive.open(_entry(name, stat.S_IFREG | 0o644, size), "w") as member:
            for done in range(0, size, _CHUNK):
                progress(member.write(bucket.read(min(_CHUNK, size - done))))


def _hash(name: str) -> bytes:
    return hashlib.blake2b(os.fsencode(name), digest_size=16).digest()


def _entry(name: str, mode: int, size: int) -> _Entry:
    entry = _Entry(name)
    entry.external_attr, entry.file_size = mode << 16, size
    return entry
