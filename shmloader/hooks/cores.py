"""A stand-in for a Pillow core, which runs a call natively if that gives the same pixels.

Crops, flips and a resize are added to the image's plan. Colour operations, filters and affine
transforms run at once, and their result is the source of a new lazy image. So a series of them
never converts its pixels to Pillow's own format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from PIL.Image import Resampling, Transpose

from ..imaging import engines, native
from ..imaging.photometric import FLOATS_MATCH, FROM_HSV, TO_GREY, TO_HSV
from ..imaging.pillow import pixels_of_core
from ..imaging.plan import SUPPORT
from ..imaging.planned import PlannedImage
from ..imaging.sources import Fill, Pixels, filled
from .pending import Pending

# For fewer pixels than this, in an image and its result together, Pillow's own resize is quicker.
LEAST_PIXELS = 8192


_CONVERSIONS = {("RGB", "L"): TO_GREY, ("RGB", "HSV"): TO_HSV, ("HSV", "RGB"): FROM_HSV}
_PAIRS_OF_SIGMAS = native.PILLOW >= (10, 1)
_NUMBERS = (int, float, np.float64)
# For each flip, the values of `vertical` that make it.
_FLIPS: dict[int, list[bool]] = {
    Transpose.FLIP_LEFT_RIGHT: [False],
    Transpose.FLIP_TOP_BOTTOM: [True],
    Transpose.ROTATE_180: [False, True],
}


class RecordingCore:
    """Has a core's methods. Those that run natively return a Pending, and the rest are Pillow's."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image.im, name)

    def copy(self) -> Any:
        if pending := Pending.of(self._image):
            return pending.derived(pending.planned)
        return self._image.im.copy()

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        pending, (width, height) = Pending.of(self._image), self._image.size
        if pending and 0 <= left < right <= width and 0 <= top < bottom <= height:
            return pending.derived(pending.planned.crop(left, top, right - left, bottom - top))
        return self._image.im.crop(box)

    def transpose(self, method: Any) -> Any:
        pending = Pending.of(self._image)
        if pending and isinstance(method, int) and method in _FLIPS:
            planned = pending.planned
            for vertical in _FLIPS[method]:
                planned = planned.flip(vertical=vertical)
            return pending.derived(planned)
        return self._image.im.transpose(method)

    def resize(self, size: Any, resample: Any, box: Any) -> Any:
        image = self._image
        is_usual = isinstance(resample, int) and resample in SUPPORT and type(box) is tuple
        if is_usual and box == (0, 0, *image.size) and (result := checked_size(size)):
            pending = Pending.of(image) or _copied(image.im, result, resample)
            if pending:
                if pending.planned.plan.resample is not None:
                    pending.settle()
                return pending.derived(pending.planned.resize(*result, Resampling(resample)))
        return image.im.resize(size, resample, box)

    @property
    def mode(self) -> str:
        return (Pending.of(self._image) or self._image.im).mode

    @property
    def bands(self) -> int:
        return Image.getmodebands(self.mode)

    def convert(self, mode: Any, *dither: Any) -> Any:
        if type(mode) is str and all(isinstance(each, int) and 0 <= each < 4 for each in dither):
            pending, conversion = Pending.of(self._image), _CONVERSIONS.get((self.mode, mode))
            if pending and (pending.mode, mode) == ("L", "RGB"):
                return pending.derived(pending.planned, "RGB")
            if conversion is not None and (FLOATS_MATCH or mode == "L"):
                pixels = _pixels_for_kernel(self._image, may_copy=mode != "L")
                if result := _run(engines.kernels.convert, mode, pixels, conversion):
                    return result
        return self._image.im.convert(mode, *dither)

    def point(self, table: Any, mode: Any) -> Any:
        if (
            mode is None
            and type(table) is list
            and (pixels := _pixels_for_kernel(self._image)) is not None
        ):
            with suppress(TypeError, ValueError):  # Pillow clips an entry that is out of range
                if len(entries := _levels(table)) == 256 * pixels.shape[2]:
                    out = np.empty_like(pixels)
                    engines.kernels.look_up(pixels, pixels.shape[2], entries, out, False)
                    return Pending(out, self.mode)
        return self._image.im.point(table, mode)

    def histogram(self, *mask: Any) -> Any:
        if mask or (pixels := _pixels_for_kernel(self._image)) is None:
            return self._image.im.histogram(*mask)
        return memoryview(engines.kernels.histogram(pixels)).cast("Q").tolist()

    def split(self) -> Any:
        if (pixels := _pixels_for_kernel(self._image)) is None:
            return self._image.im.split()
        height, width, _ = pixels.shape
        planes = np.empty((3, height, width, 1), np.uint8)
        engines.kernels.split(planes.reshape(-1, width, 1), pixels, engines.simd)
        return tuple(Pending(plane, "L") for plane in planes)

    def filter(self, size: Any, *arguments: Any) -> Any:
        is_3x3 = type(size) is tuple and list(map(type, size)) == [int, int] and size == (3, 3)
        is_usual = is_3x3 and len(arguments) == 3 and _fit_floats(arguments[2], 9)
        if is_usual and _fit_floats(arguments[:2], 2):
            pixels = _pixels_for_kernel(self._image, may_copy=True)
            if result := _run(engines.kernels.filter_3x3, self.mode, pixels, *arguments):
                return result
        return self._image.im.filter(size, *arguments)

    def gaussian_blur(self, sigma: Any) -> Any:
        pair = sigma if type(sigma) is tuple and _PAIRS_OF_SIGMAS else (sigma, sigma)
        if self.mode != "HSV" and _fit_floats(pair, 2):
            pixels = _pixels_for_kernel(self._image, may_copy=True)
            if result := _run(engines.kernels.box_blurs, self.mode, pixels, *pair):
                return result
        return self._image.im.gaussian_blur(sigma)

    def transform(self, box: Any, source: RecordingCore, *arguments: Any) -> None:
        """Draw `source` into this image, which Pillow has just made."""
        if (out := self._transformed(box, source._image, *arguments)) is not None:
            self._image.im = Pending(out, self.mode)  # type: ignore[assignment]
        else:
            core = self._image.im
            (getattr(core, "transform2", None) or core.transform)(box, source._image.im, *arguments)

    transform2 = transform  # its name before Pillow 10.4

    def _transformed(
        self, box: Any, source: Image.Image, method: Any, matrix: Any, resample: Any, clears: Any
    ) -> Pixels | None:
        pending, size = Pending.of(self._image), self._image.size
        colour = (0, 0, 0) if clears else pending and pending.colour()
        is_affine = isinstance(method, int) and method == Image.Transform.AFFINE
        if not (colour and is_affine and isinstance(resample, int) and _fit_floats(matrix, 6)):
            return None
        if box != (0, 0, *size) or not checked_size(size) or source.mode != self.mode:
            return None
        # A copy of a large source costs more than a small result saves.
        may_copy = resample > 0 and source.width * source.height <= 4 * size[0] * size[1]
        if (pixels := _pixels_for_kernel(source, may_copy=may_copy)) is None:
            return None
        out = filled(size, colour[: pixels.shape[2]])
        return out if engines.kernels.affine(out, pixels, matrix, resample, engines.simd) else None


