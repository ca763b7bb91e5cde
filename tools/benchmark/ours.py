"""shmloader's loaders, set up for a job."""

from __future__ import annotations

from typing import Any

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T

from .jobs import MEAN, STD, Job


def _dataset(root: str, job: Job) -> ImageFolder:
    size = job.image_size
    first = T.RandomResizedCrop(size) if job.random_crop else T.Resize((size, size))
    steps = T.Compose([first, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])
    return ImageFolder(root, steps, engine="native")


def concurrent(root: str, job: Job, **options: Any) -> DataLoader:
    return DataLoader(_dataset(root, job), job.batch_size, shuffle=True, **options)


def sequential(root: str, job: Job) -> SequentialLoader:
    return SequentialLoader(_dataset(root, job), job.batch_size, shuffle=True)
