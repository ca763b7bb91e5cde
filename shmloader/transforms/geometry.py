"""Steps that crop, resize, flip and pad. Each checks its arguments, and gives its operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import OptionError
from ..imaging.plan import Box, Conversion
from ..imaging.program import FLIPS, Kind, Operation, Padding
from ..options import one_of, whole_number
from . import arguments, operations
from .arguments import Interpolation, InterpolationMode, Size
from .step import Step
from .values import as_image

Pair = tuple[float, float]

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class GeometricStep(Step):
    """A step that does the same to an image of any mode and to an array."""

    def _geometry(self) -> Operation:
        raise NotImplementedError

    def _operation(self, given: Conversion | None) -> Operation | None:
        operation = self._geometry()
        # Floats that are resized or padded differ from levels that are.
        return operation if given is None or operation.kind in FLIPS else None

    def _compute(self, value: Any) -> Any:
        return operations.run(self._geometry(), as_image(value))


class _Resizing(GeometricStep):
    def __init__(self, interpolation: Interpolation, antialias: bool | None) -> None:
        arguments.resampling(interpolation)
        self.interpolation = interpolation
        self.antialias = antialias

    def _resizing(
        self, kind: Kind, height: int, width: int, scale: Pair = (0, 0), ratio: Pair = (0, 0)
    ) -> Operation:
        resample, antialias = arguments.resampling(self.interpolation), bool(self.antialias)
        return Operation(kind, width, height, resample, 0, scale, ratio, antialias)


def _border(padding: tuple[int, ...] | None) -> Box:
    left, top, right, bottom = ((padding or (0,)) * 4)[:4]
    return left, top, right, bottom


class Resize(_Resizing):
    """Resizes an image.

    Args:
        size: The result's (height, width). One number is the length of the shorter side, and
            keeps the proportions.
        interpolation: The filter, as a name such as "bicubic", an InterpolationMode, or
            torchvision's or Pillow's own value.
        max_size: A limit for the longer side, if `size` is one number.
        antialias: It has no effect on images. Arrays can be resized only if it is True.

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.Resize(150)(Image.new("RGB", (500, 375))).size
        (200, 150)
    """

    def __init__(
        self,
        size: Size,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        sides = arguments.whole_numbers("size", size, (1, 2), 1)
        self.size = sides[0] if len(sides) == 1 else sides
        super().__init__(interpolation, antialias)
        if max_size is not None:
            if len(sides) == 2:
                raise OptionError("max_size needs size to be one number, the shorter side")
            max_size = whole_number("max_size", max_size, sides[0] + 1)
        self.max_size = max_size

    def _geometry(self) -> Operation:
        if isinstance(self.size, int):
            return self._resizing(Kind.RESIZE_SHORTER, self.max_size or 0, self.size)
        return self._resizing(Kind.RESIZE, self.size[0], self.size[1])


class Pad(GeometricStep):
    """Adds a border to an image.

    Args:
        padding: The pixels to add: one number, (left and right, top and bottom), or
            (left, top, right, bottom).
        fill: The colour of constant padding: one level, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.Pad((10, 5))(Image.new("RGB", (500, 375))).size
        (520, 385)
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
    ) -> None:
        one_of("padding_mode", padding_mode, _PADDING_MODES)
        self.padding = arguments.whole_numbers("padding", padding, (1, 2, 4), 0)
        self.fill = arguments.real_numbers("fill", fill)
        self.padding_mode = padding_mode

    def _geometry(self) -> Operation:
        return Operation(padding=Padding(_border(self.padding), self.fill, self.padding_mode))


class CenterCrop(GeometricStep):
    """Crops the centre of an image. An image that is too small is first padded with black.

    Args:
        size: The result's (height, width), or one number for a square.

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.CenterCrop((100, 200))(Image.new("RGB", (500, 375))).size
        (200, 100)
    """

    def __init__(self, size: Size) -> None:
        self.size = arguments.height_and_width(size)

    def _geometry(self) -> Operation:
        return Operation(Kind.CENTER_CROP, self.size[1], self.size[0])


class RandomCrop(GeometricStep):
    """Crops an image at a random place.

    Args:
        size: The result's (height, width), or one number for a square.
        padding: Pixels to add first: one number, (left and right, top and bottom), or
            (left, top, right, bottom).
        pad_if_needed: Whether to pad an image that is smaller than `size`.
        fill: The colour of constant padding: one level, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Raises:
        OptionError: An argument is invalid.
        ValueError: When called, the image is smaller than `size`, and `pad_if_needed` is False.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomCrop(224, padding=4)(Image.new("RGB", (500, 375))).size
        (224, 224)
    """

    def __init__(
        self,
        size: Size,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
    ) -> None:
        one_of("padding_mode", padding_mode, _PADDING_MODES)
        self.size = arguments.height_and_width(size)
        self.padding = (
            None if padding is None else arguments.whole_numbers("padding", padding, (1, 2, 4), 0)
        )
        self.pad_if_needed = pad_if_needed
        self.fill = arguments.real_numbers("fill", fill)
        self.padding_mode = padding_mode

    def _geometry(self) -> Operation:
        padding = Padding(_border(self.padding), self.fill, self.padding_mode, self.pad_if_needed)
        return Operation(Kind.RANDOM_CROP, self.size[1], self.size[0], padding=padding)


class RandomResizedCrop(_Resizing):
    """Crops a random part of an image, and resizes it.

    Args:
        size: The result's (height, width), or one number for a square.
        scale: The least and the most of the image's area that the crop covers.
        ratio: The least and the most for the crop's width divided by its height.
        interpolation: The filter, as a name such as "bicubic", an InterpolationMode, or
            torchvision's or Pillow's own value.
        antialias: It has no effect on images. Arrays can be resized only if it is True.

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomResizedCrop(224)(Image.new("RGB", (500, 375))).size
        (224, 224)
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.height_and_width(size)
        self.scale = arguments.bounds("scale", scale, from_zero=True)
        self.ratio = arguments.bounds("ratio", ratio)
        super().__init__(interpolation, antialias)

    def _geometry(self) -> Operation:
        return self._resizing(Kind.RANDOM_RESIZED_CROP, *self.size, self.scale, self.ratio)


class _RandomFlip(GeometricStep):
    _kind: Kind

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability(p)

    def _geometry(self) -> Operation:
        return Operation(self._kind, p=self.p)


class RandomHorizontalFlip(_RandomFlip):
    """Swaps the left and right of an image, at random.

    Args:
        p: The probability of a flip.

    Raises:
        OptionError: `p` is not from 0 to 1.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomHorizontalFlip(p=1)(Image.frombytes("L", (2, 1), b"ab")).tobytes()
        b'ba'
    """

    _kind = Kind.FLIP_X


class RandomVerticalFlip(_RandomFlip):
    """Swaps the top and bottom of an image, at random.

    Args:
        p: The probability of a flip.

    Raises:
        OptionError: `p` is not from 0 to 1.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomVerticalFlip(p=1)(Image.frombytes("L", (1, 2), b"ab")).tobytes()
        b'ba'
    """

    _kind = Kind.FLIP_Y
