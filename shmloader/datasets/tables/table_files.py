"""Notices when a file of a table has changed."""

from __future__ import annotations

import functools
import os
from contextlib import closing
from typing import NamedTuple

from ...errors import DatasetError, printable
from ...storage.filesystem import FileSystem, is_url


class Listing(NamedTuple):
    """The columns with which a file was listed, and the digest of the result."""

    image: str
    labels: tuple[str, ...]
    digest: int


class TableFile(NamedTuple):
    """A file as it was when it was listed."""

    location: str
    version: str | None  # for the cache's keys
    stamp: object  # unlike the version, it always exists, and survives a chmod or a copy
    node: tuple[int, int] | None = None  # of a local file: its inode, and its time of change
    listing: Listing | None = None

    @classmethod
    def at(cls, location: str, filesystem: FileSystem) -> TableFile:
        return cls(location, filesystem.version(location), *_stamps(location, filesystem, False))

    def check(self, filesystem: FileSystem, *, may_reuse: bool = False) -> None:
        """Raise if the file has changed. Call it after reading, so that no change is missed."""
        stamp, node = _stamps(self.location, filesystem, may_reuse)
        has_changed = stamp != self.stamp and self.stamp is not None
        if not has_changed and self.node and node and node != self.node:
            # A chmod or a copy looks just like a new file with the same size and time.
            if self.listing:
                has_changed = not _lists_alike(self.location, node, self.listing)
            else:
                has_changed = node[0] != self.node[0]
        if has_changed:
            raise DatasetError(
                f"{printable(self.location)} has changed since it was listed, so its rows may "
                "have moved. Make a new ImageTable."
            )


def _stamps(
    location: str, filesystem: FileSystem, may_reuse: bool
) -> tuple[object, tuple[int, int] | None]:
    if is_url(location):
        return filesystem.stamp(location, may_reuse=may_reuse).text, None
    status = os.stat(location)
    return (status.st_size, status.st_mtime_ns), (status.st_ino, status.st_ctime_ns)


@functools.lru_cache(1 << 16)
def _lists_alike(location: str, node: tuple[int, int], listing: Listing) -> bool:
    """Return whether a local file still has its rows in the same places, with the same labels."""
    from .listing import Lister  # it imports pyarrow

    with closing(Lister(FileSystem(None), listing.image, listing.labels, None)) as lister:
        return lister.list_file(location, None)[1] == listing.digest
