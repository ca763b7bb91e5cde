"""The loaders of the cold benchmark. Each is at its defaults, but for what its row names."""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from shmloader import DataLoader, ImageFolder

from . import simulated
from .jobs import MEAN, STD, Job, list_images
from .ours import steps

# PyTorch's remedy for slow storage is more workers than cores.
_TORCH_WORKERS = 16


class _Delayed(ImageFolder):
    def read(self, index: int) -> bytes:
        if seconds := simulated.latency():
            time.sleep(seconds)
        return super().read(index)


class _DelayedAsync(ImageFolder):
    async def read(self, index: int) -> bytes:  # type: ignore[override]
        if seconds := simulated.latency():
            await asyncio.sleep(seconds)
        return super().read(index)


def delayed(root: str, job: Job, asynchronous: bool) -> DataLoader:
    kind = _DelayedAsync if asynchronous else _Delayed
    return DataLoader(kind(root, steps(job)), job.batch_size, shuffle=True)


def plain(root: str, job: Job, shuffle: bool | str = True, **options: Any) -> DataLoader:
    return DataLoader(ImageFolder(root, steps(job)), job.batch_size, shuffle, **options)


def on_hard_disk(root: str, job: Job, **options: Any) -> DataLoader:
    pread = os.pread

    def modelled(fd: int, length: int, start: int) -> bytes:
        with (
            simulated.hard_disk(start, length)
            if os.path.samestat(os.fstat(fd), pack)
            else nullcontext()
        ):
            return pread(fd, length, start)

    pack, os.pread = os.stat(root), modelled
    return plain(root, job, multiprocessing_context="fork", **options)  # forks inherit the model


class _Imread:
    """The usual script: OpenCV reads and decodes in `__getitem__`."""

    def __init__(self, root: str, job: Job) -> None:
        import cv2

        self.paths, self._labels = list_images(root, job)
        self._size = job.image_size, job.image_size
        cv2.setNumThreads(0)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import cv2

        pixels: Any = cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB)
        planes = cv2.resize(pixels, self._size).transpose(2, 0, 1).astype(np.float32, order="C")
        planes -= 255 * np.array(MEAN, np.float32)[:, None, None]
        planes /= 255 * np.array(STD, np.float32)[:, None, None]
        return planes, self._labels[index]


def imread(root: str, job: Job, path_of: bool) -> DataLoader:
    dataset = _Imread(root, job)
    given = dataset.paths.__getitem__ if path_of else None
    return DataLoader(dataset, job.batch_size, shuffle=True, path_of=given)


def torch_imread(root: str, job: Job) -> Any:
    from .peers import pytorch

    return pytorch.loader(_Imread(root, job), job)


def torch_simulated(root: str, job: Job, storage: str) -> Any:
    from torchvision.datasets.folder import pil_loader

    from .peers import pytorch

    def load(path: str) -> Any:
        if storage == "hard disk":
            with simulated.hard_disk(None, os.path.getsize(path)):
                Path(path).read_bytes()
        elif seconds := simulated.latency():
            time.sleep(seconds)
        return pil_loader(path)

    return pytorch.loader(pytorch.stock_dataset(root, job, loader=load), job, _TORCH_WORKERS)
