"""The base classes of the built-in steps."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ..diagnostics.names import name_of
from ..imaging.plan import Conversion
from ..imaging.planned import PlannedImage
from ..imaging.program import Line, Operation, Program, Stage
from . import operations
from .arguments import shown
from .values import AnyImage, ArrayImage, PlannedArray, as_image, plain


class Step:
    """A built-in transform. `_operation` describes it, and `_compute` does what a plan cannot."""

    _calls_pillow: ClassVar[bool] = False  # whether it is quicker on lazy images

    def _operation(self, given: Conversion | None) -> Operation | None:
        """Return what the step adds to a plan with this conversion, or None if it cannot join."""
        return None

    def _compute(self, value: Any) -> Any:
        """Run the step on a value whose plan it cannot join."""
        raise NotImplementedError

    @property
    def _is_random(self) -> bool:
        operation = self._operation(None)
        return operation is None or operation.is_random

    def _apply(self, value: Any) -> Any:
        """Run the step. It takes and returns the types in `values`, or images and arrays."""
        if isinstance(value, PlannedImage):
            image, given = value, None
        elif isinstance(value, PlannedArray):
            image, given = value.image, value.conversion
        elif isinstance(value, Image.Image):
            image, given = PlannedImage(value), None
        else:
            return self._compute(value)
        operation = self._operation(given)
        if not (operation and image.is_rgb):
            return self._compute(value)
        image, conversion = operations.run(operation, image), operation.conversion or given
        return PlannedArray(image, conversion) if conversion else image

    def _compile(self, given: Program) -> Program:
        """Return a program with this step added."""
        operation = self._operation(given.conversion)
        if operation and given.stage != Stage.COMPUTED:
            return given.then(operation).noted(self._native_line(given))
        return self._compile_in_python(given)

    def _compile_in_python(self, given: Program) -> Program:
        """Do what `_compile` does, for a step that runs `_compute`."""
        result = given.in_python().then(self._operation(None) or Operation())
        if given.conversion:
            return result.noted(Line(self._name(), "not native: it is given an array"))
        return result.noted(self._native_line(given))

    def _native_line(self, given: Program) -> Line:
        how = "native"
        if given.stage == Stage.UNKNOWN:
            how = "native, if the step before leaves an RGB image or a native result"
        return Line(self._name(), how, is_native=True, calls_pillow=self._calls_pillow)

    def _name(self) -> str:
        """Return the step's name in `explain()` and in the statistics."""
        return name_of(self)

    def __call__(self, image: Any) -> Any:
        """Transform a PIL image or an array, and return the result."""
        return plain(self._apply(image))

    def __repr__(self) -> str:
        # The cache uses it as a key, so it must show all that decides the result.
        given = vars(self)
        names = [name for name in inspect.signature(type(self)).parameters if name in given]
        arguments = ", ".join(f"{n}={shown(given[n])}" for n in dict.fromkeys([*names, *given]))
        return f"{type(self).__name__}({arguments})"


class PixelStep(Step):
    """A step that makes Pillow's calls on an image. In a loader, the native kernels run them."""

    _calls_pillow = True
    _modes: ClassVar[tuple[str, ...] | None] = None  # None accepts all that Pillow accepts

    def _change(self, image: PlannedImage) -> PlannedImage:
        raise NotImplementedError

    def _compute(self, value: Any) -> AnyImage:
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
