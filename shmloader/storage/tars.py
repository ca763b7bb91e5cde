"""Lists the files of a tar, and resolves its links."""

from __future__ import annotations

import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple, TypeVar

from .extents import TAR, Contents, Extent, clean_name

Entry = TypeVar("Entry")

DANGLING = "is a link to a file that is not in the archive: create it with tar --dereference"

_LARGEST_RECORD = 1 << 20
_BLOCK = 512
_FILE, _FOLDER, _PAX, _LONG_NAME = b"05xL"
_USUAL_HEADERS = 3 * _BLOCK  # a PAX header, one block of its records, and the member's own header
_MOST_EXTRA = 1 << 16  # bytes of PAX records, or of a long name
_ADLER_MODULUS = 65521


class _PlainMember(NamedTuple):
    name: str
    is_folder: bool
    size: int
    headers: bytes


def is_tar(start: bytes) -> bool:
    """Return whether this block is a tar's header. Those of the oldest format have no mark."""
    try:
        tarfile.TarInfo.frombuf(start, "latin-1", "strict")
    except tarfile.HeaderError:
        return start[257:262] == b"ustar"
    return True


def files(archive: tarfile.TarFile, found: Contents) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield (name, member) for each regular file, in stored order. Note all others in `found`."""
    for member in _members(archive):
        name = clean_name(member.name)
        if member.isdir():
            found.folders.add(name)
        elif target := _link_target(member):
            found.links[name] = target
        elif member.isreg():
            yield name, member
        else:
            found.unusable[name] = "is not a regular file"


def follow_links(found: Contents, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Return the entry of each link's target. A broken link is noted as unusable."""
    followed = {}
    for name in found.links:
        target = name
        for _ in range(40):  # Linux follows at most this many links
            target = found.links.get(target, target)
        if target in entries:
            followed[name] = entries[target]
        else:
            found.unusable[name] = DANGLING
    return followed


def entries(file: IO[bytes], found: Contents) -> Iterator[tuple[str, Extent]]:
    """Yield each file of an uncompressed tar in stored order, and then each link to one.

    The caller must add each file to `found.files`, where the targets of links are looked up.
    """
    # A header's own checksum is the same for "0/1.png" and "1/0.png", and a long name is in a
    # header of its own. So an extent has the CRC of all its headers.
    offset = 0
    while plain := _read_plain(file, offset):
        name, is_folder, size, headers = plain
        stop = offset + len(headers) + size
        if is_folder:
            found.folders.add(clean_name(name))
        else:
            yield clean_name(name), Extent(offset, stop, size, TAR, size, zlib.crc32(headers))
        offset = stop + -size % _BLOCK
    file.seek(offset)  # tarfile takes over at the first unusual member, or at the end marker
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for name, member in files(archive, found):
            if member.issparse():
                found.unusable[name] = "is a sparse file"
            else:
                start, size = member.offset_data, member.size
                file.seek(member.offset)
                crc = zlib.crc32(file.read(start - member.offset))
                yield name, Extent(member.offset, start + size, size, TAR, size, crc)
    yield from follow_links(found, found.files).items()


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield each member. Raises ReadError at a missing or damaged header, which tarfile ignores."""
    is_empty = not vars(archive)["firstmember"]  # then `next` fails in Python 3.10
    while not is_empty and (member := archive.next()):
        if member.type == b"D":  # tarfile misreads the times in these headers as folder names
            raise tarfile.ReadError("or it is an incremental backup, which cannot be read")
        yield member
        archive.members.clear()  # type: ignore[attr-defined]
    assert archive.fileobj
    # tarfile has read one block past the last file. In a complete tar, only zeros follow.
    zeros = 0
    while padding := archive.fileobj.read(1 << 16):
        if padding.strip(b"\0"):
            raise tarfile.ReadError("data follows the last file that can be read")
        zeros += len(padding)
    if zeros < _BLOCK:
        raise tarfile.ReadError("its end marker is missing")
    # A tar is padded to whole records. One above the usual size is a power of two.
    size = archive.fileobj.tell()
    if zeros > max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD)) + _BLOCK:
        raise tarfile.ReadError(
            f"its last {zeros:,} bytes are zero-filled, as when a download has stopped"
        )


def _link_target(member: tarfile.TarInfo) -> str | None:
    """Return the name that a symbolic or hard link points to, or None for any other member."""
    if member.issym():
        return posixpath.normpath(
            posixpath.join(posixpath.dirname(clean_name(member.name)), member.linkname)
        )
    return clean_name(member.linkname) if member.islnk() else None


def _read_plain(file: IO[bytes], offset: int) -> _PlainMember | None:
    """Read the headers of the ordinary file or folder at `offset`, much faster than tarfile.

    Returns None for anything else, such as a link, a damaged header or the end marker.
    """
    file.seek(offset)
    data = file.read(_USUAL_HEADERS)
    try:
        header, end, name = data[:_BLOCK], _BLOCK, None
        size = _checked_size(header)
        if (kind := header[156]) in (_PAX, _LONG_NAME) and size <= _MOST_EXTRA:
            end = 2 * _BLOCK + size + -size % _BLOCK
            if end > len(data):
                data += file.read(end - len(data))
            extra, header = data[_BLOCK : _BLOCK + size], data[end - _BLOCK : end]
            name = _pax_path(extra) if kind == _PAX else _text(extra)
            size, kind = _checked_size(header), header[156]
    except ValueError:
        return None
    if kind not in (_FILE, _FOLDER):
        return None
    if name is None:
        name = _text(header[:100])
        if header[345]:
            name = f"{_text(header[345:500])}/{name}"
    return _PlainMember(name, kind == _FOLDER, size if kind == _FILE else 0, data[:end])


def _checked_size(header: bytes) -> int:
    """Return the size that a header gives. Raises ValueError if the header is not sound."""
    # The checksum is the sum of the bytes, with spaces in its own place. Half of Adler-32 is
    # one more than the sum, and is much faster to compute.
    total = zlib.adler32(header[:148] + b"        " + header[156:]) & 0xFFFF
    checksum, size = int(header[148:156].rstrip(b"\0 "), 8), int(header[124:136].rstrip(b"\0 "), 8)
    if len(header) < _BLOCK or size < 0 or total != (checksum + 1) % _ADLER_MODULUS:
        raise ValueError
    return size


def _pax_path(records: bytes) -> str | None:
    """Return the path in PAX records, if any. Raises ValueError if they change the data's place."""
    path = None
    while records:  # each is "LENGTH KEY=VALUE\n"
        digits, _, rest = records.partition(b" ")
        key, equals, value = rest[: int(digits) - len(digits) - 2].partition(b"=")
        if not equals or int(digits) < 5 or key.startswith((b"size", b"hdrcharset", b"GNU.")):
            raise ValueError
        if key == b"path":
            path = value.decode()
        records = records[int(digits) :]
    return path


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
