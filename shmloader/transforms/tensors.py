"""Steps that turn an image into a channels-first NumPy array, and normalise it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import OptionError
from ..imaging.picture import Picture
from ..imaging.plan import Form, Output
from . import arguments
from .compose import Step
from .values import Planes, Rendering, as_array, is_channels_first, is_tensor


class ToTensor(Step):
    """An image or (H, W, C) array to (C, H, W). uint8 becomes float32 from 0 to 1."""

    def _apply(self, value: Any) -> Rendering | Planes:
        if rendering := _join_plan(value, Form.FLOAT):
            return rendering
        array = _channels_first(value)
        if array.dtype == np.uint8:
            array = array.astype(np.float32) / np.float32(255)
        elif array.dtype == bool and isinstance(value, Image.Image | Picture):
            array = array.astype(np.float32)
        return Planes(array)


class PILToTensor(Step):
    """An image to (C, H, W), with its values and dtype unchanged."""

    def _apply(self, value: Any) -> Rendering | Planes:
        return _join_plan(value, Form.CHW) or Planes(_channels_first(value))


def _join_plan(value: Any, form: Form) -> Rendering | None:
    picture = Picture(value) if isinstance(value, Image.Image) else value
    return Rendering(picture, form) if isinstance(picture, Picture) and picture.is_rgb else None


def _channels_first(value: Any) -> NDArray[Any]:
    if is_tensor(value) or (is_channels_first(value) and as_array(value).ndim == 3):
        raise TypeError("ToTensor and PILToTensor take an image, but this is a tensor already")
    return np.atleast_3d(as_array(value)).transpose(2, 0, 1).copy()


class Normalize(Step):
    """(value - mean) / std for each channel. The input is never changed, whatever `inplace` is."""

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        self.mean = arguments.real_numbers("mean", mean)
        self.std = arguments.real_numbers("std", std)
        self.inplace = inplace
        if not np.array(self.std, np.float32).all():
            raise OptionError(f"std must not be zero, but is {std!r}")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise OptionError(f"mean and std differ in length: {mean!r} and {std!r}")

    def _rgb_output(self) -> Output:
        mean, std = self.mean * 3, self.std * 3
        return Output(Form.FLOAT, (mean[0], mean[1], mean[2]), (std[0], std[1], std[2]))

    def _apply(self, value: Any) -> Rendering | Planes:
        channels = max(len(self.mean), len(self.std))
        unit_floats = isinstance(value, Rendering) and value.output == Output(Form.FLOAT)
        if unit_floats and channels in (1, 3):
            value.output = self._rgb_output()
            return value  # type: ignore[no-any-return]
        array = as_array(value)
        if array.dtype.kind != "f":
            raise TypeError(f"Normalize needs floats, not {array.dtype}: put ToTensor before it")
        if array.ndim < 3 or channels not in (1, array.shape[-3]):
            raise ValueError(f"Normalize needs shape ({channels}, H, W), not {array.shape}")
        shift, spread = (np.array(v, array.dtype).reshape(-1, 1, 1) for v in (self.mean, self.std))
        return Planes((array - shift) / spread, tensor=is_tensor(value))
