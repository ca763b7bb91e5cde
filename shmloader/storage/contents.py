"""What an archive holds and where, whatever its format."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import NamedTuple

Refuse = Callable[[str, str], None]  # is told a name, and why that cannot be used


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

    def refuse(self, name: str, problem: str) -> None:
        self.unusable[name] = problem


def clean_name(name: str) -> str:
    """As extracting leaves it, with no leading "/", "./" or "../"."""
    return posixpath.normpath("/" + name).lstrip("/")
