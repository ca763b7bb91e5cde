"""Converts between arrays and tensors, also for bfloat16, which NumPy gets from ml_dtypes."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import OptionError


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Return a NumPy dtype. Raises OptionError for bfloat16 if ml_dtypes is not installed."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise OptionError(
            "NumPy needs the package ml_dtypes for bfloat16. Run `pip install ml_dtypes`, or use "
            "float16."
        ) from None
    kind: type[np.generic] = ml_dtypes.bfloat16
    return np.dtype(kind)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def to_numpy(value: Any) -> NDArray[Any]:
    """Do what `np.asarray` does, also for a tensor of bfloat16."""
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(value, getattr(torch, "Tensor", ()))
    if is_tensor and value.dtype == torch.bfloat16:
        return np.asarray(value.view(torch.int16)).view(dtype_named("bfloat16"))
    return np.asarray(value)


def to_torch(array: NDArray[Any]) -> Any:
    """Do what `torch.from_numpy` does, also for an array of bfloat16."""
    torch = sys.modules["torch"]
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
