"""Adds a Pillow call to an image's plan, if the native engine gives the same pixels for it."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image
from PIL.Image import Resampling, Transpose

from ..plan import SUPPORT
from .pending import Pending, image_of, pixels_of_core
from .sources import Source

# For fewer pixels than this, in an image and its result together, Pillow's own resize is quicker.
LEAST_PIXELS = 8192


class GeometryCore:
    """Has a core's methods. Those that can be planned return a Pending. The rest are Pillow's."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image.im, name)

    def copy(self) -> Any:
        if pending := Pending.of(self._image):
            return pending.derived(*pending.recipe())
        return self._image.im.copy()

    def convert(self, mode: str, *dither: Any) -> Any:
        pending = Pending.of(self._image)
        if pending and are_usual_for_convert(mode, dither) and (pending.mode, mode) == ("L", "RGB"):
            return pending.derived(*pending.recipe(), "RGB")
        return self._image.im.convert(mode, *dither)

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        pending = Pending.of(self._image)
        if (
            pending
            and 0 <= left < right <= pending.size[0]
            and 0 <= top < bottom <= pending.size[1]
        ):
            source, plan = pending.recipe()
            return pending.derived(source, plan.cropped(left, top, right - left, bottom - top))
        return self._image.im.crop(box)

    def transpose(self, method: Any) -> Any:
        flips = Transpose.FLIP_LEFT_RIGHT, Transpose.FLIP_TOP_BOTTOM, Transpose.ROTATE_180
        if (pending := Pending.of(self._image)) and isinstance(method, int) and method in flips:
            source, plan = pending.recipe()
            plan = plan if method == flips[1] else plan.flipped(vertical=False)
            return pending.derived(
                source, plan if method == flips[0] else plan.flipped(vertical=True)
            )
        return self._image.im.transpose(method)

    def resize(self, size: Any, resample: Any, box: Any) -> Any:
        image = self._image
        is_usual = isinstance(resample, int) and resample in SUPPORT and type(box) is tuple
        if is_usual and box == (0, 0, *image.size) and (result := checked_size(size)):
            pending = Pending.of(image) or _copied(image.im, result, resample)
            if pending:
                if pending.recipe()[1].resample is not None:
                    pending.settle()
                source, plan = pending.recipe()
                return pending.derived(source, plan.resized(*result, Resampling(resample)))
        return image.im.resize(size, resample, box)


def are_usual_for_convert(mode: Any, dither: tuple[Any, ...]) -> bool:
    """Return whether a core's `convert` surely accepts the types of these arguments."""
    return type(mode) is str and all(isinstance(each, int) and 0 <= each < 4 for each in dither)


def image_of_bytes(size: Any, data: Any) -> Image.Image | None:
    """Return a lazy RGB image of a copy of `data`, or None if Pillow must make the image."""
    is_bytes = type(data) is bytes or (type(data) is np.ndarray and data.flags.c_contiguous)
    if type(size) is not tuple or not (checked := checked_size(size)) or not is_bytes:
        return None
    width, height = checked
    if width * height < LEAST_PIXELS or memoryview(data).nbytes != 3 * width * height:
        return None
    return image_of(np.frombuffer(bytes(data), np.uint8).reshape(height, width, 3))


def checked_size(size: Any) -> tuple[int, int] | None:
    """Return the size as integers, or None if it is not one that Pillow surely accepts."""
    if len(size) == 2 and all(hasattr(side, "__index__") for side in size):
        width, height = (side.__index__() for side in size)
        if 0 < width < 1 << 15 and 0 < height < 1 << 15:
            return width, height
    return None


def _copied(core: Any, result: tuple[int, int], resample: int) -> Pending | None:
    """Return a Pending with a copy of a real core's pixels, or None if the copy would not pay."""
    before, after = core.size[0] * core.size[1], result[0] * result[1]
    if core.mode not in ("RGB", "L", "P") or not before or before + after < LEAST_PIXELS:
        return None
    if resample == Resampling.NEAREST and before > 4 * after:  # it reads only a few of the pixels
        return None
    source = Source(pixels_of_core(core))
    return Pending(
        source, source.whole, core.mode, core.crop((0, 0, 1, 1)) if core.mode == "P" else None
    )
