"""Lists the files of a tar, resolves its links, and extracts a file from its bytes."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from .contents import Contents, Extent, Refuse, clean_name

METHOD = -1  # the Extent.method of a tar member; zip's compression methods are not negative
DANGLING = "is a link to a file that is not in the archive: create it with tar --dereference"

_CHECKSUM = slice(148, 156)


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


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
    found, links = Contents({}, set(), {}), dict[str, str]()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for name, member in files(archive, found.folders, links, found.refuse):
            if member.issparse():
                found.refuse(name, "is a sparse file")
            else:
                start, size = member.offset_data, member.size
                header = start - tarfile.BLOCKSIZE
                found.files[name] = Extent(header, start + size, size, METHOD, size, member.chksum)
    follow_links(links, found.files, found.refuse)
    return found


def extract(extent: Extent, data: memoryview) -> memoryview | None:
    """Return a file, given the bytes of its extent, or None if its header is damaged."""
    try:
        checksum = int(bytes(data[_CHECKSUM]).strip(b"\0 "), 8)
    except ValueError:
        return None
    return data[tarfile.BLOCKSIZE :] if checksum == extent.checksum else None


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield each member. Raises ReadError at a missing or damaged header, which tarfile ignores."""
    while member := archive.next():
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


def _link_target(member: tarfile.TarInfo) -> str | None:
    """Return the name that a symbolic or hard link points to, or None for any other member."""
    if member.issym():
        return posixpath.normpath(
            posixpath.join(posixpath.dirname(clean_name(member.name)), member.linkname)
        )
    return clean_name(member.linkname) if member.islnk() else None
