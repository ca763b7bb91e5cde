"""Names the slowest stage of an epoch, and says what would help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import system
from ..imaging import engines
from ..stats import Stats
from .profile import Profile
from .timing import OTHER, PLAN
from .usage import Usage

_KEEPS_UP = 0.1  # a loop that waits less than this share of its time is the slowest stage
_STARVED = 0.25  # decoders that wait for reads this much of the time have outrun the storage
_STRAY_BYTES = 1 << 20  # a cold start reads this much of the libraries

_PACK = 'make one file of them with `shmloader pack`, and pass shuffle="blocks"'
_SWEPT = (
    "The files were not in the page cache, so they were read in the order in which they lie. Later "
    "epochs will be faster."
)

_MOST = 0.5  # of the CPU time
_NOTICEABLE = 0.5  # milliseconds for each image; a step that only adds to the plan takes far less
_SLOW_PLAN = 5.0  # milliseconds; that is several times what a usual crop and resize take
_NATIVE_FORMATS = {"JPEG", "PNG"}


class Wording(NamedTuple):
    """The words for the remedies, which depend on how the user runs the loader."""

    workers: str
    worker_option: str
    cache: str
    where: str  # our other options are passed there
    without_workers: str  # it may name the `cause` of slow decoding


FOR_LOADERS = Wording(
    workers="decoders",
    worker_option="n_decoders (num_workers in the drop-in)",
    cache="cache=",
    where="",
    without_workers="{cause} DataLoader overlaps the three stages.",
)
FOR_SCRIPTS = Wording(
    workers="workers",
    worker_option="num_workers",
    cache="--cache 8GB (cache= in Python)",
    where=" in shmloader.torch.install()",
    without_workers="Set num_workers above 0, so that batches load while the loop trains.",
)


def verdict(
    stats: Stats,
    usage: Usage,
    profile: Profile,
    waited: float,
    storage: str | None,
    given: Mapping[str, Any],
    wording: Wording = FOR_LOADERS,
) -> tuple[str, str]:
    """Return the bottleneck and the advice.

    `waited` is the seconds that the loop waited after its first batch. `given` is the options as
    the user passed them.
    """
    if stats.sweep_seconds > _STARVED * stats.seconds:
        return "storage", _SWEPT
    steady = stats.seconds - (stats.first_batch_seconds or 0)
    if waited < _KEEPS_UP * steady:
        return "consumer", _advice_if_keeping_up(stats)
    if stats.paths_learnt is False and usage.decoders_blocked > _STARVED * usage.decoding:
        return "storage", path_of_advice(wording)
    if not stats.parameters.get("n_decoders"):
        times = {
            "storage": usage.reading,
            "decode": usage.decoding,
            "consumer": 1e9 * (steady - waited),
        }
        slowest = max(times, key=times.__getitem__)
        cause = _cause(stats, profile, wording) if slowest == "decode" else None
        return slowest, wording.without_workers.format(cause=cause or "").lstrip()
    starved = usage.decoders_starved > _STARVED * (usage.decoders_starved + usage.decoding)
    blocked = usage.decoders_blocked > _STARVED * usage.decoding
    # A __getitem__ reads inside the decoder, so there a slow disk blocks the decoder.
    is_from_disk = not stats.read_ring and read_from(usage, None) == "disk"
    if blocked and is_from_disk and not (usage.bytes_read or stats.paths_learnt):
        return "storage", path_of_advice(wording)
    if starved or (blocked and (is_from_disk or (stats.paths_learnt and usage.bytes_read))):
        return "storage", _storage_advice(
            usage, storage, given, wording, reads_separately=bool(stats.read_ring)
        )
    text = _decode_advice(stats, usage, profile, wording)
    if stats.parameters["backend"] == "thread" and system.has_gil():
        text += ' Threads may also wait for the GIL: try backend="process".'
    return "decode", text


def _advice_if_keeping_up(stats: Stats) -> str:
    restarts = stats.decoders.workers and not stats.parameters.get("persistent_workers")
    if restarts and (stats.first_batch_seconds or 0) > _KEEPS_UP * stats.seconds:
        return "The loader keeps up once its workers have started: pass persistent_workers=True."
    return "The loader keeps up: only a faster training step will help."


def _decode_advice(stats: Stats, usage: Usage, profile: Profile, wording: Wording) -> str:
    lacks_slots = usage.decoders_putting > usage.decoding / 2
    if not lacks_slots and (cause := _cause(stats, profile, wording)):
        return cause
    more_slots = f"raise batch_slots{wording.where}"
    if stats.copies > stats.batches / 2:
        return f"Most batches are copies because many are held: keep fewer, or {more_slots}."
    if lacks_slots:
        return f"The {wording.workers} often have no free slot to write to: {more_slots}."
    return _too_few_cpus(stats, profile, wording)


def read_from(usage: Usage, storage: str | None) -> str | None:
    """Return where most of the epoch's bytes came from, as `Stats.read_from` gives it."""
    if storage == "URLs":
        return "network" if usage.bytes_read else None
    if usage.disk_bytes > (usage.bytes_read / 4 or _STRAY_BYTES):
        return "disk"
    if not usage.bytes_read:
        return None
    return "page cache" if storage else "page cache or network"


