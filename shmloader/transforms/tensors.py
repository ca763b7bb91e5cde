"""Steps that turn an image into a NumPy array, and normalise it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..batch.dtypes import dtype_named, is_float
from ..errors import OptionError
from ..imaging.plan import Conversion, Form
from ..imaging.planned import PlannedImage
from ..imaging.program import Operation
from ..migrations import ToTensorDefaults
from ..options import flag
from . import arguments
from .step import Step
from .values import ArrayImage, as_array, as_image, is_tensor, stands_for_tensor


@functools.lru_cache(64)
def _to_floats(dtype: str, channels_last: bool) -> Operation:
    floats = Conversion(Form.FLOAT, dtype=dtype_named(dtype), channels_last=channels_last)
    return Operation(conversion=floats)


@functools.lru_cache(64)
def _normalising(given: Conversion, mean: Any, std: Any) -> Operation | None:
    """Return None unless `given` makes floats from 0 to 1, and the values fit three channels."""
    is_unit = (given.form, given.mean, given.std) == (Form.FLOAT, (0, 0, 0), (1, 1, 1))
    if not is_unit or max(len(mean), len(std)) not in (1, 3):
        return None
    return Operation(conversion=given._replace(mean=(mean * 3)[:3], std=(std * 3)[:3]))


class ToTensor(Step, ToTensorDefaults):
    """Turns an image or an (H, W, C) array into a NumPy array of floats, by default (C, H, W).

    Levels from 0 to 255 become values from 0 to 1. Built-in steps that follow, such as Normalize,
    keep the dtype and the order of the axes. They compute in float32, and their result is rounded
    once. A function of your own is given the rounded array.

    Args:
        dtype: "float32", "float16" or "bfloat16", or NumPy's or torch's dtype of that name.
            bfloat16 needs the package ml_dtypes.
        channels_last: Whether the result is (H, W, C).

    Raises:
        OptionError: An argument is invalid, or bfloat16 is asked for without ml_dtypes.
        TypeError: When called, the input is no image, or is a tensor already.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.ToTensor()(Image.new("RGB", (1, 1), "red")).tolist()
        [[[1.0]], [[0.0]], [[0.0]]]
        >>> T.ToTensor("float16", channels_last=True)(Image.new("RGB", (1, 1), "red"))
        array([[[1., 0., 0.]]], dtype=float16)
    """

    def __init__(self, dtype: Any = "float32", channels_last: bool = False) -> None:
        self.dtype = arguments.float_name(dtype)
        self.channels_last = flag("channels_last", channels_last)

    def _operation(self, given: Conversion | None) -> Operation | None:
        return None if given else _to_floats(self.dtype, self.channels_last)

    def _compute(self, value: Any) -> ArrayImage:
        array, dtype = _channels_first(value), dtype_named(self.dtype)
        if array.dtype == np.uint8:
            array = array.astype(np.float32) / np.float32(255)
        elif array.dtype == bool and isinstance(value, Image.Image | PlannedImage):
            array = array.astype(np.float32)
        if self.dtype == "float32":  # as in torchvision, other types than uint8 stay as they are
            dtype = array.dtype
        return ArrayImage(array, self.channels_last, dtype=dtype)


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

    def _operation(self, given: Conversion | None) -> Operation | None:
        return None if given else Operation(conversion=Conversion(Form.CHW))

    def _compute(self, value: Any) -> ArrayImage:
        return ArrayImage(_channels_first(value))


def _channels_first(value: Any) -> NDArray[Any]:
    if is_tensor(value) or (stands_for_tensor(value) and as_array(value).ndim == 3):
        raise TypeError("ToTensor and PILToTensor take an image, but this is a tensor already")
    return np.atleast_3d(as_array(value)).transpose(2, 0, 1).copy()


class Normalize(Step):
    """Computes (value - mean) / std for each channel of an array of floats.

    The result has the input's dtype and order of axes. An array that does not come straight from
    a built-in step is (H, W, C) if C is at most 4 and H is more, and otherwise (..., C, H, W).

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

    def _operation(self, given: Conversion | None) -> Operation | None:
        return _normalising(given, tuple(self.mean), tuple(self.std)) if given else None

    def _compute(self, value: Any) -> ArrayImage:
        image, channels = as_image(value), max(len(self.mean), len(self.std))
        if not isinstance(image, ArrayImage):
            image = ArrayImage(as_array(image))
        elif channels > 4 and not stands_for_tensor(image):  # many channels, and a narrow image
            image = ArrayImage(image.to_array())
        array = image.array
        if not is_float(array.dtype):
            raise TypeError(f"Normalize needs floats, not {array.dtype}: put ToTensor before it")
        if array.ndim < 3 or channels not in (1, array.shape[-3]):
            wanted = f"H, W, {channels}" if image.channels_last else f"{channels}, H, W"
            raise ValueError(f"Normalize needs shape ({wanted}), not {as_array(image).shape}")
        wide = array.astype(np.float32) if array.itemsize < 4 else array
        shift, spread = (np.array(v, wide.dtype).reshape(-1, 1, 1) for v in (self.mean, self.std))
        dtype = array.dtype if image.dtype is None else image.dtype
        return replace(image, array=(wide - shift) / spread, dtype=dtype)
