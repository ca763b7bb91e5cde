"""The standard recipes, which `train.py`, `shmloader preview` and the benchmarks share."""

from __future__ import annotations

from .auto_augment import RandAugment, TrivialAugmentWide
from .compose import Compose, Transform
from .containers import MultiCrop, RandomApply
from .geometry import RandomHorizontalFlip, RandomResizedCrop, Resize
from .photometric import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from .tensors import Normalize, ToTensor

IMAGE_SIZES = {
    "imagenet": 224,
    "ffhq": 256,
    "randaugment": 224,
    "trivialaugment": 224,
    "multicrop": 224,
}


def recipe(name: str, size: int, *, normalize: bool = True) -> Compose:
    """Return a resize ("ffhq") or a random crop, then a random flip and the named augmentation."""
    floats: list[Transform] = [ToTensor(), Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    if name == "multicrop":
        return Compose([_multi_crop(size, floats * normalize)])
    first = Resize((size, size)) if name == "ffhq" else RandomResizedCrop(size)
    kind = {"randaugment": RandAugment, "trivialaugment": TrivialAugmentWide}.get(name)
    more = [kind()] if kind else []
    return Compose([first, RandomHorizontalFlip(), *more, *floats * normalize])


def _multi_crop(size: int, last: list[Transform]) -> MultiCrop:
    """Return DINO's two large and eight small views."""

    def view(side: int, scale: tuple[float, float], blur: float, *more: Transform) -> Compose:
        crop = RandomResizedCrop(side, scale, interpolation="bicubic")
        jitter = RandomApply([ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
        blurring = RandomApply([GaussianBlur(side // 20 * 2 + 1)], p=blur)
        return Compose(
            [crop, RandomHorizontalFlip(), jitter, RandomGrayscale(0.2), blurring, *more, *last]
        )

    large = [view(size, (0.4, 1), 1.0), view(size, (0.4, 1), 0.1, RandomSolarize(128, p=0.2))]
    return MultiCrop(large + [view(max(1, size * 96 // 224), (0.05, 0.4), 0.5)] * 8)
