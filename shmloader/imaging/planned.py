"""An image whose crops, flips and resize are recorded, and run when its pixels are needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..diagnostics import fallbacks
from ..errors import ImageError
from . import engines, native, pillow
from .encoded import Decoded, Encoded, Pixels
from .plan import Conversion, Form, Plan


class PlannedImage:
    """A source image and a plan. It is immutable: each operation returns a new PlannedImage."""

    __slots__ = ("_info", "_native", "_plan", "_source")

    def __init__(
        self,
        source: Image.Image | Encoded,
        plan: Plan | None = None,
        info: Mapping[Any, Any] | None = None,
    ) -> None:
        """`info` is the metadata that `to_pil` gives the image, if `source` is not decoded yet."""
        self._source = source
        self._plan = plan or Plan.whole(*source.size)
        self._info = source.info if isinstance(source, Image.Image) else info or {}
        self._native = engines.native.get()

    @classmethod
    def open(cls, data: pillow.Data, *, exif_transpose: bool) -> PlannedImage:
        """Open a file's bytes as an RGB image. `data` must not change until the plan has run."""
        if not engines.native.get():
            return cls(pillow.decode(data, exif_transpose))
        if file := native.recognise(data, exif_transpose):
            return cls(file)
        return cls(_fall_back(data, exif_transpose))

    @classmethod
    def of_pixels(cls, pixels: Pixels) -> PlannedImage:
        return cls(Decoded(pixels) if engines.native.get() else Image.fromarray(pixels))

    @property
    def size(self) -> tuple[int, int]:
        return self._plan.size

    @property
    def is_rgb(self) -> bool:
        return isinstance(self._source, Encoded) or self._source.mode == "RGB"

    def crop(self, left: int, top: int, width: int, height: int) -> PlannedImage:
        x, y, resample = self._plan
        return self._with(Plan(x.cropped(left, width), y.cropped(top, height), resample))

    def flip(self, *, vertical: bool) -> PlannedImage:
        x, y, resample = self._plan
        x, y = (x, y.flipped()) if vertical else (x.flipped(), y)
        return self._with(Plan(x, y, resample))

    def resize(self, width: int, height: int, resample: Image.Resampling) -> PlannedImage:
        if (width, height) == self.size:
            return self
        x, y, earlier = self._plan
        if earlier is not None:  # two resizes cannot be merged, because each one rounds
            return PlannedImage(self.to_pil()).resize(width, height, resample)
        return self._with(Plan(x.resized(width), y.resized(height), resample))

    def to_pil(self) -> Image.Image:
        # With no resize to speed up, the kernels would only add two copies.
        gains = self._native and self.is_rgb and self._plan.resample is not None
        if isinstance(self._source, Image.Image) and not gains:
            return pillow.render(self._source, self._plan)
        pixels = np.empty((*self.size[::-1], 3), np.uint8)
        self.write(pixels, Conversion(Form.HWC))
        image = Image.fromarray(pixels)
        image.info.update(self._info)
        return image

    def undamaged_pixels(self) -> Pixels | None:
        """Return the pixels, or None for a damaged file, where a smaller crop might still load."""
        pixels, source = np.empty((*self.size[::-1], 3), np.uint8), self._source
        if not isinstance(source, Encoded):
            self.write(pixels, Conversion(Form.HWC))
        elif not native.write_encoded(source, self._plan, pixels, Conversion(Form.HWC)):
            return None
        return pixels

    def write(self, out: NDArray[Any], conversion: Conversion) -> None:
        """Run the plan on an RGB image, and put the result into `out`."""
        source = self._source
        if isinstance(source, Encoded):
            if native.write_encoded(source, self._plan, out, conversion):
                return
            image = _fall_back(source.data, exif_transpose=source.orientation != 1)
            if image.size != source.size:
                raise ImageError("damaged image: its header gives two different sizes")
            source = self._source = image  # the same pixels, kept so as to decode only once
        write = native.write_image if self._native else pillow.write
        write(source, self._plan, out, conversion)

    def _with(self, plan: Plan) -> PlannedImage:
        return PlannedImage(self._source, plan, self._info)


def _fall_back(data: pillow.Data, exif_transpose: bool) -> Image.Image:
    image = pillow.decode(data, exif_transpose)
    fallbacks.note()
    return image
