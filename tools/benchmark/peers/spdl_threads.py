from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from ..jobs import Job, list_images
from ..pillow_loop import normalise_into, random_box
from . import CPUS, Epochs


def _endless(samples: list[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    while True:
        yield from random.sample(samples, len(samples))


def _decode(job: Job, sample: tuple[str, int]) -> tuple[Any, int]:
    packets = spdl.io.demux_image(sample[0])
    filters = [f"scale={job.image_size}:{job.image_size}:flags=bilinear"]
    if job.random_crop:
        left, top, right, bottom = random_box(packets.width, packets.height)
        filters.insert(0, f"crop={right - left}:{bottom - top}:{left}:{top}")
    filters += ["hflip"] * (random.random() < 0.5) + ["format=rgb24"]
    return spdl.io.decode_packets(packets, filter_desc=",".join(filters)), sample[1]


def _collate(samples: list[tuple[Any, int]]) -> tuple[Any, Any]:
    frames, labels = zip(*samples, strict=True)
    pixels = spdl.io.to_numpy(spdl.io.convert_frames(list(frames)))
    images = np.empty((len(pixels), 3, *pixels.shape[1:3]), np.float32)
    for row, image in zip(images, pixels, strict=True):
        normalise_into(row, image)
    return images, np.array(labels)


def threads(root: str, job: Job) -> Epochs:
    samples = list(zip(*list_images(root, job), strict=True))
    spdl.io.demux_image(samples[0][0])  # SPDL aborts if two threads load its library at once
    pipeline = (
        PipelineBuilder()
        .add_source(_endless(samples))
        .pipe(functools.partial(_decode, job), concurrency=2 * CPUS)
        .aggregate(job.batch_size)
        .pipe(_collate, concurrency=CPUS)
        .add_sink(2)
        .build(num_threads=2 * CPUS)
    )
    pipeline.start()
    return Epochs(iter(pipeline), len(samples), job.batch_size)
