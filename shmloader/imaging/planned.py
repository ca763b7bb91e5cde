"""An image whose crops, flips and resize are recorded, and run when its pixels are needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..diagnostics import decodes, timing
from ..errors import ImageError
from . import engines, native, pillow
from .encoded import Decoded, Encoded, Pixels
from .jpeg import Jpeg
from .lazy import pending
from .lazy.sources import JpegSource
from .modes import Colour
from .plan import Conversion, Form, Plan


class PlannedImage:
    """A source image and a plan. It is immutable: each operation returns a new PlannedImage."""

    __slots__ = ("_info", "_native", "_plan", "_source")

    def __init__(
        self,
        source: Image.Image | Encoded,
        plan: Plan | None = None,
        info: Callable[[], pillow.Info] | None = None,
    ) -> None:
        """`info` returns the metadata for `to_pil`. With None, a PIL source keeps its own.

        It is a function because only a user's step needs metadata, and reading it takes time.
        """
        self._source = source
        self._plan = plan or Plan.whole(*source.size)
        self._info = info
        self._native = engines.native.get()

    @classmethod
    @timing.timed(timing.DECODING)
    def open(
        cls,
        data: pillow.Data,
        *,
        exif_transpose: bool,
        mode: str = "RGB",
        background: Colour | None = None,
    ) -> PlannedImage:
        """Open a file's bytes as an image. `data` must not change until the plan has run."""
        natively = engines.native.get()
        file = native.recognise(data, exif_transpose) if natively and mode == "RGB" else None
        if file and not (background and file.has_transparency):
            decodes.note_native()
            return cls(file, info=lambda: pillow.info_for_steps(file.info(), exif_transpose))
        image = _decode_with_pillow(data, exif_transpose, mode, background)
        if natively:
            decodes.note_pillow()
        return cls(image, info=lambda: pillow.info_for_steps(image.info, exif_transpose))

    @classmethod
    def of_pixels(cls, pixels: Pixels, info: Callable[[], pillow.Info] = dict) -> PlannedImage:
        """Return the image in an array of shape (H, W), (H, W, 3) or (H, W, 4)."""
        natively = engines.native.get() and pixels.shape[2:] == (3,)
        return cls(Decoded(pixels) if natively else Image.fromarray(pixels), info=info)

    @property
    def size(self) -> tuple[int, int]:
        return self._plan.size

    @property
    def mode(self) -> str:
        return "RGB" if isinstance(self._source, Encoded) else self._source.mode

    @property
    def is_rgb(self) -> bool:
        return isinstance(self._source, Encoded) or self._source.mode == "RGB"

    @property
    def is_native(self) -> bool:
        """Whether the source is a file or an array of the native engine, and no PIL image."""
        return isinstance(self._source, Encoded)

    @property
    def jpeg(self) -> Jpeg | None:
        """The source, if it is a JPEG file of the native engine."""
        return self._source if isinstance(self._source, Jpeg) else None

    def info(self) -> pillow.Info:
        """Return the image's metadata, in a dict that the caller may change."""
        if self._info:
            return self._info()
        return dict(self._source.info) if isinstance(self._source, Image.Image) else {}

    def crop(self, left: int, top: int, width: int, height: int) -> PlannedImage:
        return self._with(self._plan.cropped(left, top, width, height))

    def flip(self, *, vertical: bool) -> PlannedImage:
        return self._with(self._plan.flipped(vertical=vertical))

    def resize(self, width: int, height: int, resample: Image.Resampling) -> PlannedImage:
        if (width, height) == self.size:
            return self
        if self._plan.resample is not None:
            return PlannedImage(self.render(), info=self.info).resize(width, height, resample)
        return self._with(self._plan.resized(width, height, resample))

    def edit(self, change: Callable[..., Image.Image], *arguments: Any) -> PlannedImage:
        """Return the result of `change(image, *arguments)`, with this image's metadata.

        `change` is given a PIL image, which it must neither alter nor keep. If images may be
        lazy, the pixels stay in our own arrays.
        """
        is_lazy = self.is_rgb and pending.is_enabled()
        result = change(pending.image_of(self.pixels()) if is_lazy else self.render(), *arguments)
        if result.mode == "RGB" and (lazy := pending.Pending.of(result)):
            return self.with_pixels(lazy.pixels())
        return PlannedImage(result, info=self._info or self.info)

    def decoded(self) -> PlannedImage:
        """Return an equal image whose pixels are in memory, for several plans to share."""
        source = self._source
        if isinstance(source, Encoded):
            is_as_stored = source.orientation == 1 and self._is_whole()
            if is_as_stored and (pixels := source.region((0, 0, *source.size))) is not None:
                return self.with_pixels(pixels)
        elif not (self._native and self.is_rgb):
            return PlannedImage(self.render(), info=self._info or self.info)
        return self.with_pixels(self.pixels())

    def pixels(self) -> Pixels:
        """Run the plan, and return a contiguous array. It must not be changed."""
        source = self._source
        if not self.is_rgb:
            return np.asarray(self.render())
        if isinstance(source, Decoded) and self._is_whole():
            return np.ascontiguousarray(source.region((0, 0, *source.size)))
        pixels = np.empty((*self.size[::-1], 3), np.uint8)
        self.write(pixels, Conversion(Form.HWC))
        return pixels

    def with_pixels(self, pixels: Pixels) -> PlannedImage:
        """Return an image with these pixels, and this image's metadata."""
        return self.of_pixels(pixels, self._info or self.info)

    @timing.timed(timing.PLAN)
    def to_pil(self) -> Image.Image:
        """Return the image for a user's code. It is the same whichever way it was decoded."""
        image = self.render()
        if image is self._source:
            if not self._info:  # it is the user's own
                return image
            image = image.copy()  # the source may be read-only, or an ImageFile with its own EXIF
        image.info = self.info()
        return image

    @timing.timed(timing.PLAN)
    def render(self) -> Image.Image:
        """Run the plan, and return an image of which only the pixels may be used."""
        if pending.is_enabled() and (jpeg := JpegSource.of(self._source)):
            return pending.Pending(jpeg, self._plan, "RGB").to_image()
        # With no resize to speed up, the kernels would only add two copies.
        gains = self._native and self.is_rgb and self._plan.resample is not None
        if isinstance(self._source, Image.Image) and not gains:
            return pillow.render(self._source, self._plan)
        pixels = np.empty((*self.size[::-1], 3), np.uint8)
        self.write(pixels, Conversion(Form.HWC))
        return pending.image_of(pixels) if pending.is_enabled() else Image.fromarray(pixels)

    @timing.timed(timing.PLAN)
    def undamaged_pixels(self) -> Pixels | None:
        """Return the pixels, or None for a damaged file, where a smaller crop might still load."""
        if not self.is_rgb:
            return np.asarray(self.render())
        pixels, source = np.empty((*self.size[::-1], 3), np.uint8), self._source
        if not isinstance(source, Encoded):
            self.write(pixels, Conversion(Form.HWC))
        elif not native.write_encoded(source, self._plan, pixels, Conversion(Form.HWC)):
            return None
        return pixels

    @timing.timed(timing.PLAN)
    def write(self, out: NDArray[Any], conversion: Conversion) -> None:
        """Run the plan on an RGB image, and put the result into `out`."""
        source = self._source
        if isinstance(source, Encoded):
            if native.write_encoded(source, self._plan, out, conversion):
                return
            image = _decode_with_pillow(source.data, exif_transpose=source.orientation != 1)
            decodes.note_declined()
            if image.size != source.size:
                raise ImageError("damaged image: its header gives two different sizes")
            source = self._source = image  # the same pixels, kept so as to decode only once
        write = native.write_image if self._native else pillow.write
        write(source, self._plan, out, conversion)

    def _is_whole(self) -> bool:
        return self._plan == Plan.whole(*self._source.size)

    def _with(self, plan: Plan) -> PlannedImage:
        return PlannedImage(self._source, plan, self._info)


def _decode_with_pillow(
    data: pillow.Data, exif_transpose: bool, mode: str = "RGB", background: Colour | None = None
) -> Image.Image:
    with pending.suspended():
        return pillow.decode(data, exif_transpose, mode, background)
