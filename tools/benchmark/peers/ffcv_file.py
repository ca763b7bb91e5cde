"""FFCV, which reads only its own file. Run this module to write that file for a job."""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from ffcv import fields, transforms
from ffcv.fields import decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from PIL import Image

from ..jobs import MEAN, STD, Job, job_from_json, list_images
from . import CPUS, FFCV_QUALITY, Epochs

# FFCV allocates its buffers for each of its epochs, which a real set's long epochs would hide.
_LEAST_EPOCH = 100_000


class _Images:
    def __init__(self, root: str, job: Job) -> None:
        self._paths, self._labels = list_images(root, job)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        with Image.open(self._paths[index]) as image:
            return np.asarray(image.convert("RGB")), self._labels[index]


def convert(root: str, job: Job, path: str) -> None:
    """Write the images at their full size. FFCV has no PNG, and only raw pixels are lossless."""
    image = fields.RGBImageField("jpg" if job.is_jpeg else "raw", jpeg_quality=FFCV_QUALITY)
    writer = DatasetWriter(path, {"image": image, "label": fields.IntField()}, num_workers=CPUS)
    writer.from_indexed_dataset(_Images(root, job), chunksize=10)


def threads(root: str, job: Job, path: str) -> Epochs:
    size = job.image_size, job.image_size
    steps = [
        decoders.RandomResizedCropRGBImageDecoder(size)
        if job.random_crop
        else decoders.CenterCropRGBImageDecoder(size, ratio=1),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    files = len(list_images(root, job)[0])
    shuffled = [np.random.permutation(files) for _ in range(-(-_LEAST_EPOCH // files))]
    loader = Loader(
        path,
        job.batch_size,
        num_workers=CPUS,
        os_cache=True,
        order=OrderOption.SEQUENTIAL,
        indices=np.concatenate(shuffled),
        pipelines={"image": steps, "label": [decoders.IntDecoder(), transforms.ToTensor()]},
    )
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    return Epochs(batches, files, job.batch_size)


if __name__ == "__main__":
    started = time.perf_counter()
    convert(sys.argv[1], job_from_json(json.loads(sys.argv[2])), sys.argv[3])
    print(time.perf_counter() - started)
