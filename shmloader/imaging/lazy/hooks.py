"""Installs the hooks while any loader needs them, and enables them for one call in one thread."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .. import engines
from . import gaussian_blur, pending, pillow_hooks, torchvision_hooks
from .patches import PatchGroup
from .sources import latest_image
from .torchvision_hooks import V1, V2

_Result = TypeVar("_Result")

_lock = threading.RLock()
_users = 0
_groups = {"PIL": PatchGroup(pillow_hooks.owners, pillow_hooks.install)} | {
    package: PatchGroup(
        functools.partial(torchvision_hooks.owners, package),
        functools.partial(torchvision_hooks.install, package),
    )
    for package in (V1, V2)
}
_applied: list[str] = []  # the groups that are in place; it is empty if Pillow has no hooks


def why_off() -> str | None:
    """Return why images cannot be lazy in this process, or None if they can."""
    return pillow_hooks.why_unfit() if engines.HAS_KERNELS else "the native engine is not built"


def explain() -> list[str]:
    """Return lines that say which hooks would act."""
    if reason := why_off():
        return [f"Pillow: runs as it is, since {reason}."]
    lines = ["Pillow: images are lazy, so decoding, resizes and augmentation run natively."]
    if imported := list(filter(torchvision_hooks.is_imported, (V1, V2))):
        reason = next(filter(None, map(torchvision_hooks.why_unfit, imported)), None)
        how = (
            f"runs as it is, since {reason}" if reason else "an image becomes a tensor in one pass"
        )
        lines.append(f"torchvision: {how}.")
        if not reason:
            lines.append(
                "torchvision's GaussianBlur: it runs natively, and may differ by one level, "
                "except with exact=True and in verify()."
            )
    return lines


@contextmanager
def installed(*, exact: bool = True) -> Iterator[None]:
    """Keep the hooks in place within this block. They do nothing except within `call`.

    Without `exact`, torchvision's Gaussian blur may be off by one level in this thread.
    """
    global _users
    token = gaussian_blur.allowed.set(not exact)
    latest_image.has_many_crops = False  # that image was another loader's
    with _lock:
        _users += 1
    try:
        with _lock:
            if not _applied and _groups["PIL"].apply():
                pillow_hooks.add_core_property()
                _applied.append("PIL")
        yield
    finally:
        gaussian_blur.allowed.reset(token)
        with _lock:
            _users -= 1
            while not _users and _applied:
                _groups[_applied.pop()].undo()


def remove_traces() -> None:
    """Undo the one change that outlasts `installed`, unless a loader is using the hooks."""
    with _lock:
        if not _users:
            pillow_hooks.remove_core_property()


def call(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a user's code with lazy images, if the hooks are installed."""
    if not _applied:
        return function(*arguments)
    for package in (V1, V2):  # a dataset may import torchvision when it loads its first sample
        if package not in _applied and torchvision_hooks.is_imported(package):
            with _lock:
                if package not in _applied:
                    _groups[package].apply()
                    _applied.append(package)
    token = pending.parts.set([])
    try:
        result = function(*arguments)
        pending.settle()
        return result
    finally:
        pending.parts.reset(token)


def _renew_locks() -> None:
    """Another thread may have held them at the fork."""
    global _lock
    _lock, pending.replacing_core = threading.RLock(), threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
