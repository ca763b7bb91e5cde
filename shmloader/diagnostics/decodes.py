"""Counts, for each thread, the files that Pillow decoded in place of the native engine."""

from __future__ import annotations

import threading


class _Count(threading.local):
    """A separate count for each thread."""

    value = 0


_count = _Count()


def note() -> None:
    """Count one fallback to Pillow in this thread."""
    _count.value += 1


def take() -> int:
    """Return this thread's count, and reset it to zero."""
    value, _count.value = _count.value, 0
    return value
