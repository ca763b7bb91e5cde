"""The files in a tar: their links, where they lie, and how to get one back from those bytes."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from .contents import Contents, Extent, Refuse, clean_name

METHOD = -1  # in an Extent, beside zip's compression methods
DANGLING = "is a link to no file in the archive: make it with tar --dereference"

_CHECKSUM = slice(148, 156)


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def files(
    archive: tarfile.TarFile, folders: set[str], links: dict[str, str]
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each file as it lies, special ones too, with its name. Fills `folders` and `links`."""
    for member in _members(archive):
        name = clean_name(member.name)
        if member.isdir():
            folders.add(name)
        elif target := _link_target(member):
            links[name] = target
        else:
            yield name, member


def follow_links(links: Mapping[str, str], found: dict[str, Any], refuse: Refuse) -> None:
    """Give each link the entry in `found` of the file that it leads to."""
    for name in links:
        target = name
        for _ in range(40):  # as many as Linux follows
            target = links.get(target, target)
        if target in found:
            found[name] = found[target]
        else:
            refuse(name, DANGLING)


def contents(file: IO[bytes]) -> Contents:
    found, links = Contents({}, set(), {}), dict[str, str]()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for name, member in files(archive, found.folders, links):
            if member.isreg() and not member.issparse():
                start, size = member.offset_data, member.size
                header = start - tarfile.BLOCKSIZE
                found.files[name] = Extent(header, start + size, size, METHOD, size, member.chksum)
            else:
                found.refuse(name, "is a sparse or special file")
    follow_links(links, found.files, found.refuse)
    return found


def extract(extent: Extent, data: memoryview) -> memoryview | None:
    """None if its header is damaged."""
    try:
        checksum = int(bytes(data[_CHECKSUM]).strip(b"\0 "), 8)
    except ValueError:
        return None
    return data[tarfile.BLOCKSIZE :] if checksum == extent.checksum else None


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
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


def _link_target(member: tarfile.TarInfo) -> str | None:
    if member.issym():
        return posixpath.normpath(
            posixpath.join(posixpath.dirname(clean_name(member.name)), member.linkname)
        )
    return clean_name(member.linkname) if member.islnk() else None
