"""Checks a loader's `weights=`, and turns it into the integers that samples are drawn by."""

from __future__ import annotations

import numbers
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.images import ImageList
from ..datasets.labels import label_array
from ..errors import OptionError
from ..rng.seeds import WeightedChoice

_TOTAL = 2.0**52  # about the sum of the integers; it is far below the range of a random word
_REMEDY = "Pass one number for each sample as weights= instead."


def weighted_choice(weights: Any, dataset: Any) -> WeightedChoice:
    """Return the choice among a dataset's samples. Raises OptionError if `weights` is invalid."""
    is_balanced = isinstance(weights, str) and weights == "balanced"
    values = _balanced(dataset) if is_balanced else _checked(weights, len(dataset))
    if not values.any():
        raise OptionError("No sample has a weight above 0, so none can be drawn")
    # Saved states rely on these values. Unlike `sum`, `cumsum` adds in one order on every machine.
    with np.errstate(under="ignore"):
        scaled = values / values.max()  # so that the sum cannot overflow
        shares = (scaled * (_TOTAL / scaled.cumsum()[-1])).astype(np.uint64)
    return WeightedChoice(np.maximum(shares, values > 0))


def _checked(weights: Any, size: int) -> NDArray[np.float64]:
    values = _as_floats(weights)
    if values is None or not values.ndim:
        raise OptionError(
            f'weights must be "balanced" or one number for each sample, not {reprlib.repr(weights)}'
        )
    if values.ndim > 1:
        raise OptionError(f"weights must have the shape ({size},), not {values.shape}")
    if len(values) != size:
        raise OptionError(
            f"The dataset has {size} samples, but weights has {len(values)} numbers. If they are "
            "the weights of classes, pass [weights[label] for label in dataset.targets]."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise OptionError(
            f"A weight must be finite and not negative, but weights[{bad[0]}] is {values[bad[0]]}"
        )
    return values


def _as_floats(weights: Any) -> NDArray[np.float64] | None:
    try:
        array = np.asarray(_from_tensor(weights))
        with np.errstate(over="ignore", under="ignore"):
            return array.astype(np.float64) if array.dtype.kind in "biufO" else None
    except (TypeError, ValueError, OverflowError):
        return None


def _from_tensor(value: Any) -> Any:
    """NumPy cannot read a torch tensor that is on a GPU, has a gradient, or holds bfloat16."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _balanced(dataset: Any) -> NDArray[np.float64]:
    """Return the weights that make all classes equally likely."""
    labels = _labels_of(dataset)
    if labels.ndim != 1 or not _are_classes(labels):
        raise OptionError(
            'weights="balanced" needs one whole number or string for each sample, but the labels '
            f"are {reprlib.repr(labels[:3].tolist())} and so on. {_REMEDY}"
        )
    if labels.dtype.kind == "O":  # sorting objects is slow, and they may be of several types
        counts = Counter(labels)
        return 1 / np.fromiter(map(counts.__getitem__, labels), np.float64, len(labels))
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / sizes[classes].astype(np.float64)


def _labels_of(dataset: Any) -> NDArray[Any]:
    is_ours = isinstance(dataset, ImageList)
    targets: Any = dataset._class_labels() if is_ours else getattr(dataset, "targets", None)
    if targets is None:
        raise OptionError(
            f'weights="balanced" needs the labels, but this {type(dataset).__name__} has no '
            f"attribute `targets` that lists them. {_REMEDY}"
        )
    try:
        # `targets` may read a file for each label, so it is gone through only once.
        labels = list(targets) if isinstance(targets, Sequence) else _from_tensor(targets)
        return label_array(labels, len(dataset))
    except (OptionError, TypeError):
        raise OptionError(
            f'weights="balanced" needs one label for each of the {len(dataset)} samples, but '
            f"dataset.targets is {reprlib.repr(targets)}. {_REMEDY}"
        ) from None


def _are_classes(labels: NDArray[Any]) -> bool:
    if labels.dtype.kind == "f":  # as for a binary cross-entropy
        return bool((labels == np.floor(labels)).all())
    if labels.dtype.kind == "O":
        allowed = str, bytes, numbers.Integral, type(None)
        return all(issubclass(kind, allowed) for kind in set(map(type, labels)))
    return labels.dtype.kind in "biuUST"
