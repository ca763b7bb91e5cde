"""RandAugment and TrivialAugmentWide, which choose among the same fourteen operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ..errors import OptionError
from ..imaging.planned import PlannedImage
from ..options import whole_number
from ..rng.seeds import uniform_source
from .affine import Fill, Warping
from .arguments import Interpolation, InterpolationMode
from .photometric import enhance

_ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")
_SIGNED = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_ENHANCERS)
_OPERATIONS = ("Identity", *_SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")


@functools.lru_cache(4096)
def _spaced(first: float, last: float, count: int, index: int) -> float:
    """Return one of `count` evenly spaced values, rounded as by `torch.linspace`.

    The rounding matters, because a shift is cut to whole pixels.
    """
    first, last = float(np.float32(first)), float(np.float32(last))
    step = float(np.float32((last - first) / (count - 1)))
    value = first + step * index if index < count // 2 else last - step * (count - 1 - index)
    return float(np.float32(value))


class _AutoAugment(Warping):
    _modes = ("RGB", "L")
    _strongest: Mapping[str, float]  # each operation's amount in the last bin

    def __init__(self, num_magnitude_bins: int, interpolation: Interpolation, fill: Fill) -> None:
        self.num_magnitude_bins = whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        super().__init__(interpolation, fill)

    def _longest_shift(self, side: int) -> float:
        return 32.0

    def _amount(self, name: str, magnitude: int, size: tuple[int, int]) -> float:
        """Return the parameter of an operation, for the number of a bin."""
        bins = self.num_magnitude_bins
        if name == "Posterize":
            return 8 - round(magnitude * self._strongest[name] / (bins - 1))
        if name == "Solarize":
            return _spaced(255, 0, bins, magnitude)
        if name.startswith("Translate"):
            return _spaced(0, self._longest_shift(size[name == "TranslateY"]), bins, magnitude)
        return _spaced(0, self._strongest.get(name, 0), bins, magnitude)

    def _random_operation(self, image: PlannedImage, magnitude: int) -> PlannedImage:
        draw = uniform_source()
        name = _OPERATIONS[int(draw() * len(_OPERATIONS))]
        amount = self._amount(name, magnitude, image.size)
        if name in _SIGNED and draw() < 0.5:
            amount = -amount
        return image if name == "Identity" else image.edit(self._operate, name, amount)

    def _operate(self, image: Image.Image, name: str, amount: float) -> Image.Image:
        if name in _ENHANCERS:
            return enhance(image, getattr(ImageEnhance, name), 1 + amount)
        if name.startswith("Shear"):
            angle = math.degrees(math.atan(amount))
            return self._warped(image, (0, 0), (angle, 0) if name == "ShearX" else (0, angle))
        if name.startswith("Translate"):
            shift = (int(amount), 0) if name == "TranslateX" else (0, int(amount))
            return self._warped(image, shift=shift)
        if name == "Rotate":
            return self._rotated(image, amount)
        if name == "Posterize":
            return ImageOps.posterize(image, int(amount))
        if name == "Solarize":
            return ImageOps.solarize(image, math.ceil(amount))
        return ImageOps.equalize(image) if name == "Equalize" else ImageOps.autocontrast(image)


class RandAugment(_AutoAugment):
    """Applies several random operations, all with the same strength.

    They shear, shift, rotate, posterize, solarize or equalize the image, change its brightness,
    saturation, contrast or sharpness, stretch its contrast, or leave it as it is.

    Args:
        num_ops: The number of operations for each image.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths, from none to the strongest.
        interpolation: "nearest", "bilinear" or "bicubic", in any form that Resize accepts.
        fill: The colour of uncovered parts: one level, or one for each channel. None is black.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats, or its mode is neither RGB nor L.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandAugment(num_ops=2, magnitude=9)(Image.new("RGB", (224, 224))).size
        (224, 224)
    """

    _strongest = {"ShearX": 0.3, "ShearY": 0.3, "Rotate": 30, "Posterize": 4} | dict.fromkeys(
        _ENHANCERS, 0.9
    )

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        self.num_ops = whole_number("num_ops", num_ops, 0)
        self.magnitude = whole_number("magnitude", magnitude, 0)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if self.magnitude >= self.num_magnitude_bins:
            raise OptionError(
                f"magnitude must be below num_magnitude_bins={num_magnitude_bins}, not {magnitude}"
            )

    def _longest_shift(self, side: int) -> float:
        return 150 / 331 * side

    def _change(self, image: PlannedImage) -> PlannedImage:
        for _ in range(self.num_ops):
            image = self._random_operation(image, self.magnitude)
        return image


class TrivialAugmentWide(_AutoAugment):
    """Applies one of RandAugment's operations, with a random strength from a wider range.

    Args:
        num_magnitude_bins: The number of strengths, from none to the strongest.
        interpolation: "nearest", "bilinear" or "bicubic", in any form that Resize accepts.
        fill: The colour of uncovered parts: one level, or one for each channel. None is black.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats, or its mode is neither RGB nor L.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.TrivialAugmentWide()(Image.new("RGB", (224, 224))).size
        (224, 224)
    """

    _strongest = {"Rotate": 135, "Posterize": 6} | dict.fromkeys(
        ("ShearX", "ShearY", *_ENHANCERS), 0.99
    )

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _change(self, image: PlannedImage) -> PlannedImage:
        return self._random_operation(image, int(uniform_source()() * self.num_magnitude_bins))
