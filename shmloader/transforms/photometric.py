"""Steps that change colours or blur. They leave every pixel in its place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ..errors import OptionError
from ..imaging import context, photometric
from ..imaging.photometric import FLOATS_MATCH
from ..imaging.planned import PlannedImage
from ..options import whole_number
from ..rng.seeds import uniform_source
from . import arguments
from .operations import between
from .step import PixelStep

Amount = float | Sequence[float]
Range = tuple[float, float]


def enhance(image: Image.Image, enhancer: Any, factor: float) -> Image.Image:
    return enhancer(image).enhance(factor)  # type: ignore[no-any-return]


def _shift_hue(image: Image.Image, turns: float) -> Image.Image:
    if image.mode in ("L", "1", "I", "F"):
        return image
    shift, levels = int(turns * 255) % 256, list(range(256))
    table = levels[shift:] + levels[:shift] + levels + levels
    return image.convert("HSV").point(table).convert(image.mode)


def _grey(image: Image.Image, mode: str) -> Image.Image:
    grey = image.convert("L")
    return grey if mode == "L" else grey.convert(mode)


class ColorJitter(PixelStep):
    """Changes the brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The (least, most) factor. One number x means (max(0, 1 - x), 1 + x).
            0 and None change nothing.
        contrast: The same, for the contrast.
        saturation: The same, for the saturation.
        hue: The (least, most) shift, in turns from -0.5 to 0.5. One number x means (-x, x).

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats. Put this step before ToTensor.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.ColorJitter(brightness=(2, 2))(Image.new("L", (1, 1), 50)).getpixel((0, 0))
        100
    """

    def __init__(
        self,
        brightness: Amount | None = 0,
        contrast: Amount | None = 0,
        saturation: Amount | None = 0,
        hue: Amount | None = 0,
    ) -> None:
        self.brightness = _jitter("brightness", brightness, 1, (0, math.inf))
        self.contrast = _jitter("contrast", contrast, 1, (0, math.inf))
        self.saturation = _jitter("saturation", saturation, 1, (0, math.inf))
        self.hue = _jitter("hue", hue, 0, (-0.5, 0.5))

    def _change(self, image: PlannedImage) -> PlannedImage:
        draw = uniform_source()
        changes = [
            (ImageEnhance.Brightness, photometric.brightness, self.brightness),
            (ImageEnhance.Contrast, photometric.contrast, self.contrast),
            (ImageEnhance.Color, photometric.saturation, self.saturation),
            (None, photometric.hue, self.hue),
        ]
        has_kernels = image.is_rgb and context.lazy_images() and FLOATS_MATCH
        for enhancer, kernel, limits in sorted(changes, key=lambda _: draw()):
            if not limits:
                continue
            amount = between(draw, *limits)
            if has_kernels and amount <= photometric.LARGEST_FACTOR:
                image = image.with_pixels(kernel(image.pixels(), amount))
            elif enhancer:
                image = image.edit(enhance, enhancer, amount)
            else:
                image = image.edit(_shift_hue, amount)
        return image


def _jitter(name: str, value: Amount | None, centre: float, allowed: Range) -> Range | None:
    """Return the range to draw from, or None if it changes nothing."""
    values = arguments.real_numbers(name, 0 if value is None else value)
    if len(values) == 1:
        low = centre - values[0]
        values = max(low, 0.0) if centre else low, centre + values[0]
    if len(values) != 2 or not allowed[0] <= values[0] <= values[1] <= allowed[1]:
        limits = "at least 0" if centre else "from 0 to 0.5"
        raise OptionError(
            f"{name} must be a number that is {limits}, or (low, high) in that order and "
            f"{'at least 0' if centre else 'from -0.5 to 0.5'}, not {value!r}"
        )
    return None if values == (centre, centre) else (values[0], values[1])


class Grayscale(PixelStep):
    """Makes an image grey.

    Args:
        num_output_channels: 1, or 3 for an RGB image whose channels are equal.

    Raises:
        OptionError: `num_output_channels` is neither 1 nor 3.
        TypeError: When called, the input holds floats. Put this step before ToTensor.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.Grayscale(3)(Image.new("RGB", (1, 1), "red")).getpixel((0, 0))
        (76, 76, 76)
    """

    _is_random = False

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = whole_number("num_output_channels", num_output_channels)
        if self.num_output_channels not in (1, 3):
            raise OptionError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}")

    def _change(self, image: PlannedImage) -> PlannedImage:
        return image.edit(_grey, "L" if self.num_output_channels == 1 else "RGB")


class RandomGrayscale(PixelStep):
    """Makes an image grey, at random. The number of channels stays the same.

    Args:
        p: The probability that the image becomes grey.

    Raises:
        OptionError: `p` is not from 0 to 1.
        TypeError: When called, the input holds floats, or its mode is neither RGB nor L.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomGrayscale(p=1)(Image.new("RGB", (1, 1), "red")).getpixel((0, 0))
        (76, 76, 76)
    """

    _modes = ("RGB", "L")

    def __init__(self, p: float = 0.1) -> None:
        self.p = arguments.probability(p)

    def _change(self, image: PlannedImage) -> PlannedImage:
        return image.edit(_grey, image.mode) if uniform_source()() < self.p else image


class RandomSolarize(PixelStep):
    """Inverts the levels from a threshold upwards, at random.

    Args:
        threshold: The lowest level that is inverted, on the scale from 0 to 255.
        p: The probability that the image is changed.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats, or its mode is neither RGB nor L.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomSolarize(128, p=1)(Image.new("RGB", (1, 1), (0, 127, 200))).getpixel((0, 0))
        (0, 127, 55)
    """

    _modes = ("RGB", "L")

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        [self.threshold] = arguments.counted_numbers("threshold", threshold, (1,))
        self.p = arguments.probability(p)

    def _change(self, image: PlannedImage) -> PlannedImage:
        if uniform_source()() < self.p:
            return image.edit(ImageOps.solarize, self.threshold)
        return image


class GaussianBlur(PixelStep):
    """Blurs an image by a random amount. The result is within one level of torchvision's.

    Args:
        kernel_size: The kernel's (width, height), or one number for a square. They must be odd.
        sigma: The (least, most) standard deviation in pixels, or one number for a fixed one.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats, or its mode is not RGB, L or RGBA.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> list(T.GaussianBlur(3, 1.0)(Image.frombytes("L", (5, 1), b"\\0\\0d\\0\\0")).tobytes())
        [0, 27, 45, 27, 0]
    """

    _calls_pillow = False
    _modes = ("RGB", "L", "RGBA")

    def __init__(self, kernel_size: int | Sequence[int], sigma: Amount = (0.1, 2.0)) -> None:
        sides = arguments.whole_numbers("kernel_size", kernel_size, (1, 2), 1)
        if not all(side % 2 for side in sides):
            raise OptionError(f"kernel_size must be odd, not {kernel_size!r}")
        self.kernel_size = sides[0], sides[-1]
        self.sigma = arguments.bounds(
            "sigma", (arguments.counted_numbers("sigma", sigma, (1, 2)) * 2)[:2]
        )

    def _change(self, image: PlannedImage) -> PlannedImage:
        sigma = between(uniform_source(), *self.sigma)
        pixels = image.pixels()
        blurred = photometric.gaussian(np.atleast_3d(pixels), self.kernel_size, (sigma, sigma))
        return image.with_pixels(blurred.reshape(pixels.shape))
