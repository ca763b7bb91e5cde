"""The hooks for torchvision's Gaussian blur."""

from __future__ import annotations

from typing import Any

from PIL import Image

from ..imaging import context, photometric
from ..imaging.context import lazy_images
from .patches import Function, MakeHook
from .pending import Pending, is_pillows, pixels_of


def targets(module: Any) -> list[tuple[Any, str, MakeHook]]:
    """Return what to replace, given `torchvision.transforms` or its `v2`."""
    if module.__name__.endswith("v2"):
        return [(module.GaussianBlur, "transform", _blur_step)]
    return [(module.functional, "gaussian_blur", _blur_function)]


def _blur_function(original: Function) -> Function:
    """For `gaussian_blur` of the first API, which its GaussianBlur calls."""

    def gaussian_blur(img: Any, kernel_size: Any, sigma: Any = None) -> Any:
        return _blurred(img, kernel_size, sigma) or original(img, kernel_size, sigma)

    return gaussian_blur


def _blur_step(original: Function) -> Function:
    """For `GaussianBlur.transform` of v2."""

    def transform(self: Any, inpt: Any, params: Any) -> Any:
        return _blurred(inpt, self.kernel_size, params.get("sigma")) or original(self, inpt, params)

    return transform


def _blurred(image: Any, sizes: Any, sigmas: Any) -> Image.Image | None:
    """Return the blurred image, or None if torchvision must do it. Ours may differ by one level."""
    is_allowed = lazy_images() and not context.current().is_exact
    if not (is_allowed and is_pillows(image) and image.mode in ("RGB", "L")):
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
    return Pending(photometric.gaussian(pixels_of(image), sizes, sigmas), image.mode).to_image()