def path_of_advice(wording: Wording) -> str:
    return (
        "__getitem__ waits for its files, and the loader has not learnt their paths. To have them "
        f"read ahead, pass a function such as path_of=lambda i: paths[i]{wording.where}."
    )


def _storage_advice(
    usage: Usage,
    storage: str | None,
    given: Mapping[str, Any],
    wording: Wording,
    *,
    reads_separately: bool,
) -> str:
    origin = read_from(usage, storage)
    remedies = []
    if given.get("read_slots") and usage.readers_putting > usage.reading:
        remedies.append("raise read_slots or leave it at None")
    elif given.get("n_readers"):
        remedies.append("raise n_readers or leave it at None")
    if origin == "disk" and given.get("shuffle") is True:
        if storage == "files":
            remedies.append(_PACK)
        else:
            remedies.append('pass shuffle="blocks" if the classes are mixed, as in a pack')
    if reads_separately and not _has_cache(given):
        remedies.append(f"pass {wording.cache} so that later epochs read less")
    remedies.append("use faster storage")
    where = {
        "disk": "which come from the disk, not the page cache",
        "network": "which come from the network",
        "page cache": "which come from the page cache or a FUSE mount, not a local disk",
    }.get(origin or "", "which come from the page cache or a network, not a local disk")
    return f"The {wording.workers} wait for reads, {where}. To help: {'; or '.join(remedies)}."


