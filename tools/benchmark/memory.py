"""The memory of a whole process tree, with each shared page counted once."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import psutil


class Reading(NamedTuple):
    """In MB."""

    pss: float
    summed_rss: float
    rings: float  # the part of pss that is shared memory; 0 unless asked for


def read(pid: int, *, rings: bool = False) -> Reading:
    pss = rss = shared = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                info = process.memory_full_info()
                pss, rss = pss + info.pss, rss + info.rss
                maps = process.memory_maps() if rings else []
                shared += sum(m.pss for m in maps if m.path.startswith(("/dev/shm/", "/memfd:")))
    return Reading(pss / 1e6, rss / 1e6, shared / 1e6)
