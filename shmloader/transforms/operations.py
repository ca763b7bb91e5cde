"""Runs an operation on an image or an array. All but padding need only the image's size.

imaging/csrc/steps.c has the same arithmetic, and must change with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.Image import Resampling

from ..imaging.pillow import Info, pixel_with
from ..imaging.plan import Box
from ..imaging.planned import PlannedImage
from ..imaging.program import FLIPS, Kind, Operation, Padding
from ..imaging.sources import Pixels, PixelSource, filled
from ..rng.seeds import uniform_source
from .values import AnyImage, ArrayImage

Draw = Callable[[], float]  # returns a random number from 0 up to, but not including, 1


def between(draw: Draw, low: float, high: float) -> float:
    return low + (high - low) * draw()


def run(operation: Operation, image: Any) -> Any:
    """Run it on a PlannedImage or an ArrayImage, and leave the conversion to the caller."""
    kind, image = operation.kind, padded(operation, image)
    if kind is None:
        return image
    width, height = operation.width, operation.height
    if kind in FLIPS:
        flips = uniform_source()() < operation.p
        return image.flip(vertical=kind == Kind.FLIP_Y) if flips else image
    if kind == Kind.CENTER_CROP:
        return _center_crop(image, width, height)
    if kind == Kind.RANDOM_CROP:
        return _random_crop(image, width, height)
    if kind == Kind.RANDOM_RESIZED_CROP:
        image = _crop_at_random(image, operation.scale, operation.ratio)
    elif kind == Kind.RESIZE_SHORTER:
        width, height = _with_shorter_side(image.size, width, longest=height)
    resample = operation.resample
    # As in torchvision, the flag means nothing for an image or for the nearest filter.
    if not operation.antialias and isinstance(image, ArrayImage) and resample != Resampling.NEAREST:
        raise ValueError("arrays are resized with antialias=True only: resize before ToTensor")
    return image.resize(width, height, resample)


def padded(operation: Operation, image: Any) -> Any:
    """Run only the padding of an operation."""
    padding = operation.padding
    if any(padding.border):
        image = _pad(image, padding.border, padding)
    if padding.if_needed:
        x, y = max(0, operation.width - image.size[0]), max(0, operation.height - image.size[1])
        image = _pad(image, (x, y, x, y), padding)
    return image


def _with_shorter_side(size: tuple[int, int], short: int, longest: int) -> tuple[int, int]:
    long = int(short * max(size) / min(size))
    if longest and long > longest:
        short, long = max(1, int(longest * short / long)), longest
    return (short, long) if size[0] <= size[1] else (long, short)


def _center_crop(image: AnyImage, width: int, height: int) -> AnyImage:
    short_x, short_y = max(0, width - image.size[0]), max(0, height - image.size[1])
    border = short_x // 2, short_y // 2, (short_x + 1) // 2, (short_y + 1) // 2
    image = _pad(image, border, Padding())
    left, top = round((image.size[0] - width) / 2), round((image.size[1] - height) / 2)
    return image.crop(left, top, width, height)


def _random_crop(image: AnyImage, width: int, height: int) -> AnyImage:
    if image.size[0] < width or image.size[1] < height:
        raise ValueError(
            f"the image is {image.size[0]} wide and {image.size[1]} high, smaller than "
            f"RandomCrop({(height, width)}): resize it first, or pass pad_if_needed=True"
        )
    return _crop_anywhere(image, width, height, uniform_source())


def _crop_at_random(image: AnyImage, scale: Sequence[float], ratios: Sequence[float]) -> AnyImage:
    draw, (full_width, full_height), (narrowest, widest) = uniform_source(), image.size, ratios
    for _ in range(10):
        area = full_width * full_height * between(draw, *scale)
        ratio = narrowest * (widest / narrowest) ** draw()
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            return _crop_anywhere(image, width, height, draw)
    # Nothing fitted: take the largest central crop whose ratio is allowed.
    width = max(1, min(full_width, round(full_height * widest)))
    height = max(1, min(full_height, round(full_width / narrowest)))
    return image.crop((full_width - width) // 2, (full_height - height) // 2, width, height)


def _crop_anywhere(image: AnyImage, width: int, height: int, draw: Draw) -> AnyImage:
    top = int(draw() * (image.size[1] - height + 1))
    left = int(draw() * (image.size[0] - width + 1))
    return image.crop(left, top, width, height)


def _pad(image: AnyImage, border: Box, padding: Padding) -> AnyImage:
    """Add `border`, with the fill and the mode of `padding`."""
    fill, mode = padding.fill, padding.mode
    if not any(border):
        return image
    if isinstance(image, ArrayImage):
        return replace(image, array=_pad_planes(image.array, border, fill, mode))

    def info() -> Info:
        return _info_after_padding(image.info(), mode)

    is_colour = len(fill) in (1, 3) and 0 <= min(fill) <= max(fill) <= 255
    if is_colour and isinstance(image.source, PixelSource):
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
    rows, columns, colour = top + height + bottom, left + width + right, tuple(map(int, fill)) * 3
    padded = (
        filled((columns, rows), colour[:3]) if any(colour) else np.zeros((rows, columns, 3), "B")
    )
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
