"""Plans, which describe any sequence of crops and flips with at most one resize."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

Box = tuple[int, int, int, int]  # left, top, right, bottom, as in Pillow

# The radius of each filter, in source pixels at scale 1.
SUPPORT = {
    Resampling.NEAREST: 0.5,
    Resampling.BOX: 0.5,
    Resampling.BILINEAR: 1.0,
    Resampling.HAMMING: 1.0,
    Resampling.BICUBIC: 2.0,
    Resampling.LANCZOS: 3.0,
}


class TorchFilter(enum.IntEnum):
    """torch's antialiased filters for uint8. They have Pillow's curves, but coarser weights."""

    LANCZOS = 6
    BILINEAR = 7
    BICUBIC = 8


Filter = Resampling | TorchFilter
_RADIUS: dict[int, float] = {
    **{int(each): radius for each, radius in SUPPORT.items()},
    **{each: SUPPORT[Resampling[each.name]] for each in TorchFilter},
}


class Axis(NamedTuple):
    """The operations along one axis. They are applied in the order of the fields."""

    start: int  # take `length` source pixels from here,
    length: int
    flip_before: bool
    scaled: int  # resize them to this many,
    offset: int  # keep `size` of those from here
    size: int
    flip_after: bool

    @classmethod
    def whole(cls, length: int) -> Axis:
        """Return an axis that leaves `length` pixels unchanged."""
        return cls(0, length, False, length, 0, length, False)

    def cropped(self, offset: int, size: int) -> Axis:
        if self.flip_after:
            offset = self.size - offset - size
        return Axis(*self[:4], self.offset + offset, size, self.flip_after)

    def flipped(self) -> Axis:
        return Axis(*self[:6], not self.flip_after)

    def mirrored(self, whole_length: int) -> Axis:
        """Return the axis that gives the same result from a mirrored source."""
        start = whole_length - self.start - self.length
        return Axis(start, self.length, not self.flip_before, *self[3:])

    def resized(self, size: int) -> Axis:
        """Return this axis followed by a resize to `size`. It must not have a resize yet."""
        return Axis(self.start + self.offset, self.size, self.flip_after, size, 0, size, False)

    def needed(self, support: float) -> tuple[int, int]:
        """Return the range of source pixels that the result depends on, for a filter's radius."""
        low, high = self.offset, self.offset + self.size
        if self.scaled != self.length:
            scale = self.length / self.scaled
            reach = support * max(scale, 1.0) + 1
            low = max(0, math.floor(low * scale - reach))
            high = min(self.length, math.ceil(high * scale + reach))
        if self.flip_before:
            low, high = self.length - high, self.length - low
        return self.start + low, self.start + high


class Plan(NamedTuple):
    """The operations that turn a source image into the result. It is immutable."""

    x: Axis
    y: Axis
    resample: Filter | None = None  # None until there is a resize

    @classmethod
    @functools.lru_cache(256)
    def whole(cls, width: int, height: int) -> Plan:
        """Return a plan that leaves an image of this size unchanged."""
        return cls(Axis.whole(width), Axis.whole(height))

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the result."""
        return self.x.size, self.y.size

    def cropped(self, left: int, top: int, width: int, height: int) -> Plan:
        return Plan(self.x.cropped(left, width), self.y.cropped(top, height), self.resample)

    def flipped(self, *, vertical: bool) -> Plan:
        x, y, resample = self
        return Plan(x, y.flipped(), resample) if vertical else Plan(x.flipped(), y, resample)

    def resized(self, width: int, height: int, resample: Filter) -> Plan:
        """Add the resize. A second one needs a new plan, because each resize rounds."""
        return Plan(self.x.resized(width), self.y.resized(height), resample)

    def needed(self) -> Box:
        """Return the part of the source that the result depends on."""
        support = 0.0 if self.resample is None else _RADIUS[self.resample]
        (left, right), (top, bottom) = self.x.needed(support), self.y.needed(support)
        return left, top, right, bottom


class Form(enum.IntEnum):
    """The axis order and data type of an output array."""

    HWC = 0  # uint8
    CHW = 1  # uint8
    FLOAT = 2  # (level / 255 - mean) / std, computed in float32


FLOAT32 = np.dtype(np.float32)


class Conversion(NamedTuple):
    """The kind of array that a plan's result becomes."""

    form: Form
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    dtype: np.dtype[Any] = FLOAT32  # to which the floats are rounded
    channels_last: bool = False  # whether the floats are HWC, and not CHW
    table: bytes | None = None  # each channel's 256 results, if the formula does not give them

    @property
    def is_interleaved(self) -> bool:
        """Whether the array is HWC."""
        return self.form == Form.HWC or self.channels_last

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.form == Form.FLOAT else np.dtype(np.uint8)


INTERLEAVED = Conversion(Form.HWC)  # that of an image


@functools.lru_cache(64)
def table_for(conversion: Conversion) -> NDArray[Any] | None:
    """Return each channel's floats for all 256 levels, or None if the engines compute them.

    They compute only float32 CHW. A table needs no rounding of theirs, so it is always NumPy's.
    """
    is_computed = conversion.dtype == FLOAT32 and not (conversion.channels_last or conversion.table)
    return None if conversion.form != Form.FLOAT or is_computed else results_of(conversion)


def results_of(conversion: Conversion) -> NDArray[Any]:
    """Return what a conversion to floats makes of all 256 levels, with a row for each channel."""
    if conversion.table:
        return np.frombuffer(conversion.table, conversion.dtype).reshape(3, 256)
    shift, spread = (np.array(v, np.float32)[:, None] for v in (conversion.mean, conversion.std))
    with np.errstate(over="ignore"):  # the image may not have the levels that overflow
        unit = np.arange(256, dtype=np.float32) / np.float32(255)
        table: NDArray[Any] = ((unit - shift) / spread).astype(conversion.dtype)
    return table
