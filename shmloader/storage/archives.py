"""Tells a zip from a tar, hands it to its format's module, and says what is wrong with it."""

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
from .tars import is_tar
from .zips import is_zip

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


def contents(file: IO[bytes], place: str) -> Contents:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if not is_tar(start) and start.startswith(_COMPRESSED):
        raise DatasetError(
            f"{printable(place)} is compressed as a whole, so its files cannot be read one by one. "
            f"Convert it once: shmloader pack {printable(shlex.quote(place))} OUT.zip"
        )
    with explaining_damage(place, start):
        return zips.contents(file) if is_zip(start) else tars.contents(file)


@contextmanager
def explaining_damage(place: str, start: bytes) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if is_zip(start) or is_tar(start) or start.startswith(_COMPRESSED):
            problem = f"is cut off or damaged ({error})"
        elif start.startswith(_ZSTD):
            quoted = printable(shlex.quote(place))
            problem = f"is compressed with zstd. Make a plain tar of it first: zstd -d {quoted}"
        else:
            problem = "is not a folder, a zip or a tar"
        raise DatasetError(f"{printable(place)} {problem}") from None


def extract(extent: Extent, data: memoryview) -> memoryview:
    """The file, from the bytes of its extent."""
    if len(data) < extent.stop - extent.start:
        raise ImageError("the archive ends before this file does: it has changed or been cut off")
    file = (tars.extract if extent.method == tars.METHOD else zips.extract)(extent, data)
    if file is not None:
        return file
    raise ImageError("the archive is damaged here, or has changed: this file fails its checksum")
