"""Detects whether an archive is a zip or a tar, reads it, and explains what is wrong with it."""

from __future__ import annotations

import gzip
import lzma
import shlex
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ..errors import DatasetError, ImageError, printable
from . import tars, zips
from .contents import Contents, Extent

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_ZSTD = b"\x28\xb5\x2f\xfd"
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    UnicodeError,
    NotImplementedError,
)


def contents(file: IO[bytes], location: str) -> Contents:
    """Return the index of a zip or an uncompressed tar. `location` is for error messages."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if not tars.is_tar(start) and start.startswith(_COMPRESSED):
        raise DatasetError(
            f"{printable(location)} is compressed as a whole, so its files cannot be read one by "
            f"one. Convert it once: shmloader pack {printable(shlex.quote(location))} OUT.zip"
        )
    with explaining_damage(location, start):
        return zips.contents(file) if zips.is_zip(start) else tars.contents(file)


@contextmanager
def explaining_damage(location: str, start: bytes) -> Iterator[None]:
    """Turn the errors of the archive libraries into a DatasetError that says what is wrong.

    `start` is the first block of the archive, which shows its format.
    """
    try:
        yield
    except _DAMAGE as error:
        if zips.is_zip(start) or tars.is_tar(start) or start.startswith(_COMPRESSED):
            problem = f"is cut off or damaged ({error})"
        elif start.startswith(_ZSTD):
            quoted = printable(shlex.quote(location))
            problem = f"is compressed with zstd. Make a plain tar of it first: zstd -d {quoted}"
        else:
            problem = "is not a folder, a zip or a tar"
        raise DatasetError(f"{printable(location)} {problem}") from None


def extract(extent: Extent, data: memoryview) -> memoryview:
    """Return a file, given the bytes of its extent. Raises ImageError if they are damaged."""
    if len(data) < extent.stop - extent.start:
        raise ImageError("the archive ends before this file does: it has changed or been cut off")
    file = (tars.extract if extent.method == tars.METHOD else zips.extract)(extent, data)
    if file is not None:
        return file
    raise ImageError("the archive is damaged here, or has changed: this file fails its checksum")
