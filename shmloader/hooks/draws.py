"""Runs torchvision's own code for the random numbers of a crop, with fewer calls to torch.

That code takes the logarithm of its `ratio` each time, and makes a new tensor for each draw. So it
is run with stand-ins for its global names. The draws themselves are still torch's.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
from typing import Any

from ..imaging.context import lazy_images
from ..imaging.planned import PlannedImage
from .patches import Function

# All the global names and attributes of the versions that the stand-ins fit.
_NAMES = {
    *("F", "get_dimensions", "query_size", "torch", "log", "tensor", "empty", "uniform_", "item"),
    *("exp", "randint", "range", "int", "round", "math", "sqrt", "float", "min", "max", "any"),
    *("dict", "ValueError", "scale", "ratio", "_log_ratio", "size", "padding", "pad_if_needed"),
}


class _Torch(threading.local):
    """What `get_params` uses of torch, in one thread."""

    tensor = tuple

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        # The function is part of each key, because the program may replace it.
        self._log = functools.lru_cache(lambda log, ratio: log(torch.tensor(ratio)).tolist())
        # Each draw is read before the next is made. Inference mode would forbid the reuse.
        self._empty = functools.cache(torch.inference_mode(False)(lambda empty, size: empty(size)))
        with torch.inference_mode(False):
            self._whole_number = torch.empty(1, dtype=torch.int64)

    def log(self, ratio: Any) -> Any:
        return self._log(self._torch.log, ratio)

    def empty(self, size: int) -> Any:
        return self._empty(self._torch.empty, size)

    def randint(self, low: int, high: int, size: tuple[int, ...]) -> Any:
        if type(self._torch.randint) is not types.BuiltinFunctionType:
            return self._torch.randint(low, high, size=size)
        return self._whole_number.random_(low, high)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)


class _Functional:
    """What `get_params` uses of v1's functions."""

    @staticmethod
    def get_dimensions(image: Any) -> Any:
        if type(image) is PlannedImage:
            return 3, *image.size[::-1]
        return sys.modules["torchvision.transforms.functional"].get_dimensions(image)


@functools.lru_cache(16)
def quicker(function: Any) -> Function | None:
    """Return a `get_params` or `make_params` that also takes a PlannedImage, if it is a known one.

    A `ratio` must be two floats, and the default dtype must be float32.
    """
    function = getattr(function, "_unhooked", function)
    if not set(function.__code__.co_names) <= _NAMES:
        return None
    stand_ins = {"torch": _Torch(), "F": _Functional, "query_size": lambda all: all[0].size[::-1]}
    return types.FunctionType(function.__code__, function.__globals__ | stand_ins)


def is_usual_ratio(ratio: Any) -> bool:
    torch = sys.modules["torch"]
    is_pair = type(ratio) in (list, tuple) and list(map(type, ratio)) == [float, float]
    return is_pair and torch.get_default_dtype() is torch.float32


def hook(original: Function) -> Function:
    """For v1's `RandomResizedCrop.get_params`. It saves 6% of a small image's time."""
    quick = quicker(original)

    def get_params(img: Any, scale: Any, ratio: Any) -> Any:
        if quick and lazy_images() and is_usual_ratio(ratio):
            return quick(img, scale, ratio)
        return original(img, scale, ratio)

    return get_params
