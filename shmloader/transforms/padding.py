"""Padding, for Pad and for crops that reach past the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..imaging.encoded import Pixels
from ..imaging.lazy.sources import filled
from ..imaging.pillow import Info, pixel_with
from ..imaging.plan import Box
from ..imaging.planned import PlannedImage
from .values import AnyImage, ArrayImage

MODES = ("constant", "edge", "reflect", "symmetric")


def pad(
    image: AnyImage, border: Box, fill: Sequence[float] = (0,), mode: Any = "constant"
) -> AnyImage:
    if not any(border):
        return image
    if isinstance(image, ArrayImage):
        return replace(image, array=_pad_planes(image.array, border, fill, mode))

    def info() -> Info:
        return _info_after_padding(image.info(), mode)

    if image.is_native and len(fill) in (1, 3) and 0 <= min(fill) <= max(fill) <= 255:
        return PlannedImage.of_pixels(_pad_pixels(image.pixels(), border, fill, mode), info)
    return PlannedImage(_pad_image(image.render(), border, fill, mode), info=info)


def _info_after_padding(info: Info, mode: Any) -> Info:
    """Return the metadata that torchvision's padding keeps, which depends on Pillow's version."""
    return ImageOps.expand(pixel_with("L", info)).info if mode == "constant" else {}


def _pad_pixels(pixels: Pixels, border: Box, fill: Sequence[float], mode: Any) -> Pixels:
    left, top, right, bottom = border
    if mode != "constant":
        return np.pad(pixels, [(top, bottom), (left, right), (0, 0)], mode)
    height, width, _ = pixels.shape
    colour = (tuple(map(int, fill)) * 3)[:3]
    padded = filled((left + width + right, top + height + bottom), colour)
    padded[top : top + height, left : left + width] = pixels
    return padded


def _pad_planes(array: Any, border: Box, fill: Sequence[float], mode: Any) -> Any:
    left, top, right, bottom = border
    if mode != "constant":
        return np.pad(array, [(0, 0)] * (array.ndim - 2) + [(top, bottom), (left, right)], mode)
    *channels, height, width = array.shape
    padded = np.empty((*channels, top + height + bottom, left + width + right), array.dtype)
    padded[...] = np.reshape(fill, (-1, 1, 1))
    padded[..., top : top + height, left : left + width] = array
    return padded


def ink(image: Image.Image, fill: Sequence[float]) -> Any:
    """Return `fill` as the colour that Pillow wants for this image."""
    colour = tuple(fill if image.mode == "F" else map(int, fill))
    bands = len(image.getbands())
    if len(colour) > 1 and bands == 1:
        raise ValueError(f"fill has {len(colour)} numbers, but the image has one channel: give one")
    if len(colour) > 1:
        return colour
    return colour * bands if bands > 1 else colour[0]


def _pad_image(image: Image.Image, border: Box, fill: Sequence[float], mode: Any) -> Image.Image:
    left, top, right, bottom = border
    padded = ImageOps.expand(image, border, ink(image, fill))
    if mode != "constant":
        array = np.asarray(image)
        widths = [(top, bottom), (left, right)] + [(0, 0)] * (array.ndim - 2)
        # Filling the expanded image in place keeps its mode and palette.
        raw_mode = "1;8" if image.mode == "1" else image.mode
        padded.frombytes(np.pad(array, widths, mode).tobytes(), "raw", raw_mode)
    return padded
