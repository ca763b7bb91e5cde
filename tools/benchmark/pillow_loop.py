"""The baseline: a careful loop with Pillow and NumPy and nothing of shmloader."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .jobs import MEAN, STD, Job, list_images

_SCALE = (1 / (255 * np.array(STD))).astype(np.float32)[:, None, None]
_SHIFT = (-np.array(MEAN) / STD).astype(np.float32)[:, None, None]


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """RandomResizedCrop's default distribution."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def load_into(row: NDArray[np.float32], path: str, job: Job) -> None:
    with Image.open(path) as file:
        image = file if file.mode == "RGB" else file.convert("RGB")
        box = random_box(*image.size) if job.random_crop else None
        image = image.resize((job.image_size,) * 2, Image.Resampling.BILINEAR, box)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    normalise_into(row, np.asarray(image))


def normalise_into(row: NDArray[np.float32], pixels: NDArray[np.uint8]) -> None:
    row[...] = pixels.transpose(2, 0, 1)
    row *= _SCALE
    row += _SHIFT


class PillowLoop:
    def __init__(self, root: str, job: Job) -> None:
        self._job = job
        self._samples = list(zip(*list_images(root, job), strict=True))
        self._images = np.empty((job.batch_size, 3, job.image_size, job.image_size), np.float32)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        random.shuffle(self._samples)
        for start in range(0, len(self._samples), self._job.batch_size):
            paths, labels = zip(*self._samples[start : start + self._job.batch_size], strict=True)
            for row, path in zip(self._images, paths, strict=False):
                load_into(row, path, self._job)
            yield self._images[: len(paths)], np.array(labels)
