"""An image whose crops, flips and resize are recorded, and run when its pixels are needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..diagnostics import decodes, timing
from ..errors import ImageError
from . import context, native, pillow
from .jpeg import Jpeg, SoundJpeg
from .modes import Colour
from .plan import INTERLEAVED, Conversion, Filter, Plan
from .sources import Encoded, Pixels, PixelSource


class PlannedImage:
    """A source and a plan. It is immutable: each operation returns a new PlannedImage.

    Our steps pass it on as it is. For a user's code, `hooks/pending.py` puts it into a PIL image.
    """

    __slots__ = ("_info", "_is_native", "plan", "source")

    def __init__(
        self,
        source: Image.Image | PixelSource,
        plan: Plan | None = None,
        info: Callable[[], pillow.Info] | None = None,
    ) -> None:
        """`info` returns the metadata for `to_pil`. With None, a PIL source keeps its own.

        It is a function because only a user's step needs metadata, and reading it takes time.
        """
        self.source = source
        self.plan = plan or Plan.whole(*source.size)
        self._info = info
        self._is_native = context.current().is_native  # the plan may run in another context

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
        natively = context.current().is_native
        file = native.recognise(data, exif_transpose) if natively and mode == "RGB" else None
        if file and not (background and file.has_transparency):
            decodes.note_native()
            return cls(file, info=lambda: pillow.info_for_steps(file.info(), exif_transpose))
        with context.changed(lazy=None):
            image = pillow.decode(data, exif_transpose, mode, background)
        if natively:
            decodes.note_pillow()
        return cls(image, info=lambda: pillow.info_for_steps(image.info, exif_transpose))

    @classmethod
    def of_pixels(cls, pixels: Pixels, info: Callable[[], pillow.Info] = dict) -> PlannedImage:
        """Return the image in an array of shape (H, W), (H, W, 3) or (H, W, 4)."""
        natively = context.current().is_native and pixels.shape[2:] == (3,)
        return cls(PixelSource.of(pixels) if natively else Image.fromarray(pixels), info=info)

    @property
    def size(self) -> tuple[int, int]:
        return self.plan.size

    @property
    def mode(self) -> str:
        return "RGB" if isinstance(self.source, PixelSource) else self.source.mode

    @property
    def is_rgb(self) -> bool:
        return isinstance(self.source, PixelSource) or self.source.mode == "RGB"

    @property
    def is_whole(self) -> bool:
        """Whether the plan changes nothing."""
        return self.plan == Plan.whole(*self.source.size)

    def info(self) -> pillow.Info:
        """Return the image's metadata, in a dict that the caller may change."""
        if self._info:
            return self._info()
        return dict(self.source.info) if isinstance(self.source, Image.Image) else {}

    def crop(self, left: int, top: int, width: int, height: int) -> PlannedImage:
        return PlannedImage(self.source, self.plan.cropped(left, top, width, height), self._info)

    def flip(self, *, vertical: bool) -> PlannedImage:
        return PlannedImage(self.source, self.plan.flipped(vertical=vertical), self._info)

    def resize(self, width: int, height: int, resample: Filter) -> PlannedImage:
        if (width, height) == self.size:
            return self
        if self.plan.resample is not None:
            return PlannedImage(self.render(), info=self.info).resize(width, height, resample)
        return PlannedImage(self.source, self.plan.resized(width, height, resample), self._info)

    def edit(self, change: Callable[..., Image.Image], *arguments: Any) -> PlannedImage:
        """Return the result of `change(image, *arguments)`, with this image's metadata.

        `change` is given a PIL image, which it must neither alter nor keep. If images may be
        lazy, the pixels stay in our own arrays.
        """
        lazy = context.lazy_images()
        given = lazy.image_of(self.pixels()) if lazy and self.is_rgb else self.render()
        result = change(given, *arguments)
        if lazy and result.mode == "RGB" and (pixels := lazy.pixels_of(result)) is not None:
            return self.with_pixels(pixels)
        return PlannedImage(result, info=self._info or self.info)

    def decoded(self) -> PlannedImage:
        """Return an equal image whose pixels are in memory, for several plans to share."""
        if (stored := self._as_stored()) is not None:
            return self.with_pixels(stored)
        if self._is_native and self.is_rgb:
            return self.with_pixels(self.pixels())
        return PlannedImage(self.render(), info=self._info or self.info)

    def copied(self) -> PlannedImage:
        """Return an equal RGB image with pixels of its own. Its metadata is left out."""
        return PlannedImage(PixelSource.of(self._new_pixels()))

    def pixels(self) -> Pixels:
        """Run the plan, and return a contiguous array. It must not be changed."""
        if not self.is_rgb:
            return np.asarray(self.render())
        stored = self._as_stored()
        return stored if stored is not None and stored.flags.c_contiguous else self._new_pixels()

    def with_pixels(self, pixels: Pixels) -> PlannedImage:
        """Return an image with these pixels, and this image's metadata."""
        return self.of_pixels(pixels, self._info or self.info)

    @timing.timed(timing.PLAN)
    def to_pil(self) -> Image.Image:
        """Return the image for a user's code. It is the same whichever way it was decoded."""
        image = self.render()
        if image is self.source:
            if not self._info:  # it is the user's own
                return image
            image = image.copy()  # the source may be read-only, or an ImageFile with its own EXIF
        image.info = self.info()
        return image

    @timing.timed(timing.PLAN)
    def render(self) -> Image.Image:
        """Run the plan, and return an image of which only the pixels may be used."""
        source, lazy = self.source, context.lazy_images()
        if lazy and isinstance(source, Jpeg) and (sound := SoundJpeg.copy_of(source)):
            return lazy.image_of(PlannedImage(sound, self.plan))
        # With no resize to speed up, the kernels would only add two copies.
        gains = self._is_native and self.is_rgb and self.plan.resample is not None
        if isinstance(source, Image.Image) and not gains:
            return pillow.render(source, self.plan)
        pixels = self._new_pixels()
        return lazy.image_of(pixels) if lazy else Image.fromarray(pixels)

    @timing.timed(timing.PLAN)
    def undamaged_pixels(self) -> Pixels | None:
        """Return the pixels, or None for a damaged file, where a smaller crop might still load."""
        if not isinstance(self.source, Encoded):
            return self.pixels()
        pixels = np.empty((*self.size[::-1], 3), np.uint8)
        return pixels if native.write(self.source, self.plan, pixels, INTERLEAVED) else None

    @timing.timed(timing.PLAN)
    def write(self, out: NDArray[Any], conversion: Conversion) -> None:
        """Run the plan on an RGB image, and put the result into `out`."""
        source = self.source
        if isinstance(source, PixelSource):
            if native.write(source, self.plan, out, conversion):
                return
            assert isinstance(source, Encoded)
            source = self.source = _decoded_by_pillow(source)  # kept, so as to decode only once
        write = native.write_image if self._is_native else pillow.write
        write(source, self.plan, out, conversion)

    def _as_stored(self) -> Pixels | None:
        """Return the source's own array, if that is this image."""
        source = self.source
        if isinstance(source, PixelSource) and source.orientation == 1 and self.is_whole:
            region = source.region(source.whole)
            return region.pixels if region else None
        return None

    def _new_pixels(self) -> Pixels:
        channels = self.source.channels if isinstance(self.source, PixelSource) else 3
        pixels = np.empty((*self.size[::-1], channels), np.uint8)
        self.write(pixels, INTERLEAVED)
        return pixels


def _decoded_by_pillow(file: Encoded) -> Image.Image:
    """Decode a file that has turned out to be damaged. Pillow may load it, or say what is wrong."""
    with context.changed(lazy=None):
        image = pillow.decode(file.data, exif_transpose=file.orientation != 1)
    decodes.note_declined()
    if image.size != file.size:
        raise ImageError("damaged image: its header gives two different sizes")
    return image
