"""Saves the calls to torch that `RandomResizedCrop.get_params` repeats for every image.

It takes the logarithm of its `ratio` each time, and makes a new tensor for each draw. Between two
decodes such calls run from cold caches, and take 6% of a small image's time. So the function's
own code is run with a stand-in for the `torch` module. The draws themselves are still torch's.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
from typing import Any

from ..imaging.context import lazy_images
from .patches import Function

# All the global names and attributes of the versions that the stand-in fits.
_NAMES = {
    *("F", "get_dimensions", "torch", "log", "tensor", "range", "empty", "uniform_", "item", "exp"),
    *("int", "round", "math", "sqrt", "randint", "float", "min", "max"),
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

    def log(self, ratio: Any) -> Any:
        return self._log(self._torch.log, ratio)

    def empty(self, size: int) -> Any:
        return self._empty(self._torch.empty, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)


def hook(original: Function) -> Function:
    torch, fits = sys.modules["torch"], set(original.__code__.co_names) == _NAMES
    quick = types.FunctionType(original.__code__, original.__globals__ | {"torch": _Torch()})

    def get_params(img: Any, scale: Any, ratio: Any) -> Any:
        is_usual = type(ratio) in (list, tuple) and list(map(type, ratio)) == [float, float]
        if fits and is_usual and lazy_images() and torch.get_default_dtype() is torch.float32:
            return quick(img, scale, ratio)
        return original(img, scale, ratio)

    return get_params
