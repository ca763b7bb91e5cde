"""The steps of the RandAugment job and the multi-crop job.

shmloader and torchvision have the same names and arguments, so `module` is the `transforms` of
either. The other loaders build their own steps from the constants.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .jobs import MEAN, STD, Job

OPERATIONS, MAGNITUDE = 2, 9  # of RandAugment, whose largest magnitude is 30

BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.4, 0.4, 0.2, 0.1
JITTER_CHANCE, GREY_CHANCE = 0.8, 0.2
BLUR_TAPS, BLUR_SIGMA = 9, (0.1, 2.0)
SOLARIZE_THRESHOLD = 128
_BICUBIC = 3  # Pillow's number, which both modules accept


class View(NamedTuple):
    """One of DINO's crops of an image."""

    side: int
    area: tuple[float, float]
    blur_chance: float
    solarize_chance: float = 0.0


VIEWS = [View(224, (0.4, 1.0), 1.0), View(224, (0.4, 1.0), 0.1, 0.2)]
VIEWS += [View(96, (0.05, 0.4), 0.5)] * 8


def _compose(module: Any, crop: Any, *steps: Any) -> Any:
    floats = module.ToTensor(), module.Normalize(MEAN, STD)
    return module.Compose([crop, module.RandomHorizontalFlip(), *steps, *floats])


def rand_augment(module: Any, job: Job) -> Any:
    crop = module.RandomResizedCrop(job.image_size)
    return _compose(module, crop, module.RandAugment(OPERATIONS, MAGNITUDE))


def one_view(module: Any, view: View) -> Any:
    jitter = module.ColorJitter(BRIGHTNESS, CONTRAST, SATURATION, HUE)
    steps = [
        module.RandomResizedCrop(view.side, view.area, interpolation=_BICUBIC),
        module.RandomApply([jitter], JITTER_CHANCE),
        module.RandomGrayscale(GREY_CHANCE),
        module.RandomApply([module.GaussianBlur(BLUR_TAPS, BLUR_SIGMA)], view.blur_chance),
    ]
    if view.solarize_chance:
        steps.append(module.RandomSolarize(SOLARIZE_THRESHOLD, view.solarize_chance))
    return _compose(module, *steps)
