"""Steps that crop, resize and flip. Each needs only the image's size, never its pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..checks import one_of, whole_number
from ..errors import OptionError
from ..randomness import uniform_source
from . import arguments
from .arguments import Interpolation, InterpolationMode, Size
from .compose import Step
from .padding import MODES, pad
from .values import Canvas, Planes, as_canvas


class _Resizing(Step):
    def __init__(self, interpolation: Interpolation, antialias: bool | None) -> None:
        arguments.resampling(interpolation)
        self.interpolation = interpolation
        self.antialias = antialias

    def _resize(self, canvas: Canvas, width: int, height: int) -> None:
        resample = arguments.resampling(self.interpolation)
        # As in torchvision, the flag means nothing for an image or for the nearest filter.
        if isinstance(canvas, Planes) and not self.antialias and resample != resample.NEAREST:
            raise ValueError("arrays are resized with antialias=True only: resize before ToTensor")
        canvas.resize(width, height, resample)


class Resize(_Resizing):
    """To `size` = (height, width), or so that the shorter side is `size`."""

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

    def _apply(self, value: Any) -> Canvas:
        canvas = as_canvas(value)
        self._resize(canvas, *self._new_size(*canvas.size))
        return canvas

    def _new_size(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size[1], self.size[0]
        short = self.size
        long = int(short * max(width, height) / min(width, height))
        if self.max_size is not None and long > self.max_size:
            short, long = max(1, int(self.max_size * short / long)), self.max_size
        return (short, long) if width <= height else (long, short)


class CenterCrop(Step):
    """A smaller image is first padded with black."""

    def __init__(self, size: Size) -> None:
        self.size = arguments.height_and_width(size)

    def _apply(self, value: Any) -> Canvas:
        canvas = as_canvas(value)
        height, width = self.size
        short_x, short_y = max(0, width - canvas.size[0]), max(0, height - canvas.size[1])
        pad(canvas, (short_x // 2, short_y // 2, (short_x + 1) // 2, (short_y + 1) // 2))
        left, top = round((canvas.size[0] - width) / 2), round((canvas.size[1] - height) / 2)
        canvas.crop(left, top, width, height)
        return canvas


class RandomCrop(Step):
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

    def _apply(self, value: Any) -> Canvas:
        canvas = as_canvas(value)
        height, width = self.size
        if self.padding:
            left, top, right, bottom = (self.padding * 4)[:4]
            pad(canvas, (left, top, right, bottom), self.fill, self.padding_mode)
        short_x, short_y = max(0, width - canvas.size[0]), max(0, height - canvas.size[1])
        if (short_x or short_y) and not self.pad_if_needed:
            raise ValueError(
                f"the image is {canvas.size[0]} wide and {canvas.size[1]} high, smaller than "
                f"RandomCrop({self.size}): resize it first, or pass pad_if_needed=True"
            )
        pad(canvas, (short_x, short_y, short_x, short_y), self.fill, self.padding_mode)
        _crop_anywhere(canvas, width, height, uniform_source())
        return canvas


class RandomResizedCrop(_Resizing):
    """Crops a share `scale` of the area, with width / height in `ratio`, and resizes it."""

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

    def _apply(self, value: Any) -> Canvas:
        canvas = as_canvas(value)
        self._crop(canvas)
        self._resize(canvas, self.size[1], self.size[0])
        return canvas

    def _crop(self, canvas: Canvas) -> None:
        draw = uniform_source()
        full_width, full_height = canvas.size
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for _ in range(10):
            area = full_width * full_height * (smallest + (largest - smallest) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= full_width and 0 < height <= full_height:
                _crop_anywhere(canvas, width, height, draw)
                return
        # Nothing fitted: take the largest central crop whose ratio is allowed.
        width = max(1, min(full_width, round(full_height * widest)))
        height = max(1, min(full_height, round(full_width / narrowest)))
        canvas.crop((full_width - width) // 2, (full_height - height) // 2, width, height)


def _crop_anywhere(canvas: Canvas, width: int, height: int, draw: Callable[[], float]) -> None:
    top = int(draw() * (canvas.size[1] - height + 1))
    left = int(draw() * (canvas.size[0] - width + 1))
    canvas.crop(left, top, width, height)


class _RandomFlip(Step):
    _vertical: bool

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability(p)

    def _apply(self, value: Any) -> Canvas:
        canvas = as_canvas(value)
        if uniform_source()() < self.p:
            canvas.flip(vertical=self._vertical)
        return canvas


class RandomHorizontalFlip(_RandomFlip):
    _vertical = False


class RandomVerticalFlip(_RandomFlip):
    _vertical = True
