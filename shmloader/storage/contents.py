"""The index of an archive, in a form that zips and tars share."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import NamedTuple

Refuse = Callable[[str, str], None]  # receives a file's name, and the reason that it is unusable


class Extent(NamedTuple):
    """Where a file is stored: bytes `start` to `stop` of the archive hold its headers and data."""

    start: int
    stop: int
    size: int
    method: int  # a zip compression method, or a negative number in a tar
    stored_size: int
    checksum: int  # of a zip's file, or of the headers of a tar's file


class Contents(NamedTuple):
    """The files and folders of an archive. Names are relative, with "/" as the separator."""

    files: dict[str, Extent]
    folders: set[str]
    unusable: dict[str, str]  # the reason for each name
    unwrapped: bool = False  # True if the top-level folders are known to be the classes
    guessed: frozenset[str] = frozenset()  # the folder names whose encoding is not known

    def refuse(self, name: str, problem: str) -> None:
        self.unusable[name] = problem


def clean_name(name: str) -> str:
    """Return the name that extracting would give, without a leading "/", "./" or "../"."""
    return posixpath.normpath("/" + name).lstrip("/")
