"""Image transforms with torchvision's names, arguments and meanings."""

from .affine import RandomAffine, RandomRotation
from .arguments import InterpolationMode
from .auto_augment import RandAugment, TrivialAugmentWide
from .compose import Compose
from .containers import Lambda, MultiCrop, RandomApply, RandomChoice
from .erasing import RandomErasing
from .geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from .photometric import ColorJitter, GaussianBlur, Grayscale, RandomGrayscale, RandomSolarize
from .tensors import Normalize, PILToTensor, ToTensor

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "Grayscale",
    "InterpolationMode",
    "Lambda",
    "MultiCrop",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
    "TrivialAugmentWide",
]
