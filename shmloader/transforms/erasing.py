"""RandomErasing, which overwrites a rectangle after the array has been written to its place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..batch.dtypes import is_float
from ..errors import OptionError
from ..rng.seeds import uniform_source
from . import arguments
from .operations import between
from .step import Step
from .values import ArrayImage, DeferredImage, as_image

Patch = tuple[Any, NDArray[Any]]  # an index into a (..., H, W) array, and the values to put there


class _Erased(DeferredImage):
    def __init__(self, array: DeferredImage, patch: Patch) -> None:
        self.shape, self.dtype, self.channels_last = array.shape, array.dtype, array.channels_last
        self._array, self._patch = array, patch

    def write(self, out: NDArray[Any]) -> None:
        self._array.write(out)
        where, values = self._patch
        planes = np.moveaxis(out, -1, 0) if self.channels_last else out
        planes[where] = values.astype(np.float32, copy=False) if is_float(self.dtype) else values

    def to_image(self) -> ArrayImage:
        image = self._array.to_image()
        image.array[self._patch[0]] = self._patch[1]
        return image


class RandomErasing(Step):
    """Overwrites a random rectangle of an array or an image. It usually comes after Normalize.

    Args:
        p: The probability that a rectangle is erased.
        scale: The least and the most of the image's area that the rectangle covers.
        ratio: The least and the most for the rectangle's height divided by its width.
        value: One number, one for each channel, or "random" for standard normal noise.
        inplace: It is accepted as in torchvision, but the input is never changed.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, `value` is "random" and the input does not hold floats.
        ValueError: When called, the input has another number of channels than `value`.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> erase = T.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1))
        >>> int(erase(T.ToTensor()(Image.new("L", (10, 10), "white"))).sum())
        75
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        self.p = arguments.probability(p)
        self.scale = arguments.bounds("scale", scale, from_zero=True)
        if self.scale[1] > 1:
            raise OptionError(f"scale must be two shares from 0 to 1, not {scale!r}")
        self.ratio = arguments.bounds("ratio", ratio)
        if isinstance(value, str) and value != "random":
            raise OptionError(f"value must be numbers or 'random', not {value!r}")
        self.value = value if isinstance(value, str) else arguments.real_numbers("value", value)
        self.inplace = inplace

    def _compute(self, value: Any) -> Any:
        if isinstance(value, DeferredImage):
            shape = (value.shape[-1], *value.shape[:-1]) if value.channels_last else value.shape
            patch = self._patch(shape, value.dtype)
            return _Erased(value, patch) if patch else value
        image = as_image(value)
        if not isinstance(image, ArrayImage):
            return image.edit(self._erased_image)
        if not (patch := self._patch(image.array.shape, image.array.dtype)):
            return image
        array = image.array.copy()
        array[patch[0]] = patch[1]
        return replace(image, array=array)

    def _erased_image(self, image: Image.Image) -> Image.Image:
        pixels = np.array(image)
        planes = np.moveaxis(np.atleast_3d(pixels), -1, 0)
        if not (patch := self._patch(planes.shape, planes.dtype)):
            return image
        planes[patch[0]] = patch[1]
        erased = image.copy()  # it keeps the mode and the palette
        erased.frombytes(pixels.tobytes(), "raw", "1;8" if image.mode == "1" else image.mode)
        return erased

    def _patch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Patch | None:
        """Draw the rectangle and its values. Returns None if nothing is to be erased."""
        channels = shape[-3:-2]  # it is empty for an array with two axes
        if isinstance(self.value, str):
            if not is_float(dtype):
                raise TypeError(f"value='random' needs floats, not {dtype}: put ToTensor first")
        elif len(self.value) not in (1, *channels):
            raise ValueError(f"value has {len(self.value)} numbers, but the shape is {shape}")
        draw = uniform_source()
        if draw() >= self.p:
            return None
        (full_height, full_width), (flattest, tallest) = shape[-2:], self.ratio
        for _ in range(10):
            area = full_height * full_width * between(draw, *self.scale)
            ratio = flattest * (tallest / flattest) ** draw()
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < full_height and width < full_width:
                break
        else:
            return None
        top, left = int(draw() * (full_height - height + 1)), int(draw() * (full_width - width + 1))
        where = np.s_[..., top : top + height, left : left + width]
        if isinstance(self.value, str):
            noise = np.random.default_rng(int(draw() * 2**53))
            return where, noise.standard_normal((*channels, height, width), np.float32)
        return where, np.reshape(self.value, (-1, 1, 1) if channels else ())
