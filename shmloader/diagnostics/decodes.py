"""Counts, for each thread, which engine decoded the images."""

from __future__ import annotations

import threading
from typing import NamedTuple


class Decodes(NamedTuple):
    """The counts for some work."""

    native: int
    pillow: int
    full: list[str]  # for each JPEG that had to be decoded whole, the call that needed it


class _Counts(threading.local):
    native = pillow = 0
    is_cached = False

    def __init__(self) -> None:
        self.full: list[str] = []


_counts = _Counts()


def note_cached() -> None:
    """Leave the file that is being loaded out of the counts, because a cache had its pixels."""
    _counts.is_cached = True


def note_native(files: int = 1) -> None:
    _counts.native += 0 if _counts.is_cached else files
    _counts.is_cached = False


def note_pillow() -> None:
    """Count a file that the native engine left to Pillow, or to another library."""
    _counts.pillow += not _counts.is_cached
    _counts.is_cached = False


def note_declined() -> None:
    """Count for Pillow a file that was counted as native, but has turned out to be damaged."""
    _counts.native = max(0, _counts.native - 1)
    note_pillow()


def note_full(call: str) -> None:
    _counts.full.append(call)


def take() -> Decodes:
    """Return this thread's counts, and reset them."""
    taken = Decodes(_counts.native, _counts.pillow, _counts.full)
    _counts.native, _counts.pillow, _counts.full, _counts.is_cached = 0, 0, [], False
    return taken
