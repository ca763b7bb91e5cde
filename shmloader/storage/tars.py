"""Lists the files of a tar, resolves its links, and extracts a file from its bytes."""

from __future__ import annotations

import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from . import tar_headers
from .contents import Contents, Extent, Refuse, clean_name

# The Extent.method of a tar member is negative, and zip's compression methods are not.
METHOD = -2  # the extent has all of the member's headers, and the checksum is their CRC
_RELEASE_1_METHOD = -1  # in old pickles: it has the last header, and the sum of that header's bytes
DANGLING = "is a link to a file that is not in the archive: create it with tar --dereference"

_CHECKSUM = slice(148, 156)
_LARGEST_RECORD = 1 << 20


def is_tar(start: bytes) -> bool:
    """Return whether this block is a tar's header. Those of the oldest format have no mark."""
    try:
        tarfile.TarInfo.frombuf(start, "latin-1", "strict")
    except tarfile.HeaderError:
        return start[257:262] == b"ustar"
    return True


def files(
    archive: tarfile.TarFile, folders: set[str], links: dict[str, str], refuse: Refuse
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield (name, member) for each regular file, in stored order.

    Folders are added to `folders` and links to `links`. Anything else goes to `refuse`.
    """
    for member in _members(archive):
        name = clean_name(member.name)
        if member.isdir():
            folders.add(name)
        elif target := _link_target(member):
            links[name] = target
        elif member.isreg():
            yield name, member
        else:
            refuse(name, "is not a regular file")


def follow_links(links: Mapping[str, str], found: dict[str, Any], refuse: Refuse) -> None:
    """Add each link to `found`, with the entry of its target. Broken links go to `refuse`."""
    for name in links:
        target = name
        for _ in range(40):  # Linux follows at most this many links
            target = links.get(target, target)
        if target in found:
            found[name] = found[target]
        else:
            refuse(name, DANGLING)


def contents(file: IO[bytes]) -> Contents:
    """Return the index of an uncompressed tar."""
    found = Contents({}, set(), {})
    found.files.update(entries(file, found.folders, found.refuse))
    return found


def entries(file: IO[bytes], folders: set[str], refuse: Refuse) -> Iterator[tuple[str, Extent]]:
    """Yield each file of an uncompressed tar in stored order, and then each link to one.

    A name may come twice. The caller may read from `file` between two entries.
    """
    found, links = dict[str, Extent](), dict[str, str]()
    for name, extent in _extents(file, folders, links, refuse):
        found[name] = extent
        yield name, extent
    follow_links(links, found, refuse)
    yield from ((name, found[name]) for name in links if name in found)


def _extents(
    file: IO[bytes], folders: set[str], links: dict[str, str], refuse: Refuse
) -> Iterator[tuple[str, Extent]]:
    # A header's own checksum is the same for "0/1.png" and "1/0.png", and a long name is in a
    # header of its own. So an extent has the CRC of all its headers.
    offset = 0
    while plain := tar_headers.read_plain(file, offset):
        name, is_folder, size, headers = plain
        stop = offset + len(headers) + size
        if is_folder:
            folders.add(clean_name(name))
        else:
            yield clean_name(name), Extent(offset, stop, size, METHOD, size, zlib.crc32(headers))
        offset = stop + -size % tarfile.BLOCKSIZE
    file.seek(offset)  # tarfile takes over at the first unusual member, or at the end marker
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for name, member in files(archive, folders, links, refuse):
            if member.issparse():
                refuse(name, "is a sparse file")
            else:
                start, size = member.offset_data, member.size
                file.seek(member.offset)
                crc = zlib.crc32(file.read(start - member.offset))
                yield name, Extent(member.offset, start + size, size, METHOD, size, crc)


def extract(extent: Extent, data: memoryview) -> memoryview | None:
    """Return a file, given the bytes of its extent, or None if its headers have changed."""
    start = len(data) - extent.size
    if extent.method == _RELEASE_1_METHOD:
        is_same = bytes(data[_CHECKSUM]).strip(b"\0 ").lstrip(b"0") == b"%o" % extent.checksum
    else:
        is_same = zlib.crc32(data[:start]) == extent.checksum
    return data[start:] if is_same else None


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
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("its end marker is missing")
    # A tar is padded to whole records. One above the usual size is a power of two.
    size = archive.fileobj.tell()
    if zeros > max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD)) + tarfile.BLOCKSIZE:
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
