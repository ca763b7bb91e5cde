"""Checks the steps' arguments, which may have any of the forms that torchvision accepts."""

from __future__ import annotations

import enum
import math
import numbers
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL.Image import Resampling

from ..batch.dtypes import dtype_named
from ..errors import OptionError
from ..imaging.plan import SUPPORT
from ..options import whole_number

Size = int | Sequence[int]


class InterpolationMode(enum.Enum):
    """The filters for resizing, named as in torchvision. Steps also accept their values as strings.

    Raises:
        ValueError: `InterpolationMode(value)` is given no known name.

    Example:
        >>> from shmloader import transforms as T
        >>> T.Resize(256, T.InterpolationMode.BICUBIC).interpolation.value
        'bicubic'
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BOX = "box"
    BILINEAR = "bilinear"
    HAMMING = "hamming"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


Interpolation = enum.Enum | str | int

_FILTERS: dict[object, Resampling] = {
    **{resample.value: resample for resample in SUPPORT},
    **{resample.name.lower(): resample for resample in SUPPORT},
    "nearest-exact": Resampling.NEAREST,
}


def resampling(interpolation: Interpolation) -> Resampling:
    """Return Pillow's filter for a name, or for a member of our, torchvision's or Pillow's enum."""
    try:
        return _FILTERS[getattr(interpolation, "value", interpolation)]
    except (KeyError, TypeError):
        names = ", ".join(repr(mode.value) for mode in InterpolationMode)
        raise OptionError(f"interpolation must be one of {names}, not {interpolation!r}") from None


def shown(value: object) -> str:
    """Return an argument as a step's repr shows it: a filter by its name, and with no address."""
    if isinstance(value, enum.Enum):
        return repr(value.value if isinstance(value.value, str) else value.name.lower())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def float_name(dtype: Any) -> str:
    """Return the name of a float type that is given by name, or as NumPy's or torch's dtype."""
    name = str(dtype).removeprefix("torch.")
    with suppress(TypeError, ValueError, SyntaxError):
        name = np.dtype(dtype).name
    if name not in ("float32", "float16", "bfloat16"):
        raise OptionError(
            f'dtype must be "float32", "float16" or "bfloat16", not {dtype!r}. For uint8, use '
            "PILToTensor, or no such step for (H, W, C)."
        )
    dtype_named(name)  # it raises now if a package is missing
    return name


def whole_numbers(name: str, value: Any, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if len(values) not in counts:
        raise OptionError(f"{name} takes {' or '.join(map(str, counts))} numbers, not {value!r}")
    return tuple(whole_number(name, number, least) for number in values)


def height_and_width(size: Size) -> tuple[int, int]:
    sides = whole_numbers("size", size, (1, 2), 1)
    return sides[0], sides[-1]


def real_numbers(name: str, value: Any) -> tuple[float, ...]:
    try:
        values = tuple(np.asarray(value, np.float64).reshape(-1).tolist())
    except (TypeError, ValueError):
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise OptionError(f"{name} must be finite numbers, not {value!r}")
    return values


def counted_numbers(name: str, value: Any, counts: tuple[int, ...]) -> tuple[float, ...]:
    values = real_numbers(name, value)
    if len(values) not in counts:
        wanted = "1 number" if counts == (1,) else f"{' or '.join(map(str, counts))} numbers"
        raise OptionError(f"{name} takes {wanted}, not {value!r}")
    return values


def bounds(name: str, value: Sequence[float], *, from_zero: bool = False) -> tuple[float, float]:
    values = real_numbers(name, value)
    if len(values) == 2:
        low, high = values
        if 0 <= low <= high and (high if from_zero else low) > 0:
            return low, high
    raise OptionError(f"{name} must be (low, high), positive and in that order, not {value!r}")


def probability(p: Any) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise OptionError(f"p must be a probability from 0 to 1, not {p!r}")
    return float(p)
