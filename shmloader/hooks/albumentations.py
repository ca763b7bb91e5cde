"""Speeds up what most albumentations pipelines do: `Normalize`, and the copy after a turn.

`Normalize` calls albucore's `normalize`, which treats each level alone. So that function is run
once on an image of all 256 levels, and the result is the table for every other uint8 image.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..imaging import context, engines
from .patches import Function, Library, MakeHook, Patch, is_from
from .tensors import remembered

_FUNCTIONS, _UTILS = "albucore.functions", "albumentations.core.utils"


def _normalize(original: Function) -> Function:
    def normalize(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 3 and not keywords and context.lazy_images():
            image, mean, denominator = arguments
            table = _table(original, mean, denominator) if _is_colour_image(image) else None
            if table is not None:
                out = _empty(image.shape)
                engines.kernels.look_up(np.ascontiguousarray(image), 3, table, out, False)
                return out
        return original(*arguments, **keywords)

    return normalize


def _empty(shape: tuple[int, ...]) -> Any:
    """Return floats that lie in the batch slot, if the last batch stacked them unchanged."""
    if allocate := context.current().allocate:
        return allocate(shape, sys.modules["torch"].float32).numpy()
    return np.empty(shape, np.float32)


def _is_colour_image(image: Any) -> bool:
    """The library is quick enough with a grey image."""
    is_bytes = type(image) is np.ndarray and image.dtype == np.uint8
    return is_bytes and image.shape[2:] == (3,) and image.size > 0


def _table(original: Function, *values: Any) -> NDArray[np.float32] | None:
    """Return 256 entries for each channel, or None if the library must do the work."""
    if not all(type(each) in (np.ndarray, np.float32) for each in values):
        return None
    if any(each.size > 3 or each.dtype != np.float32 for each in values):
        return None
    key = tuple((type(each), each.shape, each.tobytes()) for each in values)
    return remembered((_FUNCTIONS, key), lambda: _make_table(original, values))


def _make_table(original: Function, values: tuple[Any, ...]) -> NDArray[np.float32] | None:
    levels = np.tile(np.arange(256, dtype=np.uint8)[None, :, None], (2, 1, 3))
    try:
        with np.errstate(all="raise"):  # the library would warn for each image
            result = original(levels, *values)
    except Exception:
        return None
    is_usual = result.shape == levels.shape and result.dtype == np.float32
    return np.ascontiguousarray(result[0].T) if is_usual and result.flags.c_contiguous else None


def _ensure_contiguous_output(original: Function) -> Function:
    """The library calls this before and after each step. `Transpose` and others return views."""

    def ensure_contiguous_output(arg: Any) -> Any:
        is_view = type(arg) is np.ndarray and not arg.flags.c_contiguous
        if is_view and _is_colour_image(arg) and min(arg.shape) > 1 and context.lazy_images():
            return _contiguous(arg)
        return original(arg)

    return ensure_contiguous_output


def _contiguous(view: NDArray[np.uint8]) -> Any:
    """Return `np.ascontiguousarray(view)`, which is slow if it has to move single pixels."""
    cv2 = sys.modules["cv2"]
    down, across, channel = view.strides
    if abs(down) < abs(across):
        return cv2.transpose(_contiguous(view.swapaxes(0, 1)))
    if across == -3:
        return cv2.flip(_contiguous(view[:, ::-1]), 1)
    if channel == -1:  # as in `image[..., ::-1]`, which makes RGB of BGR
        return cv2.merge(cv2.split(_contiguous(view[..., ::-1]))[::-1])
    return np.ascontiguousarray(view)


def _why_unfit(module: str, name: str, parameters: list[str]) -> str | None:
    function: Any = vars(sys.modules[module]).get(name)
    if function and not is_from(function, "albucore", "albumentations"):
        return f"{module}.{name} has been replaced"
    if not function or list(inspect.signature(function).parameters) != parameters:
        return "the hook is not made for this version"
    return None


def _library(
    module: str, name: str, parameters: list[str], make_hook: MakeHook, **fields: Any
) -> Library:
    return Library(
        module,
        functools.partial(_why_unfit, module, name, parameters),
        lambda: [Patch.of(sys.modules[module], name, make_hook)],
        owners=lambda: [sys.modules[module]],
        has_aliases=True,
        **fields,
    )


def _explain() -> str:
    if reason := LIBRARIES[0].why_unfit():
        return f"albumentations: Normalize runs as it is, since {reason}."
    return "albumentations: Normalize of a uint8 image is one table look-up."


LIBRARIES = (
    _library(_FUNCTIONS, "normalize", ["img", "mean", "denominator"], _normalize, explain=_explain),
    _library(_UTILS, "ensure_contiguous_output", ["arg"], _ensure_contiguous_output),
)
