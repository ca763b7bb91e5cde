"""What travels between known steps. Any other callable gets a PIL image or an array instead.

Picture  --ToTensor-->  Rendering  --any step that cannot join the plan-->  Planes
(a plan)                (a plan, and the form of its result)                (an array)
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..deferred import Deferred
from ..imaging.picture import Picture
from ..imaging.plan import Form, Output


class Rendering(Deferred):
    """An RGB picture on its way to being an array."""

    def __init__(self, picture: Picture, form: Form) -> None:
        width, height = picture.size
        self.shape = (height, width, 3) if form == Form.HWC else (3, height, width)
        self.dtype = np.dtype(np.float32 if form == Form.FLOAT else np.uint8)
        self.output = Output(form)
        self.picture = picture

    def write(self, out: NDArray[Any]) -> None:
        self.picture.write(out, self.output)


class Planes:
    """An array with Picture's operations. It is kept as (..., H, W) however it came."""

    def __init__(
        self, array: NDArray[Any], *, channels_last: bool = False, tensor: bool = False
    ) -> None:
        self.tensor = tensor  # it came as a torch tensor, and leaves as one
        self.array = np.moveaxis(array, -1, 0) if channels_last else array
        self.channels_last = channels_last

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[-1], self.array.shape[-2]

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        self.array = self.array[..., top : top + height, left : left + width]

    def flip(self, *, vertical: bool) -> None:
        self.array = np.flip(self.array, -2 if vertical else -1)

    def resize(self, width: int, height: int, resample: Image.Resampling) -> None:
        if (width, height) == self.size:
            return
        source = self.array if self.array.dtype == np.uint8 else self.array.astype(np.float32)
        planes = source.reshape(-1, *source.shape[-2:])
        images = [Image.fromarray(plane).resize((width, height), resample) for plane in planes]
        resized = np.stack([np.asarray(image) for image in images])
        if resized.dtype.kind == "f" and self.array.dtype.kind != "f":
            resized = resized.round()
        self.array = resized.astype(self.array.dtype).reshape(*source.shape[:-2], height, width)

    def to_array(self) -> Any:
        array = np.moveaxis(self.array, 0, -1) if self.channels_last else self.array
        return as_tensor(array) if self.tensor else np.ascontiguousarray(array)


Canvas = Picture | Planes


def as_canvas(value: Any) -> Canvas:
    if isinstance(value, Picture | Planes):
        return value
    if isinstance(value, Image.Image):
        return Picture(value)
    if isinstance(value, Rendering):
        return Planes(value.compute())
    array = as_array(value)
    if is_tensor(value):
        return Planes(array, tensor=True)
    interleaved = array.ndim == 3 and array.shape[2] <= 4 < array.shape[0]
    return Planes(array, channels_last=interleaved)


def as_array(value: Any) -> NDArray[Any]:
    array = np.asarray(plain(value))
    if array.ndim < 2:
        raise TypeError(f"a transform needs a PIL image or an array, not {type(value).__name__}")
    return array


def is_channels_first(value: object) -> bool:
    """Whether an earlier known step has left it so."""
    return isinstance(value, Rendering) or (isinstance(value, Planes) and not value.channels_last)


def is_tensor(value: object) -> bool:
    if isinstance(value, Planes):
        return value.tensor
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensor(array: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(np.require(array, requirements=["C", "W"]))


def for_torchvision(value: Any) -> Any:
    """Its steps want a tensor where ours have made one, and v2 passes over an array in silence."""
    return as_tensor(as_array(value)) if is_channels_first(value) else plain(value)


def plain(value: Any) -> Any:
    """The value as code outside this package knows it."""
    if isinstance(value, Picture):
        return value.to_pil()
    if isinstance(value, Rendering):
        return value.compute()
    return value.to_array() if isinstance(value, Planes) else value
