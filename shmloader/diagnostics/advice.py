"""Names the slowest stage of an epoch, and says what would help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import system
from ..stats import Stats
from . import causes
from .profile import Profile
from .usage import Usage

_KEEPS_UP = 0.1  # a loop that waits less than this share of its time is the slowest stage
_STARVED = 0.25  # decoders that wait for reads this much of the time have outrun the storage
_STRAY_BYTES = 1 << 20  # a cold start reads this much of the libraries

_PACK = 'make one file of them with `shmloader pack`, and pass shuffle="blocks"'


def verdict(
    stats: Stats,
    usage: Usage,
    profile: Profile,
    waited: float,
    storage: str | None,
    given: Mapping[str, Any],
) -> tuple[str, str]:
    """Return the bottleneck and the advice.

    `waited` is the seconds that the loop waited after its first batch. `given` is the options as
    the user passed them.
    """
    steady = stats.seconds - (stats.first_batch_seconds or 0)
    if not stats.parameters.get("n_decoders"):
        times = {
            "storage": usage.reading,
            "decode": usage.decoding,
            "consumer": 1e9 * (steady - waited),
        }
        slowest, text = max(times, key=times.__getitem__), "DataLoader overlaps the three stages."
        cause = causes.cause(stats, profile) if slowest == "decode" else None
        return slowest, f"{cause} {text}" if cause else text
    if waited < _KEEPS_UP * steady:
        return "consumer", "The loader keeps up: only a faster training step will help."
    starved = usage.decoders_starved > _STARVED * (usage.decoders_starved + usage.decoding)
    blocked = usage.decoders_blocked > _STARVED * usage.decoding
    # A __getitem__ reads inside the decoder, so there a slow disk blocks the decoder.
    if starved or (blocked and not stats.read_ring and read_from(usage, None) == "disk"):
        return "storage", _storage_advice(
            usage, storage, given, reads_separately=bool(stats.read_ring)
        )
    text = _decode_advice(stats, usage, profile)
    if stats.parameters["backend"] == "thread" and system.has_gil():
        text += ' Threads may also wait for the GIL: try backend="process".'
    return "decode", text


def _decode_advice(stats: Stats, usage: Usage, profile: Profile) -> str:
    lacks_slots = usage.decoders_putting > usage.decoding / 2
    if not lacks_slots and (cause := causes.cause(stats, profile)):
        return cause
    if stats.copies > stats.batches / 2:
        return "Most batches are copies because many are held: keep fewer, or raise batch_slots."
    if lacks_slots:
        return "The decoders often have no free slot to write to: raise batch_slots."
    return causes.too_few_cpus(stats, profile)


def read_from(usage: Usage, storage: str | None) -> str | None:
    """Return where most of the epoch's bytes came from, as `Stats.read_from` gives it."""
    if storage == "URLs":
        return "network" if usage.bytes_read else None
    if usage.disk_bytes > (usage.bytes_read / 4 or _STRAY_BYTES):
        return "disk"
    if not usage.bytes_read:
        return None
    return "page cache" if storage else "page cache or network"


def _storage_advice(
    usage: Usage, storage: str | None, given: Mapping[str, Any], *, reads_separately: bool
) -> str:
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
    if reads_separately and not causes.has_cache(given):
        remedies.append("pass cache= so that later epochs read less")
    remedies.append("use faster storage")
    where = {
        "disk": "which come from the disk, not the page cache",
        "network": "which come from the network",
        "page cache": "which come from the page cache or a FUSE mount, not a local disk",
    }.get(origin or "", "which come from the page cache or a network, not a local disk")
    return f"The decoders wait for reads, {where}. To help: {'; or '.join(remedies)}."
