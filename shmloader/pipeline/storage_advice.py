"""Where an epoch's bytes came from, and what would bring them sooner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .messages import Usage

_STRAY_BYTES = 1 << 20  # a cold start reads this much of the libraries

_PACK = 'make one file of them with `shmloader pack`, and pass shuffle="blocks"'


def read_from(usage: Usage, storage: str | None) -> str | None:
    if storage == "URLs":
        return "network" if usage.bytes_read else None
    if usage.disk_bytes > (usage.bytes_read / 4 or _STRAY_BYTES):
        return "disk"
    if not usage.bytes_read:
        return None
    return "page cache" if storage else "page cache or network"


def advice(usage: Usage, storage: str | None, given: Mapping[str, Any], *, splits: bool) -> str:
    origin = read_from(usage, storage)
    if not usage.bytes_read and origin == "disk":
        return (
            "__getitem__ waits for reads from the disk: pass path_of= to have its files read ahead."
        )
    remedies = []
    if given["read_slots"] and usage.readers_putting > usage.reading:
        remedies.append("raise read_slots or leave it at None")
    elif given["n_readers"]:
        remedies.append("raise n_readers or leave it at None")
    if origin == "disk" and given["shuffle"] is True:
        if storage == "files":
            remedies.append(_PACK)
        else:
            remedies.append('pass shuffle="blocks" if the classes are mixed, as in a pack')
    if splits and not given["cache"]:
        remedies.append("pass cache= so that later epochs read less")
    remedies.append("use faster storage")
    where = {
        "disk": "which come from the disk, not the page cache",
        "network": "which come from the network",
        "page cache": "which come from the page cache or a FUSE mount, not a local disk",
    }.get(origin or "", "which come from the page cache or a network, not a local disk")
    return f"The decoders wait for reads, {where}. To help: {'; or '.join(remedies)}."
