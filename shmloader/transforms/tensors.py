"""Steps that turn an image into a channels-first NumPy array, and normalise it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import OptionError
from ..imaging.plan import Conversion, Form
from ..imaging.planned import PlannedImage
from . import arguments
from .compose import Step, StepOutput
from .values import ArrayImage, PlannedArray, as_array, is_channels_first, is_tensor


class ToTensor(Step):
    """Turns an image or an (H, W, C) array into a (C, H, W) NumPy array. It has no arguments.

    Levels from 0 to 255 become float32 values from 0 to 1.

    Raises:
        TypeError: When called, the input is no image, or is a tensor already.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.ToTensor()(Image.new("RGB", (1, 1), "red")).tolist()
        [[[1.0]], [[0.0]], [[0.0]]]
    """

    _is_random = False

    def _output(self, given: StepOutput) -> StepOutput:
        return given._replace(dtype="float32")

    def _apply(self, value: Any) -> PlannedArray | ArrayImage:
        if planned := _join_plan(value, Form.FLOAT):
            return planned
        array = _channels_first(value)
        if array.dtype == np.uint8:
            array = array.astype(np.float32) / np.float32(255)
        elif array.dtype == bool and isinstance(value, Image.Image | PlannedImage):
            array = array.astype(np.float32)
        return ArrayImage(array)


class PILToTensor(Step):
    """Turns an image into a (C, H, W) NumPy array with the same values. It has no arguments.

    Raises:
        TypeError: When called, the input is no image, or is a tensor already.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.PILToTensor()(Image.new("RGB", (1, 1), "red")).tolist()
        [[[255]], [[0]], [[0]]]
    """

    _is_random = False

    def _output(self, given: StepOutput) -> StepOutput:
        return given._replace(dtype="uint8")

    def _apply(self, value: Any) -> PlannedArray | ArrayImage:
        return _join_plan(value, Form.CHW) or ArrayImage(_channels_first(value))


def _join_plan(value: Any, form: Form) -> PlannedArray | None:
    image = PlannedImage(value) if isinstance(value, Image.Image) else value
    joins = isinstance(image, PlannedImage) and image.is_rgb
    return PlannedArray(image, Conversion(form)) if joins else None


def _channels_first(value: Any) -> NDArray[Any]:
    if is_tensor(value) or (is_channels_first(value) and as_array(value).ndim == 3):
        raise TypeError("ToTensor and PILToTensor take an image, but this is a tensor already")
    return np.atleast_3d(as_array(value)).transpose(2, 0, 1).copy()


class Normalize(Step):
    """Computes (value - mean) / std for each channel of a (C, H, W) array of floats.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        inplace: It is accepted as in torchvision, but the input is never changed.

    Raises:
        OptionError: `std` holds a zero, or differs from `mean` in length.
        TypeError: When called, the input does not hold floats. Put ToTensor first.
        ValueError: When called, the input has another number of channels.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.Normalize(0.5, 0.5)(T.ToTensor()(Image.new("RGB", (1, 1), "red"))).tolist()
        [[[1.0]], [[-1.0]], [[-1.0]]]
    """

    _is_random = False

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

    def _output(self, given: StepOutput) -> StepOutput:
        return given._replace(dtype=given.dtype or "float32")

    def _rgb_conversion(self) -> Conversion:
        mean, std = self.mean * 3, self.std * 3
        return Conversion(Form.FLOAT, (mean[0], mean[1], mean[2]), (std[0], std[1], std[2]))

    def _apply(self, value: Any) -> PlannedArray | ArrayImage:
        channels = max(len(self.mean), len(self.std))
        unit_floats = isinstance(value, PlannedArray) and value.conversion == Conversion(Form.FLOAT)
        if unit_floats and channels in (1, 3):
            return PlannedArray(value.image, self._rgb_conversion())
        array = as_array(value)
        if array.dtype.kind != "f":
            raise TypeError(f"Normalize needs floats, not {array.dtype}: put ToTensor before it")
        if array.ndim < 3 or channels not in (1, array.shape[-3]):
            raise ValueError(f"Normalize needs shape ({channels}, H, W), not {array.shape}")
        shift, spread = (np.array(v, array.dtype).reshape(-1, 1, 1) for v in (self.mean, self.std))
        return ArrayImage((array - shift) / spread, tensor=is_tensor(value))
