"""Where the files in a zip or tar lie, and how to get one back from those bytes."""

from __future__ import annotations

import gzip
import lzma
import os
import posixpath
import shlex
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, NamedTuple

import deflate

from ..errors import DatasetError, ImageError, printable

TAR = -1  # beside zip's compression methods
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_ZSTD = b"\x28\xb5\x2f\xfd"
_TAR_CHECKSUM = slice(148, 156)
_UNICODE_NAME = 0x7075  # an extra field
_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field
_LONGEST_ZIP_EXTRAS = 2 * 0xFFFF + _ZIP_HEADER.size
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
DANGLING = "is a link to no file in the archive: make it with tar --dereference"
ZIP_LINK = "is a link: make the zip without --symlinks"
_ENCRYPTED, UTF8_NAME = 0x1, 0x800

# A zip with this comment has no wrapper folder, whatever it looks like. Stored packs have it.
UNWRAPPED = b"shmloader pack 1: the top-level folders are the classes"


class Extent(NamedTuple):
    """Bytes `start` to `stop` of the archive hold a file of `size` bytes."""

    start: int
    stop: int
    size: int
    method: int
    stored_size: int
    checksum: int  # of a zip's file, or of a tar's header


class Contents(NamedTuple):
    """Names are relative, with "/" between their parts."""

    files: dict[str, Extent]
    folders: set[str]
    unusable: dict[str, str]  # with the reason
    unwrapped: bool = False


def contents(file: IO[bytes], place: str) -> Contents:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if not _is_tar(start) and start.startswith(_COMPRESSED):
        raise DatasetError(
            f"{printable(place)} is compressed as a whole, so its files cannot be read one by one. "
            f"Convert it once: shmloader pack {printable(shlex.quote(place))} OUT.zip"
        )
    with explaining_damage(place, start):
        return _zip_contents(file) if is_zip(start) else _tar_contents(file)


def _is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def is_zip(start: bytes) -> bool:
    return start.startswith((b"PK\3\4", b"PK\5\6", b"PK00", b"PK\7\b"))


@contextmanager
def explaining_damage(place: str, start: bytes) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if is_zip(start) or _is_tar(start) or start.startswith(_COMPRESSED):
            problem = f"is cut off or damaged ({error})"
        elif start.startswith(_ZSTD):
            quoted = printable(shlex.quote(place))
            problem = f"is compressed with zstd. Make a plain tar of it first: zstd -d {quoted}"
        else:
            problem = "is not a folder, a zip or a tar"
        raise DatasetError(f"{printable(place)} {problem}") from None


def clean_name(name: str) -> str:
    """As extracting leaves it, with no leading "/", "./" or "../"."""
    return posixpath.normpath("/" + name).lstrip("/")


def zip_name(member: zipfile.ZipInfo) -> str:
    name = member.orig_filename.partition("\0")[0]
    if not member.flag_bits & UTF8_NAME:
        # zipfile takes unmarked names for DOS's, but Unix and macOS store their own bytes.
        stored = name.encode("cp437")
        name = _unicode_name(member.extra, stored) or (
            os.fsdecode(stored) if member.create_system else name
        )
    # PowerShell writes backslashes. Beside slashes, they are halves of Japanese characters.
    windows = member.create_system == 0 and "/" not in name
    return clean_name(name.replace("\\", "/") if windows else name)


def _unicode_name(extra: bytes, stored: bytes) -> str | None:
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_NAME and field[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return field[5:].decode()
    return None


def is_zip_folder(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def zip_problem(member: zipfile.ZipInfo) -> str | None:
    if member.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if stat.S_ISLNK(member.external_attr >> 16):
        return ZIP_LINK
    return None


def _zip_contents(file: IO[bytes]) -> Contents:
    with zipfile.ZipFile(file) as archive:
        found = Contents({}, set(), {}, archive.comment == UNWRAPPED)
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        ends = [*(member.header_offset for member in members), archive.start_dir][1:]
    for member, end in zip(members, ends, strict=True):
        name, start, method = zip_name(member), member.header_offset, member.compress_type
        if is_zip_folder(member):
            found.folders.add(name)
        elif problem := zip_problem(member):
            found.unusable[name] = problem
        elif method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            found.unusable[name] = "is neither stored nor deflated: convert it with shmloader pack"
        elif not 0 <= start < end:
            raise zipfile.BadZipFile("its files overlap")
        else:
            # Only the file's own header knows where its data starts.
            stop = min(end, start + _LONGEST_ZIP_EXTRAS + member.compress_size)
            found.files[name] = Extent(
                start, stop, member.file_size, method, member.compress_size, member.CRC
            )
    return found


def _tar_contents(file: IO[bytes]) -> Contents:
    found = Contents({}, set(), {})
    links = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in tar_members(archive):
            name = clean_name(member.name)
            if member.isdir():
                found.folders.add(name)
            elif target := link_target(member):
                links[name] = target
            elif member.isreg() and not member.issparse():
                start, size = member.offset_data, member.size
                header = start - tarfile.BLOCKSIZE
                found.files[name] = Extent(header, start + size, size, TAR, size, member.chksum)
            else:
                found.unusable[name] = "is a sparse or special file"
    for name in links:
        if extent := found.files.get(final_target(name, links)):
            found.files[name] = extent
        else:
            found.unusable[name] = DANGLING
    return found


def tar_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """tarfile ends in silence at a missing or damaged header. This raises."""
    while member := archive.next():
        if member.type == b"D":  # tarfile takes the times in such headers for folders
            raise tarfile.ReadError("or it is an incremental backup, which cannot be read")
        yield member
        archive.members.clear()  # type: ignore[attr-defined]
    assert archive.fileobj
    # It has read one block past the last file. At a proper end, zeros follow.
    zeros = 0
    while padding := archive.fileobj.read(1 << 16):
        if padding.strip(b"\0"):
            raise tarfile.ReadError("data follows the last file that can be read")
        zeros += len(padding)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("its end marker is missing")


def link_target(member: tarfile.TarInfo) -> str | None:
    if member.issym():
        return posixpath.normpath(
            posixpath.join(posixpath.dirname(clean_name(member.name)), member.linkname)
        )
    return clean_name(member.linkname) if member.islnk() else None


def final_target(name: str, links: Mapping[str, str]) -> str:
    for _ in range(40):  # as many as Linux follows
        name = links.get(name, name)
    return name


def extract(extent: Extent, data: memoryview) -> memoryview:
    """The file, from the bytes of its extent."""
    if len(data) < extent.stop - extent.start:
        raise ImageError("the archive ends before this file does: it has changed or been cut off")
    try:
        if extent.method == TAR:
            if int(bytes(data[_TAR_CHECKSUM]).strip(b"\0 "), 8) != extent.checksum:
                raise ValueError
            return data[tarfile.BLOCKSIZE :]
        signature, *lengths = _ZIP_HEADER.unpack_from(data)
        data = data[_ZIP_HEADER.size + sum(lengths) :][: extent.stored_size]
        if extent.method == zipfile.ZIP_DEFLATED and extent.size:
            data = memoryview(deflate.deflate_decompress(data, extent.size))
        if signature == b"PK\3\4" and deflate.crc32(data[: extent.size]) == extent.checksum:
            return data[: extent.size]
    except (ValueError, struct.error, deflate.DeflateError):
        pass
    raise ImageError("the archive is damaged here, or has changed: this file fails its checksum")
