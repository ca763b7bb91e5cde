"""Says why the decoders are slow. Each rule returns its advice, or None if it does not apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import system
from ..imaging import engines
from ..stats import Stats
from .profile import Profile
from .timing import OTHER, PLAN

_MOST = 0.5  # of the CPU time
_NOTICEABLE = 0.5  # milliseconds for each image; a step that only adds to the plan takes far less
_SLOW_PLAN = 5.0  # milliseconds; that is several times what a usual crop and resize take
_NATIVE_FORMATS = {"JPEG", "PNG"}


def cause(stats: Stats, profile: Profile) -> str | None:
    """Return the advice for a slow step, engine, file or dataset, or None if none stands out."""
    rules = _slow_step, _missing_engine, _large_images, _slow_resize, _slow_format, _own_code
    return next(filter(None, (rule(stats, profile) for rule in rules)), None)


def too_few_cpus(stats: Stats, profile: Profile) -> str:
    """Return the advice for decoders whose work has no part that stands out."""
    cpus, decoders = system.cpu_share(), stats.decoders.workers
    if decoders < cpus:
        text = (
            f"There are fewer decoders ({decoders}) than CPUs ({cpus}): raise n_decoders, or "
            "num_workers in the drop-in."
        )
    else:
        text = f"There are too few CPUs: this process has {cpus}. Give it more{_or_cache(stats)}."
    if milliseconds := profile.milliseconds(profile.cpu.total()):
        text += f" Each CPU can load about {1000 / milliseconds:.0f} images/s."
    return text


def _slow_step(stats: Stats, profile: Profile) -> str | None:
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
            "for much of that time. Remove the wait, or use more decoders than CPUs."
        )
    return None


def _missing_engine(stats: Stats, profile: Profile) -> str | None:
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


def _large_images(stats: Stats, profile: Profile) -> str | None:
    if (share := profile.share(profile.large_cpu)) <= _MOST:
        return None
    megapixels = profile.large_pixels / profile.large_files / 1e6
    remedy = _or_cache(stats, "start the transform with Resize and pass cache=")
    return (
        f"The source images are very large: decoding and resizing files of about {megapixels:.1f} "
        f"megapixels takes {share:.0%} of the CPU time. Store smaller copies{remedy}."
    )


def _slow_resize(stats: Stats, profile: Profile) -> str | None:
    """A resize is postponed, even in a user's step, so its time is not that of any one step."""
    share, milliseconds = profile.share(profile.cpu[PLAN]), profile.milliseconds(profile.cpu[PLAN])
    if share <= _MOST or milliseconds <= _SLOW_PLAN:
        return None
    return (
        f"Resizing is slow: it takes {share:.0%} of the CPU time, {milliseconds:.1f} ms for each "
        "image. Start from smaller images, make no large ones on the way, and resize only once."
    )


def _slow_format(stats: Stats, profile: Profile) -> str | None:
    for format, cpu in profile.decoding.most_common(1):
        if format != "JPEG" and profile.share(cpu) > _MOST:
            return (
                f"{format} is a slow format: decoding it takes {profile.share(cpu):.0%} of the CPU "
                f"time. Store the images as JPEG{_or_cache(stats)}."
            )
    if stats.pillow_fallbacks > stats.images / 2 and not _is_own_code_slow(stats, profile):
        return (
            "Pillow decoded most files, because the native engine does not handle their format. "
            f"Store the images as JPEG in RGB{_or_cache(stats)}."
        )
    return None


def _own_code(stats: Stats, profile: Profile) -> str | None:
    if not _is_own_code_slow(stats, profile):
        return None
    method = "The dataset's decode" if stats.read_ring else "__getitem__"
    if not stats.decoders.workers:
        return "The dataset's own code is the slow part: make it cheaper."
    return f"{method} is the slow part: raise n_decoders if it waits, or make it cheaper."


def _is_own_code_slow(stats: Stats, profile: Profile) -> bool:
    leads = profile.share(profile.cpu[OTHER]) > _MOST or profile.led[OTHER] >= profile.images / 2
    return leads and not stats.parameters["engine"]


def has_cache(parameters: Mapping[str, Any]) -> bool:
    return bool(parameters.get("cache") or parameters.get("cache_dir"))


def _or_cache(stats: Stats, remedy: str = "pass cache= so that later epochs decode less") -> str:
    lacks_one = "cache" in stats.parameters and not has_cache(stats.parameters)
    return f", or {remedy}" if lacks_one else ""
