"""The two standard recipes, which `train.py`, `shmloader preview` and the benchmarks share."""

from __future__ import annotations

from .compose import Compose, Transform
from .geometry import RandomHorizontalFlip, RandomResizedCrop, Resize
from .tensors import Normalize, ToTensor

IMAGE_SIZES = {"imagenet": 224, "ffhq": 256}


def recipe(name: str, size: int, *, normalize: bool = True) -> Compose:
    """Return a random crop ("imagenet") or a resize ("ffhq"), followed by a random flip."""
    first = RandomResizedCrop(size) if name == "imagenet" else Resize((size, size))
    floats: list[Transform] = [ToTensor(), Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    return Compose([first, RandomHorizontalFlip(), *floats * normalize])
