"""An image on which crops, flips and a resize are only noted, until its pixels are needed."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import pillow
from .plan import Plan

# "hwc" and "chw" are uint8; "float" is float32 CHW, (level / 255 - mean) / std.
Form = Literal["hwc", "chw", "float"]
Triple = tuple[float, float, float]


class Picture:
    def __init__(self, source: Image.Image) -> None:
        self._source = source
        self._plan = Plan.whole(*source.size)

    @classmethod
    def open(cls, data: pillow.Data, *, exif_transpose: bool) -> Picture:
        return cls(pillow.decode(data, exif_transpose))

    @property
    def size(self) -> tuple[int, int]:
        return self._plan.x.size, self._plan.y.size

    @property
    def is_rgb(self) -> bool:
        return self._source.mode == "RGB"

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        x, y, resample = self._plan
        self._plan = Plan(x.cropped(left, width), y.cropped(top, height), resample)

    def flip(self, *, vertical: bool) -> None:
        x, y, resample = self._plan
        self._plan = Plan(x, y.flipped(), resample) if vertical else Plan(x.flipped(), y, resample)

    def resize(self, width: int, height: int, resample: Image.Resampling) -> None:
        if (width, height) == self.size:
            return
        if self._plan.resample is not None:  # two resizes are not one: each rounds
            self.replace(self.to_pil())
        self._plan = Plan(self._plan.x.resized(width), self._plan.y.resized(height), resample)

    def replace(self, source: Image.Image) -> None:
        self._source, self._plan = source, Plan.whole(*source.size)

    def to_pil(self) -> Image.Image:
        return pillow.render(self._source, self._plan)

    def write(self, out: NDArray[Any], form: Form, mean: Triple, std: Triple) -> None:
        """Put the pixels of an RGB picture into `out`."""
        pixels = np.asarray(self.to_pil())
        out[...] = pixels if form == "hwc" else pixels.transpose(2, 0, 1)
        if form == "float":
            out /= np.float32(255)
            out -= np.array(mean, np.float32)[:, None, None]
            out /= np.array(std, np.float32)[:, None, None]
