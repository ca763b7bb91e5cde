"""Steps that rotate, shift, scale and shear an image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from PIL import Image
from PIL.Image import Resampling

from ..errors import OptionError
from ..imaging.planned import PlannedImage
from ..imaging.program import Program
from ..options import flag
from ..rng.seeds import uniform_source
from . import arguments
from .arguments import Interpolation, InterpolationMode
from .operations import between, ink
from .step import PixelStep

Fill = float | Sequence[float] | None
Pair = Sequence[float]


class Warping(PixelStep):
    """A step that moves pixels, and fills the corners that it uncovers."""

    def __init__(self, interpolation: Interpolation, fill: Fill) -> None:
        usable = Resampling.NEAREST, Resampling.BILINEAR, Resampling.BICUBIC
        if arguments.resampling(interpolation) not in usable:
            raise OptionError(
                f"{type(self).__name__} takes the interpolation 'nearest', 'bilinear' or "
                f"'bicubic', not {interpolation!r}"
            )
        self.interpolation = interpolation
        self.fill = arguments.real_numbers("fill", 0 if fill is None else fill)

    def _rotated(
        self, image: Image.Image, angle: float, expand: bool = False, center: Pair | None = None
    ) -> Image.Image:
        resample, fill = arguments.resampling(self.interpolation), ink(image, self.fill)
        pivot = (center[0], center[1]) if center else None
        return image.rotate(angle, resample, expand, pivot, fillcolor=fill)

    def _warped(
        self,
        image: Image.Image,
        center: Pair | None = None,
        shear: Pair = (0.0, 0.0),
        shift: Pair = (0, 0),
        angle: float = 0.0,
        scale: float = 1.0,
    ) -> Image.Image:
        """Shear, scale and turn clockwise around `center`, then shift. Angles are in degrees."""
        x, y = center or (image.width / 2, image.height / 2)
        turn, shear_x, shear_y = map(math.radians, (angle, *shear))
        # Pillow wants the inverse, which leads from a pixel of the result to the source.
        cos, sin = math.cos(turn - shear_y), math.sin(turn - shear_y)
        slant, squeeze = math.tan(shear_x), math.cos(shear_y)
        xx = (math.cos(turn) - sin * slant / squeeze) / scale
        xy = (math.sin(turn) + cos * slant / squeeze) / scale
        yx, yy = -sin / squeeze / scale, cos / squeeze / scale
        to_x, to_y = x + shift[0], y + shift[1]
        matrix = xx, xy, x - (xx * to_x + xy * to_y), yx, yy, y - (yx * to_x + yy * to_y)
        resample, fill = arguments.resampling(self.interpolation), ink(image, self.fill)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)


def _angles(name: str, value: float | Pair, counts: tuple[int, ...] = (1, 2)) -> tuple[float, ...]:
    values = arguments.counted_numbers(name, value, counts)
    if len(values) > 1:
        return values
    if values[0] < 0:
        raise OptionError(f"{name} must be at least 0, or a pair (low, high), not {value!r}")
    return -values[0], values[0]


def _pair(name: str, value: Pair | None) -> tuple[float, ...] | None:
    return None if value is None else arguments.counted_numbers(name, value, (2,))


class RandomRotation(Warping):
    """Rotates an image anticlockwise by a random angle.

    Args:
        degrees: The (least, most) angle. One number x means (-x, x).
        interpolation: "nearest", "bilinear" or "bicubic", in any form that Resize accepts.
        expand: Whether the result grows to hold the whole image. Its size then varies.
        center: The (x, y) to rotate around, from the top left. None is the image's centre.
        fill: The colour of the uncovered corners: one level, or one for each channel.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats. Put this step before ToTensor.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomRotation((90, 90), expand=True)(Image.new("RGB", (500, 375))).size
        (375, 500)
    """

    def __init__(
        self,
        degrees: float | Pair,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Pair | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.expand = flag("expand", expand)
        self.center = _pair("center", center)
        super().__init__(interpolation, fill)

    def _compile(self, given: Program) -> Program:
        return super()._compile(given._replace(size=None) if self.expand else given)

    def _change(self, image: PlannedImage) -> PlannedImage:
        angle = between(uniform_source(), *self.degrees)
        return image.edit(self._rotated, angle, self.expand, self.center)


class RandomAffine(Warping):
    """Rotates, shifts, scales and shears an image by random amounts. Its size stays the same.

    Args:
        degrees: The (least, most) clockwise angle. One number x means (-x, x).
        translate: The largest shift (across, down), as shares of the width and the height.
        scale: The (least, most) factor for the size.
        shear: The (least, most) angle along x, which may be followed by those along y. One
            number x means (-x, x).
        interpolation: "nearest", "bilinear" or "bicubic", in any form that Resize accepts.
        fill: The colour of the uncovered parts: one level, or one for each channel.
        center: The (x, y) to rotate around, from the top left. None is the image's centre.

    Raises:
        OptionError: An argument is invalid.
        TypeError: When called, the input holds floats. Put this step before ToTensor.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomAffine(15, translate=(0.1, 0.1), shear=10)(Image.new("RGB", (500, 375))).size
        (500, 375)
    """

    def __init__(
        self,
        degrees: float | Pair,
        translate: Pair | None = None,
        scale: Pair | None = None,
        shear: float | Pair | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = 0,
        center: Pair | None = None,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.translate = _pair("translate", translate)
        if not all(0 <= share <= 1 for share in self.translate or ()):
            raise OptionError(f"translate must be two shares from 0 to 1, not {translate!r}")
        self.scale = None if scale is None else arguments.bounds("scale", scale)
        self.shear = None if shear is None else _angles("shear", shear, (1, 2, 4))
        self.center = _pair("center", center)
        super().__init__(interpolation, fill)

    def _change(self, image: PlannedImage) -> PlannedImage:
        draw = uniform_source()
        angle = between(draw, *self.degrees)
        reaches = zip(self.translate or (0, 0), image.size, strict=True)
        shift = [round(between(draw, -share * side, share * side)) for share, side in reaches]
        scale = between(draw, *self.scale or (1, 1))
        limits = (*(self.shear or ()), 0, 0, 0, 0)
        shear = between(draw, *limits[:2]), between(draw, *limits[2:4])
        return image.edit(self._warped, self.center, shear, shift, angle, scale)
