"""The values that built-in steps pass to each other. All of them are immutable.

    PlannedImage  --ToTensor-->  PlannedArray  --a step that cannot join the plan-->  ArrayImage

Any other function is given a PIL image or an array instead, which `plain` makes. Floats stay
float32 until then, so they are rounded to ToTensor's dtype only once.
"""

from __future__ import annotations

import sys
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..batch.dtypes import is_float, to_numpy, to_torch
from ..batch.records import Deferred
from ..imaging.plan import FLOAT32, Conversion
from ..imaging.planned import PlannedImage


class DeferredImage(Deferred):
    """An image's array that is not computed yet."""

    channels_last: bool

    @abstractmethod
    def to_image(self) -> ArrayImage:
        """Compute it for a further step, without rounding."""


class PlannedArray(DeferredImage):
    """An RGB PlannedImage, and the kind of array that it is to become."""

    def __init__(self, image: PlannedImage, conversion: Conversion) -> None:
        width, height = image.size
        self.channels_last = conversion.is_interleaved
        self.shape = (height, width, 3) if self.channels_last else (3, height, width)
        self.dtype = conversion.result_dtype
        self.image, self.conversion = image, conversion

    def write(self, out: NDArray[Any]) -> None:
        self.image.write(out, self.conversion)

    def to_image(self) -> ArrayImage:
        unrounded = self.conversion._replace(dtype=FLOAT32, channels_last=False)
        planes = PlannedArray(self.image, unrounded).compute()
        return ArrayImage(planes, self.channels_last, dtype=self.dtype)


@dataclass(frozen=True)
class ArrayImage:
    """An array with the operations of PlannedImage. `array` is always (..., H, W)."""

    array: NDArray[Any]
    channels_last: bool = False  # it leaves as (H, W, C)
    tensor: bool = False  # it came as a torch tensor, and leaves as one
    dtype: np.dtype[Any] | None = None  # it leaves as this; ToTensor and Normalize set it

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[-1], self.array.shape[-2]

    def crop(self, left: int, top: int, width: int, height: int) -> ArrayImage:
        return replace(self, array=self.array[..., top : top + height, left : left + width])

    def flip(self, *, vertical: bool) -> ArrayImage:
        return replace(self, array=np.flip(self.array, -2 if vertical else -1))

    def resize(self, width: int, height: int, resample: Image.Resampling) -> ArrayImage:
        if (width, height) == self.size:
            return self
        source = self.array if self.array.dtype == np.uint8 else self.array.astype(np.float32)
        planes = source.reshape(-1, *source.shape[-2:])
        images = [Image.fromarray(plane).resize((width, height), resample) for plane in planes]
        resized = np.stack([np.asarray(image) for image in images])
        if is_float(resized.dtype) and not is_float(self.array.dtype):
            resized = resized.round()
        shape = (*source.shape[:-2], height, width)
        return replace(self, array=resized.astype(self.array.dtype).reshape(shape))

    def to_array(self) -> Any:
        array = np.moveaxis(self.array, 0, -1) if self.channels_last else self.array
        if self.dtype is not None and self.dtype != array.dtype:
            array = array.astype(self.dtype, order="C")
        return as_tensor(array) if self.tensor else np.ascontiguousarray(array)


class Views(list[Any]):
    """What MultiCrop returns: one of these values for each view."""


AnyImage = PlannedImage | ArrayImage


def as_image(value: Any) -> AnyImage:
    """Return the value as something that can be cropped, flipped and resized."""
    if isinstance(value, PlannedImage | ArrayImage):
        return value
    if isinstance(value, Image.Image):
        return PlannedImage(value)
    if isinstance(value, DeferredImage):
        return value.to_image()
    array = as_array(value)
    if not is_tensor(value) and array.ndim == 3 and array.shape[2] <= 4 < array.shape[0]:
        return ArrayImage(np.moveaxis(array, -1, 0), channels_last=True)
    return ArrayImage(array, tensor=is_tensor(value))


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Views):
        raise TypeError("no built-in step can follow MultiCrop: put it into each view's Compose")
    array = to_numpy(value.render() if isinstance(value, PlannedImage) else plain(value))
    if array.ndim < 2:
        raise TypeError(f"a transform needs a PIL image or an array, not {type(value).__name__}")
    return array


def stands_for_tensor(value: object) -> bool:
    """Return whether a built-in step has made this array where torchvision's makes a tensor."""
    return isinstance(value, DeferredImage) or (
        isinstance(value, ArrayImage) and (not value.channels_last or value.dtype is not None)
    )


def is_tensor(value: object) -> bool:
    if isinstance(value, ArrayImage):
        return value.tensor
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensor(array: NDArray[Any]) -> Any:
    return to_torch(np.require(array, requirements=["C", "W"]))


def for_torchvision(value: Any) -> Any:
    """Return the value for a torchvision step. Those need tensors: v2 silently ignores arrays."""
    if isinstance(value, Views):
        return list(map(for_torchvision, value))
    if not stands_for_tensor(value):
        return plain(value)
    if value.channels_last:
        raise TypeError(
            "torchvision's steps need (C, H, W), but this array is (H, W, C): use shmloader's "
            "steps after ToTensor(channels_last=True)"
        )
    return as_tensor(as_array(value))


def plain(value: Any) -> Any:
    """Return the value as a PIL image or an array, for code outside this package."""
    if isinstance(value, PlannedImage):
        return value.to_pil()
    if isinstance(value, Deferred):
        return value.compute()
    if isinstance(value, Views):
        return list(map(plain, value))
    return value.to_array() if isinstance(value, ArrayImage) else value
