"""The hooks for torchvision's Gaussian blur of a PIL image, which torchvision does on a tensor.

Their result may differ from torchvision's by one level, so a loader has to allow them.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from PIL import Image

from .. import blur
from .patches import Function
from .pending import Pending, image_of, is_enabled, pixels_of_core

allowed: ContextVar[bool] = ContextVar("allowed", default=False)


def function_hook(original: Function) -> Function:
    """For `gaussian_blur` of the first API, which its GaussianBlur calls."""

    def gaussian_blur(img: Any, kernel_size: Any, sigma: Any = None) -> Any:
        return _blurred(img, kernel_size, sigma) or original(img, kernel_size, sigma)

    return gaussian_blur


def step_hook(original: Function) -> Function:
    """For `GaussianBlur.transform` of v2."""

    def transform(self: Any, inpt: Any, params: Any) -> Any:
        return _blurred(inpt, self.kernel_size, params.get("sigma")) or original(self, inpt, params)

    return transform


def _blurred(image: Any, sizes: Any, sigmas: Any) -> Image.Image | None:
    """Return the blurred image, or None if the arguments are unusual or invalid."""
    is_pillows = isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")
    if not (allowed.get() and is_enabled() and is_pillows and image.mode in ("RGB", "L")):
        return None
    sizes, sigmas = (
        each if type(each) in (list, tuple) else [each] * 2 for each in (sizes, sigmas)
    )
    if list(map(type, sizes)) != [int, int] or list(map(type, sigmas)) != [float, float]:
        return None
    for size, sigma, side in zip(sizes, sigmas, image.size, strict=True):
        if not (size % 2 and 0 < size < 2 * side and 1e-3 < sigma < 1e6):
            return None
    image.load()
    pixels = pending.pixels() if (pending := Pending.of(image)) else pixels_of_core(image.im)
    return image_of(blur.gaussian(pixels, sizes, sigmas))