def blend(first: Image.Image, second: Image.Image, alpha: Any) -> Pending | None:
    """Return what `Image.blend` gives for two loaded images, or None if Pillow must do it."""
    is_lazy = Pending.of(first) or Pending.of(second)
    if not is_lazy or (first.mode, first.size) != (second.mode, second.size):
        return None
    if not _fit_floats([alpha], 1) or (other := _pixels_for_kernel(second, may_copy=True)) is None:
        return None
    return _run(
        engines.kernels.blend, first.mode, _pixels_for_kernel(first, may_copy=True), other, alpha
    )


def merge(mode: Any, bands: Sequence[Image.Image]) -> Pending | None:
    """Return what `Image.merge` gives for three loaded images, or None if Pillow must do it."""
    is_usual = type(mode) is str and mode in ("RGB", "HSV") and any(map(Pending.of, bands))
    if not is_usual or not all(band.mode == "L" for band in bands):
        return None
    first, *others = (_pixels_for_kernel(band, may_copy=True) for band in bands)
    if any(plane is None for plane in others):
        return None
    return _run(engines.kernels.merge, mode, first, *others)


def new(mode: Any, size: Any, colour: Any) -> Pending | None:
    """Return what `Image.new` gives, or None if Pillow must make it. Enhancers blend with these."""
    if type(mode) is not str:
        return None
    if type(colour) is int and (mode == "L" or (mode, colour) == ("RGB", 0)):
        colour = (colour,) * 3
    elif mode != "RGB" or type(colour) is not tuple or len(colour) != 3:
        return None
    if type(size) is not tuple or not (checked := checked_size(size)):
        return None
    if checked[0] * checked[1] < LEAST_PIXELS:
        return None
    if not all(type(level) is int and 0 <= level < 256 for level in colour):
        return None
    return Pending(PlannedImage(Fill(checked, colour)), mode)


def image_of_bytes(size: Any, data: Any) -> Image.Image | None:
    """Return a lazy RGB image of a copy of `data`, or None if Pillow must make the image."""
    is_bytes = type(data) is bytes or (type(data) is np.ndarray and data.flags.c_contiguous)
    if type(size) is not tuple or not (checked := checked_size(size)) or not is_bytes:
        return None
    width, height = checked
    if memoryview(data).nbytes != 3 * width * height:
        return None
    return Pending(np.frombuffer(bytes(data), np.uint8).reshape(height, width, 3), "RGB").to_image()


def checked_size(size: Any) -> tuple[int, int] | None:
    """Return the size as integers, or None if it is not one that Pillow surely accepts."""
    if len(size) == 2 and hasattr(size[0], "__index__") and hasattr(size[1], "__index__"):
        width, height = size[0].__index__(), size[1].__index__()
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
    palette = core.crop((0, 0, 1, 1)) if core.mode == "P" else None
    return Pending(pixels_of_core(core), core.mode, palette)


def _pixels_for_kernel(image: Image.Image, *, may_copy: bool = False) -> Pixels | None:
    """Return a loaded image's pixels, or None if no kernel should run on it.

    `may_copy` says that the kernel saves more time than a copy from a real core takes.
    """
    if image.mode not in ("RGB", "L", "HSV"):
        return None
    if pending := Pending.of(image):
        return pending.pixels()
    is_large = image.width * image.height >= max(1, LEAST_PIXELS)
    return pixels_of_core(image.im) if may_copy and is_large else None


def _run(
    kernel: Callable[..., bool], mode: str, pixels: Pixels | None, *more: Any
) -> Pending | None:
    if pixels is None:
        return None
    out = np.empty((*pixels.shape[:2], 1 if mode == "L" else 3), np.uint8)
    return Pending(out, mode) if kernel(out, pixels, *more, engines.simd) else None


def _levels(table: list[int]) -> bytes:
    try:
        return bytes(table)
    except ValueError:  # the table of `equalize` often goes a little past 255
        return bytes([255 if 255 < entry < 1 << 31 else entry for entry in table])


def _fit_floats(values: Any, count: int) -> bool:
    """Return whether a kernel that uses floats treats these arguments as Pillow does."""
    fits = FLOATS_MATCH and type(values) in (list, tuple) and len(values) == count
    return fits and all(type(each) in _NUMBERS and abs(each) < 1e9 for each in values)
