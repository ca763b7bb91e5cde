"""The base class of the steps that compute new pixels, and cannot be part of a plan."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ..imaging.planned import PlannedImage
from .compose import Step, StepOutput
from .values import AnyImage, ArrayImage, as_image

Draw = Callable[[], float]  # returns a random number from 0 up to, but not including, 1


def between(draw: Draw, low: float, high: float) -> float:
    return low + (high - low) * draw()


class PixelStep(Step):
    """A step that makes Pillow's calls on an image. In a loader, the native kernels run them."""

    _is_random = True
    _calls_pillow = True
    _modes: ClassVar[tuple[str, ...] | None] = None  # None accepts all that Pillow accepts

    @abstractmethod
    def _change(self, image: PlannedImage) -> PlannedImage: ...

    def _output(self, given: StepOutput) -> StepOutput:
        return given

    def _apply(self, value: Any) -> AnyImage:
        image = as_image(value)
        if isinstance(image, ArrayImage):
            return self._change_array(image)
        if self._modes and image.mode not in self._modes:
            raise TypeError(
                f"{type(self).__name__} takes images in mode {' or '.join(self._modes)}, "
                f'not {image.mode}: load them with mode="RGB", or call convert("RGB") first'
            )
        return self._change(image)

    def _change_array(self, image: ArrayImage) -> ArrayImage:
        array = image.array
        if array.dtype != np.uint8 or array.shape[:-2] not in ((), (1,), (3,)):
            raise TypeError(
                f"{type(self).__name__} runs in Pillow, so an array must be one uint8 image with "
                f"1 or 3 channels, not {array.dtype} of shape {array.shape}: put it before ToTensor"
            )
        is_rgb = array.shape[:-2] == (3,)
        rows = np.moveaxis(array, 0, -1) if is_rgb else array.reshape(array.shape[-2:])
        result = np.array(self._change(PlannedImage(Image.fromarray(rows))).render())
        if result.ndim == array.ndim == 2:
            return replace(image, array=result)
        return replace(image, array=np.moveaxis(np.atleast_3d(result), -1, 0))
