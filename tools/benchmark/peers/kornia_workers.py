"""kornia-rs in PyTorch's worker processes, with its fused resize and normalisation."""

from __future__ import annotations

import os
import random
from typing import Any

import kornia_rs
import torch

from ..jobs import MEAN, STD, Job, list_images
from ..pillow_loop import random_box
from . import CPUS


class _Dataset:
    def __init__(self, root: str, job: Job) -> None:
        self._paths, self._labels = list_images(root, job)
        self._job = job

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        job, path = self._job, self._paths[index]
        if job.is_jpeg:
            pixels = kornia_rs.io.read_image_jpegturbo(path)
        else:
            pixels = kornia_rs.io.read_image_png_u8(path, "rgb")
        if job.random_crop:
            left, top, right, bottom = random_box(pixels.shape[1], pixels.shape[0])
            pixels = kornia_rs.imgproc.crop(pixels, left, top, right - left, bottom - top)
        if random.random() < 0.5:
            pixels = kornia_rs.imgproc.horizontal_flip(pixels)
        size = job.image_size, job.image_size
        image = kornia_rs.pipeline.resize_normalize_to_tensor(pixels, size, MEAN, STD)
        return image, self._labels[index]


def processes(root: str, job: Job) -> Any:
    os.environ["RAYON_NUM_THREADS"] = "1"  # there is a worker for each CPU
    return torch.utils.data.DataLoader(
        _Dataset(root, job), job.batch_size, shuffle=True, num_workers=CPUS, persistent_workers=True
    )
