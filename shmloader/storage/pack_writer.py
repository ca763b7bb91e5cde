"""Writes files into an uncompressed zip, in an order that their names alone decide.

Files are first dealt into buckets, and each bucket is then written out in mixed order. So the
source, the buckets and the zip are each read or written from start to end, as a hard disk needs.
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


class _Held(NamedTuple):
    bucket: int
    start: int
    size: int


class _Entry(zipfile.ZipInfo):
    def _encodeFilenameFlags(self) -> tuple[bytes, int]:
        """zipfile's own refuses a name that is not UTF-8. Unix tools store its bytes unmarked."""
        try:
            return self.filename.encode(), self.flag_bits | UTF8_NAME
        except UnicodeEncodeError:
            return os.fsencode(self.filename), self.flag_bits & ~UTF8_NAME


class PackWriter(ExitStack):
    def __init__(self, scratch: str) -> None:
        """The buckets have no names, so nothing can be left in `scratch`."""
        super().__init__()
        self.files: dict[str, _Held] = {}
        self._scratch = scratch
        self._buckets: dict[int, IO[bytes]] = {}

    def add(self, name: str, file: IO[bytes]) -> None:
        if (number := _hash(name)[0] % _BUCKETS) not in self._buckets:
            self._buckets[number] = self._new_bucket()
        bucket = self._buckets[number]
        start = bucket.tell()
        shutil.copyfileobj(file, bucket)
        self.files[name] = _Held(number, start, bucket.tell() - start)

    def write(
        self,
        out: IO[bytes],
        folders: Iterable[str],
        comment: bytes,
        progress: Callable[[int], object],
    ) -> None:
        names: dict[int, list[str]] = {number: [] for number in sorted(self._buckets)}
        for name, held in self.files.items():
            names[held.bucket].append(name)
        with zipfile.ZipFile(out, "w") as archive:
            archive.comment = comment
            for folder in sorted(folders):
                archive.writestr(_entry(folder + "/", stat.S_IFDIR | 0o755, 0), b"")
            for number in names:
                with self._buckets[number] as bucket:  # closing it makes room for the zip
                    bucket.seek(0)
                    while bucket.read(_CHUNK):  # into the page cache, without seeking
                        pass
                    for name in sorted(names[number], key=_hash):
                        self._copy(name, bucket, archive, progress)

    def _new_bucket(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(dir=self._scratch))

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
