"""Saved states: the checks that every kind shares. A change of format needs a new `VERSION`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import DatasetError, OptionError

VERSION = 1


def length_of(dataset: Any) -> int | None:
    """Beside a sampler, PyTorch's datasets need none."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def describe(dataset: Any, samples: Iterable[tuple[str, Any]] | None) -> str:
    """Tells datasets apart. Files count by name and label only, so that they may be moved."""
    size = length_of(dataset)
    if samples is None:
        return f"{type(dataset).__name__} of {size} samples"
    digest = hashlib.blake2b(digest_size=8)
    for path, label in samples:
        digest.update(os.fsencode(f"{path.rpartition('/')[2]}/{label}/"))
    return f"{size} files with digest {digest.hexdigest()}"


def header(kind: str, dataset: str) -> dict[str, Any]:
    return {"shmloader": kind, "version": VERSION, "dataset": dataset}


def check(state: object, like: Mapping[str, Any]) -> None:
    """`like` is the loader's own state."""
    if not isinstance(state, Mapping) or state.get("shmloader") != like["shmloader"]:
        raise OptionError("This is not a state_dict() of this kind of loader")
    if state.get("version") != VERSION:
        raise OptionError(
            f"The state has format {state.get('version')!r}, and this release of shmloader reads "
            f"format {VERSION}. Upgrade it."
        )
    if missing := like.keys() - state.keys():
        raise OptionError(f"The state is incomplete: it lacks {', '.join(sorted(missing))}")
    if state["dataset"] != like["dataset"]:
        raise DatasetError(
            f"The state is from another dataset: {state['dataset']}, not {like['dataset']}"
        )
