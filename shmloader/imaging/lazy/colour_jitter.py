"""The hooks that send the adjustments of torchvision's ColorJitter straight to the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from PIL import Image, ImageEnhance

from .. import adjustments
from ..adjustments import LARGEST_FACTOR
from ..encoded import Pixels
from . import augmentation
from .patches import Function, is_from
from .pending import Pending, is_enabled, pending_of

# By torchvision's function: ours, the largest factor, and names in the versions that ours fits.
ADJUSTMENTS: dict[str, tuple[Callable[[Pixels, float], Pixels], float, set[str]]] = {
    "adjust_brightness": (adjustments.brightness, LARGEST_FACTOR, {"Brightness", "enhance"}),
    "adjust_contrast": (adjustments.contrast, LARGEST_FACTOR, {"Contrast", "enhance"}),
    "adjust_saturation": (adjustments.saturation, LARGEST_FACTOR, {"Color", "enhance"}),
    "adjust_hue": (adjustments.hue, 0.5, {"split", "int32", "merge"}),
}


def hook(original: Function) -> Function:
    ours, largest, names = ADJUSTMENTS[original.__name__]
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    skipped = [Image.new, Image.blend, Image.merge, Image.fromarray]
    skipped += [getattr(kind, name) for kind in enhancers for name in ("__init__", "enhance")]
    fits = names <= set(original.__code__.co_names) and augmentation.FLOATS_MATCH
    fits = fits and all(is_from(function, "PIL") for function in skipped)

    def adjust(*arguments: Any, **keywords: Any) -> Any:
        if fits and len(arguments) == 2 and not keywords and is_enabled():
            image, factor = arguments
            pending = Pending.of(image) if type(image) is Image.Image else None
            is_usual = type(factor) is float and abs(factor) <= largest
            if pending and is_usual and image.mode == "RGB" and "transparency" not in image.info:
                result = pending_of(ours(pending.pixels(), factor), "RGB")
                # Of the four, only this one keeps the metadata.
                return image._new(result) if ours is adjustments.saturation else result.to_image()
        return original(*arguments, **keywords)

    return adjust
