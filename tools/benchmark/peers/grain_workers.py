from __future__ import annotations

import functools
from typing import Any

import grain
import numpy as np
from absl import flags

from ..jobs import Job, list_images
from ..pillow_loop import load_into
from . import CPUS, Epochs


def _load(job: Job, sample: tuple[str, int]) -> tuple[Any, int]:
    image = np.empty((3, job.image_size, job.image_size), np.float32)
    load_into(image, sample[0], job)
    return image, sample[1]


def processes(root: str, job: Job) -> Epochs:
    """Grain has no image operations of its own, so it runs the Pillow loop's."""
    flags.FLAGS.mark_as_parsed()
    samples = list(zip(*list_images(root, job), strict=True))
    dataset = (
        grain.MapDataset.source(samples)
        .shuffle(seed=0)
        .repeat()
        .map(functools.partial(_load, job))
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))  # cached files
        .batch(job.batch_size)
        .mp_prefetch(grain.MultiprocessingOptions(num_workers=CPUS, per_worker_buffer_size=2))
    )
    return Epochs(iter(dataset), len(samples), job.batch_size)
