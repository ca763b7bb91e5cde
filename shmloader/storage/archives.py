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
from typing import IO, Literal

from ..errors import DamagedFile, DatasetError, describe_start, printable
from . import tars, zips
from .extents import Contents, Extent
from .filesystem import FileSystem

Format = Literal["zip", "tar", "compressed", "zstd", "unknown"]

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


def format_of(file: IO[bytes]) -> Format:
    """Return the format of a seekable file, and rewind it."""
    start = file.read(tarfile.BLOCKSIZE)
    found: Format
    if tars.is_tar(start):  # first, because a tar starts with a name, which may be anything
        found = "tar"
    elif start.startswith(_COMPRESSED):
        found = "compressed"
    elif start.startswith(_ZSTD):
        found = "zstd"
    else:  # a self-extracting zip starts with a program
        found = "zip" if zips.is_zip(start) or zipfile.is_zipfile(file) else "unknown"
    file.seek(0)
    return found


def contents(file: IO[bytes], location: str) -> Contents:
    """Return the index of a zip or an uncompressed tar. `location` is for error messages."""
    found = Contents()
    for _ in entries(file, location, found):
        pass
    return found


def entries(file: IO[bytes], location: str, found: Contents) -> Iterator[tuple[str, Extent]]:
    """Fill `found` from a zip or an uncompressed tar, and yield its files in stored order.

    In a tar, a name may come twice. The caller may read from `file` between two entries.
    """
    if (format := format_of(file)) == "compressed":
        raise DatasetError(
            f"{printable(location)} is compressed as a whole, so its files cannot be read one by "
            f"one. Convert it once: shmloader pack {printable(shlex.quote(location))} OUT.zip"
        )
    with explaining_damage(file, location, format):
        for name, extent in (zips if format == "zip" else tars).entries(file, found):
            found.files[name] = extent
            yield name, extent


def unusable(location: str, name: str, problem: str) -> DatasetError:
    """Return the error for a member that is needed, but cannot be read."""
    return DatasetError(f"In {printable(location)}, {printable(name)} {problem}")


@contextmanager
def opened(filesystem: FileSystem, location: str) -> Iterator[IO[bytes]]:
    """Open an archive. Any error in the block becomes a DatasetError that names the archive."""
    with naming_errors(location), filesystem.open(location) as file:
        yield file


@contextmanager
def naming_errors(location: str) -> Iterator[None]:
    """Turn any error into a DatasetError that names this archive."""
    try:
        yield
    except DatasetError as error:
        if printable(location) in str(error):
            raise
        raise DatasetError(f"Cannot open {printable(location)}: {error}") from None
    except Exception as error:
        raise DatasetError(
            f"Cannot open {printable(location)}: {type(error).__name__}: {error}"
        ) from error


@contextmanager
def explaining_damage(file: IO[bytes], location: str, format: Format) -> Iterator[None]:
    """Turn the errors of the archive libraries into a DatasetError that says what is wrong."""
    try:
        yield
    except _DAMAGE as error:
        if format == "unknown":
            file.seek(0)
            problem = f"is not a folder, a zip or a tar: {describe_start(file.read(32))}"
        elif format == "zstd":
            quoted = printable(shlex.quote(location))
            problem = f"is compressed with zstd. Make a plain tar of it first: zstd -d {quoted}"
        else:
            problem = f"is cut off or damaged ({error})"
        raise DamagedFile(f"{printable(location)} {problem}", location) from None
