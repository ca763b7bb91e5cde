"""Checks the indices that a user gives for a subset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError, hide_secrets
from ...transforms.values import is_tensor


def index_array(indices: Any, size: int) -> NDArray[np.int64]:
    """Return a new array of indices from 0 to `size` - 1, or raise OptionError."""
    if isinstance(indices, slice):
        try:
            return np.arange(*indices.indices(size), dtype=np.int64)
        except (TypeError, ValueError, OverflowError) as error:
            raise OptionError(f"Cannot take {indices} of a dataset: {error}") from None
    array = _as_array(indices)
    if array.ndim != 1:
        raise OptionError(
            f"indices must have one axis, not the shape {array.shape}. Flatten them first."
        )
    if array.dtype == bool:
        if len(array) != size:
            raise OptionError(
                f"A mask needs one value for each of the {size} samples, but it has {len(array)}"
            )
        return np.flatnonzero(array).astype(np.int64)
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise OptionError(
            f"indices must be whole numbers or a mask of booleans, not {_shown(array[:3].tolist())}"
        )
    for index in (int(array.min()), int(array.max())):
        if not -size <= index < size:
            raise OptionError(f"Index {index} is out of range for a dataset of {size} samples")
    return array.astype(np.int64) % size


def _as_array(indices: Any) -> NDArray[Any]:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    if isinstance(indices, Set):
        raise OptionError("indices cannot be a set, which has no order. Pass sorted(indices).")
    if isinstance(indices, str | bytes | Mapping) or not isinstance(indices, Iterable):
        raise OptionError(
            f"indices must be a list, a range, a slice, an array or a mask, not {_shown(indices)}. "
            "For the first n samples, pass range(n). For a share of them, use split()."
        )
    given: Any = indices
    try:
        if is_tensor(given):
            return np.asarray(given.detach().cpu())
        return np.asarray(given if hasattr(given, "__array__") else list(given))
    except (TypeError, ValueError) as error:
        raise OptionError(f"indices must be a flat list of whole numbers: {error}") from None


def _shown(value: object) -> str:
    return hide_secrets(repr(value))[:80]
