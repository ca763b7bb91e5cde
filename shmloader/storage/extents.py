"""Says where a file lies inside a larger one, and gets the file from the bytes at that place."""

from __future__ import annotations

import posixpath
import struct
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import deflate

from .. import migrations
from ..errors import ImageError

# The codecs. Those of a zip are its compression methods, and all others are negative.
ZIP_STORED, ZIP_DEFLATED = 0, 8
TAR = -2  # the extent has all of the member's headers, and the checksum is their CRC
RAW = -3  # the extent is the file, and there is no checksum

ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field


class Extent(NamedTuple):
    """Where a file is stored: bytes `start` to `stop` of a container hold its headers and data."""

    start: int
    stop: int
    size: int
    codec: int
    stored_size: int
    checksum: int


@dataclass
class Contents:
    """What has been found in an archive. Names are relative, with "/" as the separator."""

    files: dict[str, Extent] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)  # the target of each
    unusable: dict[str, str] = field(default_factory=dict)  # the reason for each name
    is_unwrapped: bool = False  # True if the top-level folders are known to be the classes
    guessed: set[str] = field(default_factory=set)  # the folder names whose encoding is not known


def clean_name(name: str) -> str:
    """Return the name that extracting would give, without a leading "/", "./" or "../"."""
    return posixpath.normpath("/" + name).lstrip("/")


def extract(extent: Extent, data: memoryview) -> memoryview:
    """Return a file, given the bytes of its extent. Raises ImageError if they are damaged."""
    if len(data) < extent.stop - extent.start:
        raise ImageError("the archive ends before this file does: it has changed or been cut off")
    if extent.codec == RAW:
        return data
    file = _from_tar(extent, data) if extent.codec < 0 else _from_zip(extent, data)
    if file is not None:
        return file
    raise ImageError("the archive is damaged here, or has changed: this file fails its checksum")


def _from_tar(extent: Extent, data: memoryview) -> memoryview | None:
    start = len(data) - extent.size
    checksum = zlib.crc32 if extent.codec == TAR else migrations.tar_checksum
    return data[start:] if checksum(data[:start]) == extent.checksum else None


def _from_zip(extent: Extent, data: memoryview) -> memoryview | None:
    try:
        signature, *lengths = ZIP_HEADER.unpack_from(data)
        data = data[ZIP_HEADER.size + sum(lengths) :][: extent.stored_size]
        if extent.codec == ZIP_DEFLATED and extent.size:
            data = memoryview(deflate.deflate_decompress(data, extent.size))
    except (ValueError, struct.error, deflate.DeflateError):
        return None
    data = data[: extent.size]
    return data if signature == b"PK\3\4" and deflate.crc32(data) == extent.checksum else None
