"""Which of torchvision's steps one of ours can stand in for, and on which kind of value."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from PIL.Image import Resampling

from ... import transforms as T
from ...errors import OptionError
from ...imaging.lazy.patches import is_patched
from ...imaging.plan import Conversion
from ...transforms.arguments import resampling
from ...transforms.compose import Step


class Kind(enum.Enum):
    """The kinds of value that pass between steps."""

    IMAGE = "an RGB image"
    BYTES = "a uint8 tensor"
    FLOATS = "a float tensor"
    NORMALISED = "a normalised tensor"


IMAGE, BYTES, FLOATS, NORMALISED = Kind


class Rule(NamedTuple):
    """How one of torchvision's steps runs natively."""

    ours: Step | None  # None if it moves no pixel
    gives: Mapping[Kind, Kind]  # for each kind that it can take
    conversion: Conversion | None = None  # if it decides how levels become floats


class NotNative(Exception):
    """A step or a dataset has to run as it is. The message says why."""


def _keeping(*kinds: Kind) -> dict[Kind, Kind]:
    return {kind: kind for kind in kinds}


def _resizable(step: Any) -> dict[Kind, Kind]:
    # On tensors, only this filter stays within a level of Pillow's.
    alike = step.antialias is True and resampling(step.interpolation) == Resampling.BILINEAR
    return _keeping(IMAGE, BYTES) if alike else _keeping(IMAGE)


def _resize(step: Any) -> Rule:
    ours = T.Resize(step.size, step.interpolation, step.max_size)
    return Rule(ours, _resizable(step))


def _random_resized_crop(step: Any) -> Rule:
    ours = T.RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
    return Rule(ours, _resizable(step))


def _random_crop(step: Any) -> Rule:
    padding = step.padding
    if padding is not None and ".v2." in type(step).__module__:
        padding = [padding[side] for side in (0, 2, 1, 3)]  # it keeps left, right, top, bottom
    if step.pad_if_needed and step.padding_mode != "constant":
        raise NotNative("it pads twice from the image's own pixels")
    ours = T.RandomCrop(step.size, padding, step.pad_if_needed, step.fill, step.padding_mode)
    return Rule(ours, _keeping(IMAGE) if any(ours.fill) else _keeping(IMAGE, BYTES, FLOATS))


def _to_tensor(_: Any) -> Rule:
    if torch.get_default_dtype() != torch.float32:
        raise NotNative("the default dtype is not float32")
    return Rule(None, {IMAGE: FLOATS})


def _convert(step: Any) -> Rule:
    if step.dtype == torch.uint8:
        return Rule(None, _keeping(BYTES))
    if step.dtype != torch.float32 or not getattr(step, "scale", True):
        raise NotNative("only uint8, and float32 from 0 to 1, are made natively")
    return Rule(None, {BYTES: FLOATS} | _keeping(FLOATS, NORMALISED))


def _normalize(step: Any) -> Rule:
    ours = T.Normalize(step.mean, step.std)
    if not {len(ours.mean), len(ours.std)} <= {1, 3}:
        raise NotNative("it is not for three channels")
    return Rule(None, {FLOATS: NORMALISED}, ours._rgb_conversion())


# By class: the attributes that are known, and how to make the rule from them.
_RULES: dict[str, tuple[str, Callable[[Any], Rule]]] = {
    "Resize": ("size max_size interpolation antialias", _resize),
    "RandomResizedCrop": (
        "size scale ratio interpolation antialias _log_ratio",
        _random_resized_crop,
    ),
    "RandomCrop": ("size padding pad_if_needed fill _fill padding_mode", _random_crop),
    "CenterCrop": (
        "size",
        lambda s: Rule(T.CenterCrop(s.size), _keeping(IMAGE, BYTES, FLOATS)),
    ),
    "RandomHorizontalFlip": ("p", lambda s: Rule(T.RandomHorizontalFlip(s.p), _keeping(*Kind))),
    "RandomVerticalFlip": ("p", lambda s: Rule(T.RandomVerticalFlip(s.p), _keeping(*Kind))),
    "ToTensor": ("", _to_tensor),
    "PILToTensor": ("", lambda _: Rule(None, {IMAGE: BYTES})),
    "ToImage": ("", lambda _: Rule(None, {IMAGE: BYTES} | _keeping(BYTES, FLOATS, NORMALISED))),
    "ToPureTensor": ("", lambda _: Rule(None, _keeping(BYTES, FLOATS, NORMALISED))),
    "ConvertImageDtype": ("dtype", _convert),
    "ToDtype": ("dtype scale", _convert),
    "Normalize": ("mean std inplace", _normalize),
}

# These run as they are, but are known to give what they were given, in the same size.
_KEEP_THE_SHAPE = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ColorJitter", "GaussianBlur"),
    *("RandomAdjustSharpness", "RandomAffine", "RandomAutocontrast", "RandomEqualize"),
    *("RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPerspective"),
    *("RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
}
_MODULE_ATTRIBUTES = set(vars(torch.nn.Module()))


def stock_name(step: object) -> str | None:
    """Return the name of the step's class if it is torchvision's and unchanged, or else None."""
    kind = type(step)
    if not kind.__module__.startswith("torchvision.transforms."):
        return None
    hooked = any(value for name, value in vars(step).items() if name.endswith("hooks"))
    own = (base for base in kind.__mro__ if base.__module__.startswith("torchvision."))
    overridden = any(inspect.isroutine(getattr(kind, name, None)) for name in vars(step))
    return None if hooked or overridden or any(map(is_patched, own)) else kind.__name__


def rule_for(step: object) -> Rule:
    if (name := stock_name(step)) is None:
        raise NotNative("it is your own code, or has been changed")
    if name not in _RULES:
        raise NotNative("there is no native version")
    known, make = _RULES[name]
    if extra := vars(step).keys() - _MODULE_ATTRIBUTES - set(known.split()):
        raise NotNative(f"its attribute {min(extra)} is not known")
    try:
        return make(step)
    except OptionError as error:
        raise NotNative(f"the native version takes other arguments ({error})") from None


def keeps_the_shape(step: Any) -> bool:
    name = stock_name(step)
    if name in ("RandomApply", "Compose"):
        return all(map(keeps_the_shape, step.transforms))
    return name in _KEEP_THE_SHAPE or (name == "RandomRotation" and not step.expand)
