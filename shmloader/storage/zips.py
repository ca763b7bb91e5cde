"""Lists the files of a zip, and decodes their names."""

from __future__ import annotations

import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from ..errors import printable
from .extents import ZIP_DEFLATED, ZIP_HEADER, ZIP_STORED, Contents, Extent, clean_name

LINK = "is a link: make the zip without --symlinks"
# This comment marks a zip that has no wrapper folder. Existing packs contain it, so keep the text.
UNWRAPPED = b"shmloader pack 1: the top-level folders are the classes"

_ENCRYPTED, UTF8_NAME = 0x1, 0x800
_UNICODE_NAME = 0x7075  # the ID of the extra field that holds a UTF-8 name
_UNIX = 3  # as the system that created a member
_READABLE_METHODS = {
    getattr(zipfile, f"ZIP_{name}", None)  # Zstandard needs Python 3.14
    for name in ("STORED", "DEFLATED", "BZIP2", "LZMA", "ZSTANDARD")
}
_METHOD_NAMES = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_LONGEST_HEADER = 2 * 0xFFFF + ZIP_HEADER.size


def is_zip(start: bytes) -> bool:
    return start.startswith((b"PK\3\4", b"PK\5\6", b"PK00", b"PK\7\b"))


def files(archive: zipfile.ZipFile, found: Contents) -> Iterator[tuple[str, zipfile.ZipInfo, int]]:
    """Yield (name, member, offset of the next record) for each file, in stored order.

    All else is noted in `found`, where links and files that Python cannot read are unusable.
    """
    found.is_unwrapped = archive.comment == UNWRAPPED
    found.guessed = _guessed_folders(archive)
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    ends = [*(member.header_offset for member in members), archive.start_dir][1:]
    # The zipfile of Python 3.14.7 marks file names as UTF-8, but writes folder names in cp437.
    dos_on_unix = not found.is_unwrapped and all(
        _is_folder(member) or member.flag_bits & UTF8_NAME or member.orig_filename.isascii()
        for member in members
    )
    for member, end in zip(members, ends, strict=True):
        name = _name(member, dos_on_unix=dos_on_unix)
        if _is_folder(member):
            found.folders.add(name)
        elif member.flag_bits & _ENCRYPTED:
            found.unusable[name] = "is encrypted"
        elif stat.S_ISLNK(member.external_attr >> 16):
            found.unusable[name] = LINK
        elif (method := member.compress_type) not in _READABLE_METHODS:
            found.unusable[name] = (
                f"is compressed with {_METHOD_NAMES.get(method, f'method {method}')}, which Python "
                "cannot read: extract the zip with 7-Zip (7z x), and use or pack the folder"
            )
        else:
            yield name, member, end


def entries(file: IO[bytes], found: Contents) -> Iterator[tuple[str, Extent]]:
    """Yield the files of a zip in stored order. Of several with one name, the last counts."""
    extents = {}
    with zipfile.ZipFile(file) as archive:
        for name, member, end in files(archive, found):
            start, method = member.header_offset, member.compress_type
            if method not in (ZIP_STORED, ZIP_DEFLATED):
                found.unusable[name] = (
                    "is neither stored nor deflated: convert it with shmloader pack"
                )
            elif not 0 <= start < end:
                raise zipfile.BadZipFile("its files overlap")
            else:
                # Only the local header says where the data starts, so allow for the longest one.
                stop = min(end, start + _LONGEST_HEADER + member.compress_size)
                extents[name] = Extent(
                    start, stop, member.file_size, method, member.compress_size, member.CRC
                )
    yield from extents.items()


def _guessed_folders(archive: zipfile.ZipFile) -> set[str]:
    """Return the names of the folders that Windows wrote in a code page, without saying which."""
    found = set[str]()
    for member in archive.infolist():
        name = member.orig_filename
        if name.isascii() or member.flag_bits & UTF8_NAME or member.create_system == _UNIX:
            continue
        stored = name.encode("cp437")
        if not _unicode_name(member.extra, stored) and not (
            member.create_system and _is_utf8(stored)
        ):
            found.update(_name(member, dos_on_unix=False).split("/")[:-1])
    return {name for name in found if not name.isascii()}


def encoding_warning(location: str, folder: str) -> str:
    """Return the warning for a zip in which the name of a class may be decoded wrongly."""
    return (
        f"{printable(location)} does not say which encoding its names have. If the folder name "
        f'"{printable(folder)}" looks wrong, the labels may be in another order than those of the '
        "original folder. In that case, extract the zip with its code page (such as gbk, cp932, "
        "cp866 or utf-8), and use the folder. With Python 3.11 or later: "
        "python -m zipfile --metadata-encoding gbk -e ARCHIVE.zip FOLDER"
    )


def _is_folder(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def _name(member: zipfile.ZipInfo, *, dos_on_unix: bool) -> str:
    """Return a member's name, decoded in the way that the program that wrote it intended."""
    name = member.orig_filename.partition("\0")[0]
    if not member.flag_bits & UTF8_NAME:
        # zipfile decodes unmarked names as cp437 (DOS), but Unix and macOS store raw bytes.
        stored = name.encode("cp437")
        is_dos = not member.create_system or (dos_on_unix and not _is_utf8(stored))
        name = _unicode_name(member.extra, stored) or (name if is_dos else os.fsdecode(stored))
    # PowerShell separates folders with backslashes. In a name that also has slashes, a backslash
    # is the second byte of a Japanese character.
    windows = member.create_system == 0 and "/" not in name
    return clean_name(name.replace("\\", "/") if windows else name)


def _is_utf8(stored: bytes) -> bool:
    return stored.decode(errors="ignore").encode() == stored


def _unicode_name(extra: bytes, stored: bytes) -> str | None:
    """Return the UTF-8 name in the extra fields, if there is one that matches `stored`."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_NAME and field[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return field[5:].decode()
    return None
