"""mlx-data, with its own image operations in `prefetch` threads. NumPy normalises."""

from __future__ import annotations

import itertools
from typing import Any

import mlx.data
import numpy as np

from ..jobs import Job, list_images
from . import CPUS, Epochs
from .channels_last import scale_and_shift


def threads(root: str, job: Job) -> Epochs:
    paths, labels = list_images(root, job)
    samples = [
        {"image": p.encode(), "label": label} for p, label in zip(paths, labels, strict=True)
    ]
    scale, shift = scale_and_shift(job)
    # Reusing the batches' memory, as DALI and FFCV do, saves its page faults.
    batch_ring = itertools.cycle(np.empty((CPUS + 2, job.batch_size, *scale.shape), np.float32))

    def normalise(pixels: Any) -> Any:
        images = next(batch_ring)
        for image, source in zip(images, pixels, strict=True):  # each stays in the CPU's cache
            image[...] = source
            image *= scale
            image += shift
        return images

    buffer = mlx.data.buffer_from_vector(samples)
    stream = buffer.to_stream().repeat(-1).shuffle(len(samples)).load_image("image")
    if job.random_crop:
        stream = stream.image_random_area_crop("image", (0.08, 1.0), (3 / 4, 4 / 3))
    stream = (
        stream.image_resize("image", job.image_size, job.image_size)
        .image_random_h_flip("image", 0.5)
        .batch(job.batch_size)
        .key_transform("image", normalise)
        .prefetch(CPUS, CPUS)
    )
    batches = ((batch["image"].transpose(0, 3, 1, 2), batch["label"]) for batch in stream)
    return Epochs(batches, len(paths), job.batch_size)
