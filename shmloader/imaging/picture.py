"""An image on which crops, flips and a resize are only noted, until its pixels are needed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .. import fallbacks
from ..errors import ImageError
from . import engines, native, pillow
from .decoded import Decoded
from .encoded import Encoded, Pixels
from .plan import Form, Output, Plan


class Picture:
    def __init__(self, source: Image.Image | Encoded) -> None:
        self._source = source
        self._plan = Plan.whole(*source.size)
        self._native = engines.native.get()

    @classmethod
    def open(cls, data: pillow.Data, *, exif_transpose: bool) -> Picture:
        """`data` must stay as it is until the pixels have been taken."""
        if not engines.native.get():
            return cls(pillow.decode(data, exif_transpose))
        if file := native.recognise(data, exif_transpose):
            return cls(file)
        return cls(_fall_back(data, exif_transpose))

    @classmethod
    def of_pixels(cls, pixels: Pixels) -> Picture:
        return cls(Decoded(pixels) if engines.native.get() else Image.fromarray(pixels))

    @property
    def size(self) -> tuple[int, int]:
        return self._plan.x.size, self._plan.y.size

    @property
    def is_rgb(self) -> bool:
        return isinstance(self._source, Encoded) or self._source.mode == "RGB"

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
        source = self._source
        # With no resize to speed up, the kernels would only add two copies.
        gains = self._native and self.is_rgb and self._plan.resample is not None
        if isinstance(source, Image.Image) and not gains:
            return pillow.render(source, self._plan)
        pixels = np.empty((*self.size[::-1], 3), np.uint8)
        self.write(pixels, Output(Form.HWC))
        image = Image.fromarray(pixels)
        if isinstance(source, Image.Image):
            image.info.update(source.info)
        return image

    def undoubted_pixels(self) -> Pixels | None:
        """None for a damaged file, where a smaller crop might fare differently."""
        pixels, source = np.empty((*self.size[::-1], 3), np.uint8), self._source
        if not isinstance(source, Encoded):
            self.write(pixels, Output(Form.HWC))
        elif not native.write_encoded(source, self._plan, pixels, Output(Form.HWC)):
            return None
        return pixels

    def write(self, out: NDArray[Any], output: Output) -> None:
        """Put the pixels of an RGB picture into `out`."""
        source = self._source
        if isinstance(source, Encoded):
            if native.write_encoded(source, self._plan, out, output):
                return
            image = _fall_back(source.data, exif_transpose=source.orientation != 1)
            if image.size != source.size:
                raise ImageError("damaged image: its header gives two different sizes")
            source = self._source = image
        write = native.write_image if self._native else pillow.write
        write(source, self._plan, out, output)


def _fall_back(data: pillow.Data, exif_transpose: bool) -> Image.Image:
    image = pillow.decode(data, exif_transpose)
    fallbacks.note()
    return image
