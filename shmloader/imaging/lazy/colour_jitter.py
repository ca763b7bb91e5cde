"""Runs the four adjustments of torchvision's ColorJitter straight in the kernels.

Each is a series of Pillow calls, which would reach the same kernels one by one. On the small views
of a multi-crop recipe, those calls take longer than the pixels do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from .. import engines
from ..encoded import Pixels
from . import augmentation
from .patches import Function, is_from
from .pending import Pending, image_of, is_enabled

_TO_GREY, _TO_HSV, _FROM_HSV = range(3)


def _converted(pixels: Pixels, conversion: int) -> Pixels:
    out = np.empty((*pixels.shape[:2], 1 if conversion == _TO_GREY else 3), np.uint8)
    engines.kernels.convert(out, pixels, conversion, engines.avx2)
    return out


def _blended(start: Pixels, pixels: Pixels, factor: float) -> Image.Image:
    out = np.empty_like(pixels)
    engines.kernels.blend(out, start, pixels, factor, engines.avx2)
    return image_of(out)


def _brightness(image: Image.Image, pixels: Pixels, factor: float) -> Image.Image:
    return _blended(np.zeros(pixels.shape, np.uint8), pixels, factor)


def _contrast(image: Image.Image, pixels: Pixels, factor: float) -> Image.Image:
    grey = _converted(pixels, _TO_GREY)
    mean = int(int(grey.sum(dtype=np.uint64)) / grey.size + 0.5)
    return _blended(np.full(pixels.shape, mean, np.uint8), pixels, factor)


def _saturation(image: Image.Image, pixels: Pixels, factor: float) -> Image.Image:
    grey, start = _converted(pixels, _TO_GREY), np.empty_like(pixels)
    engines.kernels.merge(start, grey, grey, grey, engines.avx2)
    result = _blended(start, pixels, factor)
    result.info = image._new(Pending.of(result)).info  # type: ignore[arg-type]
    return result  # of the four, only this one keeps the metadata


def _hue(image: Image.Image, pixels: Pixels, factor: float) -> Image.Image:
    hsv = _converted(pixels, _TO_HSV)
    hsv.reshape(-1)[::3] += np.uint8(int(factor * 255) % 256)
    return image_of(_converted(hsv, _FROM_HSV))


# By torchvision's function: ours, the largest factor, and names in the versions that ours fits.
ADJUSTMENTS: dict[str, tuple[Callable[..., Image.Image], float, set[str]]] = {
    "adjust_brightness": (_brightness, 1e5, {"Brightness", "enhance"}),
    "adjust_contrast": (_contrast, 1e5, {"Contrast", "enhance"}),
    "adjust_saturation": (_saturation, 1e5, {"Color", "enhance"}),
    "adjust_hue": (_hue, 0.5, {"split", "int32", "merge"}),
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
                return ours(image, pending.pixels(), factor)
        return original(*arguments, **keywords)

    return adjust
