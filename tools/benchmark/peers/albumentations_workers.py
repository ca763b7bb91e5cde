"""Albumentations in PyTorch's loader, with OpenCV's decoder and one OpenCV thread per worker."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import albumentations as A
import cv2
import torch

from .. import recipes
from ..jobs import MEAN, STD, Job, list_images
from . import CPUS


class _Dataset:
    def __init__(self, root: str, job: Job, transform: Callable[[Any], Any]) -> None:
        self._paths, self._labels = list_images(root, job)
        self._transform = transform

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        pixels = cv2.imread(self._paths[index], cv2.IMREAD_COLOR_RGB)
        return self._transform(pixels), self._labels[index]


def _loader(root: str, job: Job, transform: Callable[[Any], Any]) -> Any:
    cv2.setNumThreads(0)
    dataset = _Dataset(root, job, transform)
    return torch.utils.data.DataLoader(
        dataset, job.batch_size, shuffle=True, num_workers=CPUS, persistent_workers=True
    )


def _compose(crop: Any, *steps: Any) -> Any:
    return A.Compose([crop, A.HorizontalFlip(), *steps, A.Normalize(MEAN, STD), A.ToTensorV2()])


def _operations() -> list[Any]:
    """The nearest matches to RandAugment's 14 operations, as Albumentations has no RandAugment."""
    strength = recipes.MAGNITUDE / 30
    shear, shift, change = math.degrees(math.atan(0.3 * strength)), 0.45 * strength, 0.9 * strength
    nearest = {"interpolation": cv2.INTER_NEAREST, "p": 1}

    def along_each_axis(limit: float) -> list[dict[str, tuple[float, float]]]:
        return [{"x": (0, 0), "y": (0, 0), axis: (-limit, limit)} for axis in "xy"]

    return [
        A.NoOp(p=1),
        *(A.Affine(shear=limits, **nearest) for limits in along_each_axis(shear)),
        *(A.Affine(translate_percent=limits, **nearest) for limits in along_each_axis(shift)),
        A.Rotate(30 * strength, **nearest),
        A.ColorJitter(brightness=change, contrast=0, saturation=0, hue=0, p=1),
        A.ColorJitter(brightness=0, contrast=change, saturation=0, hue=0, p=1),
        A.ColorJitter(brightness=0, contrast=0, saturation=change, hue=0, p=1),
        A.Sharpen(alpha=(0, change), lightness=(1, 1), p=1),
        A.Posterize(8 - round(4 * strength), p=1),
        A.Solarize((1 - strength, 1 - strength), p=1),
        A.AutoContrast(method="pil", p=1),
        A.Equalize(p=1),
    ]


def rand_augment(root: str, job: Job) -> Any:
    choice = A.RandomOrder(_operations(), n=recipes.OPERATIONS, replace=True)
    transform = _compose(A.RandomResizedCrop((job.image_size, job.image_size)), choice)
    return _loader(root, job, lambda pixels: transform(image=pixels)["image"])


def _one_view(view: recipes.View) -> Any:
    jitter = recipes.BRIGHTNESS, recipes.CONTRAST, recipes.SATURATION, recipes.HUE
    steps = [
        A.RandomResizedCrop((view.side, view.side), view.area, interpolation=cv2.INTER_CUBIC),
        A.ColorJitter(*jitter, p=recipes.JITTER_CHANCE),
        A.ToGray(p=recipes.GREY_CHANCE),
        A.GaussianBlur((recipes.BLUR_TAPS,) * 2, recipes.BLUR_SIGMA, p=view.blur_chance),
    ]
    if view.solarize_chance:
        steps.append(A.Solarize((recipes.SOLARIZE_THRESHOLD / 255,) * 2, p=view.solarize_chance))
    return _compose(*steps)


def multi_crop(root: str, job: Job) -> Any:
    views = [_one_view(view) for view in recipes.VIEWS]
    return _loader(root, job, lambda pixels: [view(image=pixels)["image"] for view in views])
