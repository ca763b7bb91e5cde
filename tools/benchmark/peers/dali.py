from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from ..jobs import MEAN, STD, Job, list_images
from . import CPUS, Epochs


def _graph(paths: list[str], labels: list[int], job: Job) -> tuple[Any, Any]:
    files, targets = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
    if job.random_crop:
        images = fn.decoders.image_random_crop(
            files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], num_attempts=10
        )
    else:
        images = fn.decoders.image(files)
    images = fn.resize(images, size=[job.image_size] * 2)  # linear, with antialiasing
    images = fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="CHW",
        mean=[255 * value for value in MEAN],
        std=[255 * value for value in STD],
        mirror=fn.random.coin_flip(),
    )
    return images, targets


def on_cpu(root: str, job: Job) -> Epochs:
    paths, labels = list_images(root, job)
    with Pipeline(job.batch_size, num_threads=CPUS, device_id=None) as pipeline:
        pipeline.set_outputs(*_graph(paths, labels, job))
    pipeline.build()

    def batches() -> Iterator[list[Any]]:
        while True:  # views of DALI's buffers: its framework iterators would add a copy
            yield [np.asarray(output.as_tensor()) for output in pipeline.run()]

    return Epochs(batches(), len(paths), job.batch_size)