def _cause(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    """Return the advice for a slow step, engine, file or dataset, or None if none stands out.

    Each rule returns its advice, or None if it does not apply.
    """
    rules = _slow_step, _missing_engine, _large_images, _slow_resize, _slow_format, _own_code
    return next(filter(None, (rule(stats, profile, wording) for rule in rules)), None)


def _too_few_cpus(stats: Stats, profile: Profile, wording: Wording) -> str:
    """Return the advice for decoders whose work has no part that stands out."""
    cpus, decoders = system.cpu_share(), stats.decoders.workers
    if decoders < cpus:
        text = (
            f"There are fewer {wording.workers} ({decoders}) than CPUs ({cpus}): raise "
            f"{wording.worker_option}."
        )
    else:
        decodes_files = profile.files or stats.native_share is not None
        or_cache = _or_cache(stats, wording) if decodes_files else ""
        text = f"There are too few CPUs: this process has {cpus}. Give it more{or_cache}."
    if milliseconds := profile.milliseconds(profile.cpu.total()):
        text += f" Each CPU can load about {1000 / milliseconds:.0f} images/s."
    return text


def _slow_step(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    if not (steps := profile.steps):
        return None
    step = max(steps, key=profile.cpu.__getitem__)
    cpu = profile.cpu[step]
    together = profile.share(sum(profile.cpu[each] for each in steps))
    if together > _MOST and profile.milliseconds(cpu) > _NOTICEABLE:
        return (
            f"The step {step} is slow: it takes {profile.share(cpu):.0%} of the CPU time, "
            f"{profile.milliseconds(cpu):.1f} ms for each image. Make it cheaper, crop or resize "
            "before it, or run it on the GPU."
        )
    step = max(steps, key=profile.led.__getitem__)
    milliseconds = profile.milliseconds(profile.wall[step])
    if profile.led[step] > profile.images / 2 and milliseconds > _NOTICEABLE:
        return (
            f"The step {step} is slow: it takes {milliseconds:.1f} ms for each image, and waits "
            f"for much of that time. Remove the wait, or use more {wording.workers} than CPUs."
        )
    return None


def _missing_engine(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    formats = profile.decoding.most_common(1)
    if formats and formats[0][0] not in _NATIVE_FORMATS:
        return None  # Pillow would decode these files anyway
    is_off = stats.parameters["engine"] == "pillow"
    if not engines.HAS_JPEG and (is_off or stats.pillow_fallbacks > stats.images / 2):
        return (
            "The native engine is missing, so Pillow decodes the files: `shmloader doctor` says "
            "how to build it."
        )
    if is_off:
        return 'The native engine is not in use: remove engine="pillow" from the dataset.'
    return None


def _large_images(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    if (share := profile.share(profile.large_cpu)) <= _MOST:
        return None
    megapixels = profile.large_pixels / profile.large_files / 1e6
    remedy = _or_cache(stats, wording, "start the transform with Resize and pass {cache}")
    return (
        f"The source images are very large: decoding and resizing files of about {megapixels:.1f} "
        f"megapixels takes {share:.0%} of the CPU time. Store smaller copies{remedy}."
    )


def _slow_resize(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    """A resize is postponed, even in a user's step, so its time is not that of any one step."""
    share, milliseconds = profile.share(profile.cpu[PLAN]), profile.milliseconds(profile.cpu[PLAN])
    if share <= _MOST or milliseconds <= _SLOW_PLAN:
        return None
    return (
        f"Resizing is slow: it takes {share:.0%} of the CPU time, {milliseconds:.1f} ms for each "
        "image. Start from smaller images, make no large ones on the way, and resize only once."
    )


def _slow_format(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    for format, cpu in profile.decoding.most_common(1):
        if format != "JPEG" and profile.share(cpu) > _MOST:
            return (
                f"{format} is a slow format: decoding it takes {profile.share(cpu):.0%} of the CPU "
                f"time. Store the images as JPEG{_or_cache(stats, wording)}."
            )
    if stats.pillow_fallbacks > stats.images / 2 and not _is_own_code_slow(stats, profile):
        return (
            "The native engine left most files to another decoder, as it does not handle them. "
            f"Store the images as JPEG in RGB{_or_cache(stats, wording)}."
        )
    return None


def _own_code(stats: Stats, profile: Profile, wording: Wording) -> str | None:
    if not _is_own_code_slow(stats, profile):
        return None
    method = "The dataset's decode" if stats.read_ring else "__getitem__"
    if not stats.decoders.workers:
        return "The dataset's own code is the slow part: make it cheaper."
    return (
        f"{method} is the slow part: make it cheaper, or raise {wording.worker_option} if it waits "
        "or if CPUs are idle."
    )


def _is_own_code_slow(stats: Stats, profile: Profile) -> bool:
    leads = profile.share(profile.cpu[OTHER]) > _MOST or profile.led[OTHER] >= profile.images / 2
    return leads and not stats.parameters["engine"]


def _has_cache(parameters: Mapping[str, Any]) -> bool:
    return bool(parameters.get("cache") or parameters.get("cache_dir"))


def _or_cache(
    stats: Stats, wording: Wording, remedy: str = "pass {cache} so that later epochs decode less"
) -> str:
    lacks_one = "cache" in stats.parameters and not _has_cache(stats.parameters)
    return f", or {remedy.format(cache=wording.cache)}" if lacks_one else ""
