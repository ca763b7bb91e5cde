"""Counts the files that the native engine left to Pillow, for whoever is loading samples."""

from __future__ import annotations

import threading


class _Count(threading.local):
    value = 0


_count = _Count()


def note() -> None:
    _count.value += 1


def take() -> int:
    """How many this thread has noted since it last asked."""
    value, _count.value = _count.value, 0
    return value
