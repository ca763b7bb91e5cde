"""Parts a transform into the steps whose result is the same in every epoch, and the rest."""

from __future__ import annotations

from .compose import Compose, Transform
from .geometry import CenterCrop, Resize


def split(transform: Transform | None) -> tuple[Compose, Compose]:
    steps = flattened(transform)
    fixed = next(
        (n for n, s in enumerate(steps) if type(s) not in (Resize, CenterCrop)), len(steps)
    )
    return Compose(steps[:fixed]), Compose(steps[fixed:])


def flattened(transform: Transform | None) -> list[Transform]:
    if type(transform) is Compose:
        return [inner for step in transform.transforms for inner in flattened(step)]
    return [] if transform is None else [transform]
