"""Steps that crop, resize, flip and pad. All but padding need only the image's size.

imaging/csrc/steps.c has the same arithmetic, and must change with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import OptionError
from ..imaging.runs.program import Kind, Operation, Program
from ..options import one_of, whole_number
from ..rng.seeds import uniform_source
from . import arguments
from .arguments import Interpolation, InterpolationMode, Size
from .compose import Step, StepOutput
from .padding import MODES, pad
from .values import AnyImage, ArrayImage, PlannedArray, as_image


class _Resizing(Step):
    def __init__(self, interpolation: Interpolation, antialias: bool | None) -> None:
        arguments.resampling(interpolation)
        self.interpolation = interpolation
        self.antialias = antialias

    def _resize(self, image: AnyImage, width: int, height: int) -> AnyImage:
        resample = arguments.resampling(self.interpolation)
        # As in torchvision, the flag means nothing for an image or for the nearest filter.
        if isinstance(image, ArrayImage) and not self.antialias and resample != resample.NEAREST:
            raise ValueError("arrays are resized with antialias=True only: resize before ToTensor")
        return image.resize(width, height, resample)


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

    _is_random = False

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

    def _output(self, given: StepOutput) -> StepOutput:
        return given._replace(size=None if isinstance(self.size, int) else self.size)

    def _apply(self, value: Any) -> AnyImage:
        image = as_image(value)
        return self._resize(image, *self._new_size(*image.size))

    def _compile(self, program: Program) -> Program | None:
        resample = arguments.resampling(self.interpolation)
        if isinstance(self.size, int):
            shorter = Operation(Kind.RESIZE_SHORTER, self.size, self.max_size or 0, resample)
            return program.then(shorter)
        return program.then(Operation(Kind.RESIZE, self.size[1], self.size[0], resample))

    def _new_size(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size[1], self.size[0]
        short = self.size
        long = int(short * max(width, height) / min(width, height))
        if self.max_size is not None and long > self.max_size:
            short, long = max(1, int(self.max_size * short / long)), self.max_size
        return (short, long) if width <= height else (long, short)


class Pad(Step):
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

    _is_random = False

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
    ) -> None:
        one_of("padding_mode", padding_mode, MODES)
        self.padding = arguments.whole_numbers("padding", padding, (1, 2, 4), 0)
        self.fill = arguments.real_numbers("fill", fill)
        self.padding_mode = padding_mode

    def _output(self, given: StepOutput) -> StepOutput:
        if given.size is None:
            return given
        left, top, right, bottom = (self.padding * 4)[:4]
        return given._replace(size=(top + given.size[0] + bottom, left + given.size[1] + right))

    def _apply(self, value: Any) -> AnyImage:
        left, top, right, bottom = (self.padding * 4)[:4]
        return pad(as_image(value), (left, top, right, bottom), self.fill, self.padding_mode)


class _Crop(Step):
    size: tuple[int, int]

    def _output(self, given: StepOutput) -> StepOutput:
        return given._replace(size=self.size)


class CenterCrop(_Crop):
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

    _is_random = False

    def __init__(self, size: Size) -> None:
        self.size = arguments.height_and_width(size)

    def _apply(self, value: Any) -> AnyImage:
        image = as_image(value)
        height, width = self.size
        short_x, short_y = max(0, width - image.size[0]), max(0, height - image.size[1])
        image = pad(image, (short_x // 2, short_y // 2, (short_x + 1) // 2, (short_y + 1) // 2))
        left, top = round((image.size[0] - width) / 2), round((image.size[1] - height) / 2)
        return image.crop(left, top, width, height)

    def _compile(self, program: Program) -> Program | None:
        return program.then(Operation(Kind.CENTER_CROP, self.size[1], self.size[0]))


class RandomCrop(_Crop):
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

    _is_random = True

    def __init__(
        self,
        size: Size,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
    ) -> None:
        one_of("padding_mode", padding_mode, MODES)
        self.size = arguments.height_and_width(size)
        self.padding = (
            None if padding is None else arguments.whole_numbers("padding", padding, (1, 2, 4), 0)
        )
        self.pad_if_needed = pad_if_needed
        self.fill = arguments.real_numbers("fill", fill)
        self.padding_mode = padding_mode

    def _apply(self, value: Any) -> AnyImage:
        image = as_image(value)
        height, width = self.size
        if self.padding:
            left, top, right, bottom = (self.padding * 4)[:4]
            image = pad(image, (left, top, right, bottom), self.fill, self.padding_mode)
        short_x, short_y = max(0, width - image.size[0]), max(0, height - image.size[1])
        if (short_x or short_y) and not self.pad_if_needed:
            raise ValueError(
                f"the image is {image.size[0]} wide and {image.size[1]} high, smaller than "
                f"RandomCrop({self.size}): resize it first, or pass pad_if_needed=True"
            )
        image = pad(image, (short_x, short_y, short_x, short_y), self.fill, self.padding_mode)
        return _crop_anywhere(image, width, height, uniform_source())

    def _compile(self, program: Program) -> Program | None:
        crop = Operation(Kind.RANDOM_CROP, self.size[1], self.size[0])
        return None if any(self.padding or ()) else program.then(crop)


class RandomResizedCrop(_Crop, _Resizing):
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

    _is_random = True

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

    def _apply(self, value: Any) -> AnyImage:
        return self._resize(self._crop(as_image(value)), self.size[1], self.size[0])

    def _compile(self, program: Program) -> Program | None:
        kind, resample = Kind.RANDOM_RESIZED_CROP, arguments.resampling(self.interpolation)
        height, width = self.size
        return program.then(Operation(kind, width, height, resample, 0, self.scale, self.ratio))

    def _crop(self, image: AnyImage) -> AnyImage:
        draw = uniform_source()
        full_width, full_height = image.size
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for _ in range(10):
            area = full_width * full_height * (smallest + (largest - smallest) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= full_width and 0 < height <= full_height:
                return _crop_anywhere(image, width, height, draw)
        # Nothing fitted: take the largest central crop whose ratio is allowed.
        width = max(1, min(full_width, round(full_height * widest)))
        height = max(1, min(full_height, round(full_width / narrowest)))
        return image.crop((full_width - width) // 2, (full_height - height) // 2, width, height)


def _crop_anywhere(image: AnyImage, width: int, height: int, draw: Callable[[], float]) -> AnyImage:
    top = int(draw() * (image.size[1] - height + 1))
    left = int(draw() * (image.size[0] - width + 1))
    return image.crop(left, top, width, height)


class _RandomFlip(Step):
    _is_random = True
    _vertical: bool

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability(p)

    def _output(self, given: StepOutput) -> StepOutput:
        return given

    def _apply(self, value: Any) -> AnyImage | PlannedArray:
        image = value if isinstance(value, PlannedArray) else as_image(value)
        return image.flip(vertical=self._vertical) if uniform_source()() < self.p else image

    def _compile(self, program: Program) -> Program | None:
        return program.then(Operation(Kind.FLIP_Y if self._vertical else Kind.FLIP_X, p=self.p))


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

    _vertical = False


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

    _vertical = True
