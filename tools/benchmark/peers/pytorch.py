from __future__ import annotations

import importlib
from typing import Any

import torch
from torchvision import datasets, io, transforms

from .. import recipes
from ..jobs import MEAN, STD, Job
from ..scripts.user_code import Views
from . import CPUS


def loader(
    dataset: Any, job: Job, workers: int = CPUS, kind: Any = torch.utils.data.DataLoader
) -> Any:
    return kind(dataset, job.batch_size, shuffle=True, num_workers=workers, persistent_workers=True)


def _geometry(module: Any, job: Job) -> list[Any]:
    size = job.image_size
    first = module.RandomResizedCrop(size) if job.random_crop else module.Resize((size, size))
    return [first, module.RandomHorizontalFlip()]


def steps(job: Job, *more: Any) -> Any:
    floats = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return transforms.Compose([*_geometry(transforms, job), *more, *floats])


def stock_dataset(root: str, job: Job, *more: Any, **options: Any) -> Any:
    return datasets.ImageFolder(root, steps(job, *more), **options)


def stock(root: str, job: Job) -> Any:
    return loader(stock_dataset(root, job), job)


def rand_augment(root: str, job: Job) -> Any:
    return loader(datasets.ImageFolder(root, recipes.rand_augment(transforms, job)), job)


def multi_crop(root: str, job: Job) -> Any:
    views = [recipes.one_view(transforms, view) for view in recipes.VIEWS]
    return loader(datasets.ImageFolder(root, Views(views)), job)


class _Opaque:
    """A dataset of one's own, which no loader can see into."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: int) -> Any:
        return self._inner[index]


def script(root: str, job: Job, dataset: str, import_changed: bool) -> Any:
    more = [transforms.RandAugment()] if dataset == "augmented" else []
    built = stock_dataset(root, job, *more)
    kind = importlib.import_module("shmloader.torch" if import_changed else "torch.utils.data")
    return loader(_Opaque(built) if dataset == "opaque" else built, job, kind=kind.DataLoader)


def tuned(root: str, job: Job) -> Any:
    """torchvision's advice: v2, tensors rather than PIL, and uint8 until after the resize."""
    from torchvision.transforms import v2

    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    steps = v2.Compose([*_geometry(v2, job), *floats])
    return loader(datasets.ImageFolder(root, steps, loader=_decode), job)


def _decode(path: str) -> Any:
    return io.decode_image(path, io.ImageReadMode.RGB)
