"""The values that built-in steps pass to each other. All of them are immutable.

    PlannedImage  --ToTensor-->  PlannedArray  --a step that cannot join the plan-->  ArrayImage

Any other function is given a PIL image or an array instead, which `plain` makes.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..batch.records import Deferred
from ..imaging.plan import Conversion, Form
from ..imaging.planned import PlannedImage


class PlannedArray(Deferred):
    """An RGB PlannedImage, and the kind of array that it is to become."""

    def __init__(self, image: PlannedImage, conversion: Conversion) -> None:
        width, height = image.size
        self.shape = (height, width, 3) if conversion.form == Form.HWC else (3, height, width)
        self.dtype = np.dtype(np.float32 if conversion.form == Form.FLOAT else np.uint8)
        self.image, self.conversion = image, conversion

    def write(self, out: NDArray[Any]) -> None:
        self.image.write(out, self.conversion)


@dataclass(frozen=True)
class ArrayImage:
    """An array with the operations of PlannedImage. `array` is always (..., H, W)."""

    array: NDArray[Any]
    channels_last: bool = False  # it came as (H, W, C), and leaves as that
    tensor: bool = False  # it came as a torch tensor, and leaves as one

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
        if resized.dtype.kind == "f" and self.array.dtype.kind != "f":
            resized = resized.round()
        shape = (*source.shape[:-2], height, width)
        return replace(self, array=resized.astype(self.array.dtype).reshape(shape))

    def to_array(self) -> Any:
        array = np.moveaxis(self.array, 0, -1) if self.channels_last else self.array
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
    if isinstance(value, Deferred):
        return ArrayImage(value.compute())
    array = as_array(value)
    if not is_tensor(value) and array.ndim == 3 and array.shape[2] <= 4 < array.shape[0]:
        return ArrayImage(np.moveaxis(array, -1, 0), channels_last=True)
    return ArrayImage(array, tensor=is_tensor(value))


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Views):
        raise TypeError("no built-in step can follow MultiCrop: put it into each view's Compose")
    array = np.asarray(value.render() if isinstance(value, PlannedImage) else plain(value))
    if array.ndim < 2:
        raise TypeError(f"a transform needs a PIL image or an array, not {type(value).__name__}")
    return array


def is_channels_first(value: object) -> bool:
    """Return whether the value is a (C, H, W) array that a built-in step has made."""
    return isinstance(value, Deferred) or (
        isinstance(value, ArrayImage) and not value.channels_last
    )


def is_tensor(value: object) -> bool:
    if isinstance(value, ArrayImage):
        return value.tensor
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensor(array: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(np.require(array, requirements=["C", "W"]))


def for_torchvision(value: Any) -> Any:
    """Return the value for a torchvision step. Those need tensors: v2 silently ignores arrays."""
    if isinstance(value, Views):
        return list(map(for_torchvision, value))
    return as_tensor(as_array(value)) if is_channels_first(value) else plain(value)


def plain(value: Any) -> Any:
    """Return the value as a PIL image or an array, for code outside this package."""
    if isinstance(value, PlannedImage):
        return value.to_pil()
    if isinstance(value, Deferred):
        return value.compute()
    if isinstance(value, Views):
        return list(map(plain, value))
    return value.to_array() if isinstance(value, ArrayImage) else value
