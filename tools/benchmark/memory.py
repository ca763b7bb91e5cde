"""The memory of a whole process tree, with each shared page counted once."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_SHARED = "/dev/shm/", "/memfd:"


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
                shared += sum(m.pss for m in maps if m.path.startswith(_SHARED))
    return Reading(pss / 1e6, rss / 1e6, shared / 1e6)


def total(pid: int, field: str) -> float:
    """One field of a process's smaps, summed over its mappings, in MB."""
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) * 1024 / 1e6


def unmapped(pid: int) -> float:
    """The MB of shared memory that the tree holds open but has not mapped, which PSS misses.

    The batches that wait in PyTorch's queue are such memory, and so are a ring's untouched pages.
    """
    sizes, mapped = {}, 0.0
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        mapped += total(process.pid, "Pss_Shmem")
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # it was closed meanwhile
                if str(link.readlink()).startswith(_SHARED):
                    status = link.stat()
                    sizes[status.st_dev, status.st_ino] = 512 * status.st_blocks / 1e6
    return max(0.0, sum(sizes.values()) - mapped)
