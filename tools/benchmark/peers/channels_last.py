"""Normalisation for the loaders whose images are (H, W, C)."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..jobs import MEAN, STD, Job


def scale_and_shift(job: Job) -> tuple[Any, Any]:
    """Return arrays of an image's shape, because broadcasting three values is much slower."""
    scale, shift = 1 / (255 * np.array(STD)), -np.array(MEAN) / STD
    repeats = job.image_size, job.image_size, 1
    return np.tile(scale.astype(np.float32), repeats), np.tile(shift.astype(np.float32), repeats)
