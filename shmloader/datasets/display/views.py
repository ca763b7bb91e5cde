"""Turns what a transform returns back into pictures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...rng.reachable import reachable
from ...transforms.containers import MultiCrop
from ...transforms.values import is_tensor

Floats = NDArray[np.float32]

_CHANNELS = (1, 3, 4)
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
_OVERSHOOT = 0.2  # the share of a range by which a resize of floats may leave it
_SQUARE = 8  # pixels, in the pattern behind transparent parts


class View(NamedTuple):
    """One image of a sample, as (H, W, C). If `is_scaled`, 0 is black and 1 is white."""

    values: Floats
    is_scaled: bool


class _Normalization(NamedTuple):
    mean: Floats
    std: Floats


class ViewFinder:
    """Finds the images in what a dataset's transform returns, and undoes their Normalize."""

    def __init__(self, dataset: Any, longest_side: int) -> None:
        self._longest_side = longest_side
        crops = [step for step in reachable(dataset.transform) if isinstance(step, MultiCrop)]
        found = list(map(_normalizations, crops[0].transforms)) if crops else []
        self._of_each_view = [steps or [None] for steps in found] if any(found) else []
        # A subclass may have steps of its own, but those need not be in use.
        self._of_any_view = _normalizations(dataset.transform) or [None, *_normalizations(dataset)]

    def views(self, value: Any) -> Iterator[View]:
        arrays = list(_arrays(value))
        own = self._of_each_view if len(self._of_each_view) == len(arrays) else [[]] * len(arrays)
        for array, steps in zip(arrays, own, strict=True):
            values = _shrunk(array, self._longest_side)
            if array.dtype == np.uint8:
                yield View(values / np.float32(255), is_scaled=True)
            else:
                yield _restored(values, steps or self._of_any_view)


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    """Yield each image in a value, as (H, W, C)."""
    if isinstance(value, Image.Image):
        value = np.asarray(value if value.mode[0] in "IF" else value.convert("RGBA"))
    elif is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
    elif not isinstance(value, np.ndarray) or value.dtype.kind in "OUSc" or not value.size:
        return
    elif value.ndim > 3:
        yield from _arrays(list(value))
    elif value.ndim == 2:
        yield value[..., None]
    elif value.ndim == 3:
        first, last = value.shape[0] in _CHANNELS, value.shape[2] in _CHANNELS
        if last and (not first or value.dtype == np.uint8):
            yield value
        elif first:
            yield np.moveaxis(value, 0, -1)


def _shrunk(array: NDArray[Any], longest_side: int) -> Floats:
    planes = []
    for plane in np.moveaxis(array, -1, 0):
        image = Image.fromarray(np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0))
        image.thumbnail((longest_side, longest_side), Image.Resampling.BOX, reducing_gap=None)
        planes.append(np.asarray(image))
    return np.stack(planes, -1)


def _normalizations(root: object) -> list[_Normalization | None]:
    """Return the Normalize steps in `root`. Ours, torchvision's and Albumentations' look alike."""
    found: list[_Normalization | None] = []
    steps: Any = reachable(root)
    for step in steps:
        if any(kind.__name__ == "Normalize" for kind in type(step).__mro__):
            with suppress(AttributeError, TypeError, ValueError):
                mean, std = (
                    np.asarray(v).astype(np.float32).ravel() for v in (step.mean, step.std)
                )
                if np.isfinite([*mean, *std]).all():
                    found.append(_Normalization(mean, std))
    return found


def _restored(values: Floats, steps: Sequence[_Normalization | None]) -> View:
    """Undo the step that brings the values nearest to the range 0 to 1. None is no step."""
    views = [
        View(values * step.std + step.mean, True) if step else View(values, False)
        for step in steps
        if not step or {len(step.mean), len(step.std)} <= {1, values.shape[2]}
    ]
    return min(views, key=_excess, default=View(values, False))


def _excess(view: View) -> float:
    return float(np.abs(view.values - view.values.clip(0, 1)).mean())


def pictures(views: Sequence[View]) -> list[Image.Image]:
    """Return each view as an RGB image. Those whose range is unknown are all scaled alike."""
    low, high = _range([view.values for view in views if not view.is_scaled])
    return [_picture(v if is_scaled else (v - low) / (high - low)) for v, is_scaled in views]


def _range(arrays: list[Floats]) -> tuple[float, float]:
    least = min((float(array.min()) for array in arrays), default=0)
    most = max((float(array.max()) for array in arrays), default=0)
    for low, high in _USUAL_RANGES:
        margin = _OVERSHOOT * (high - low)
        is_centred = low == 0 and least < -most / 2  # as normalised values are
        if low - margin <= least and most <= high + margin and not is_centred:
            return low, high
    return least, max(most, least + 1)


def _picture(values: NDArray[Any]) -> Image.Image:
    values = values.clip(0, 1)
    if values.shape[2] == 4:
        rows, columns = np.indices(values.shape[:2]) // _SQUARE
        pattern = np.where((rows + columns) % 2, 0.6, 0.8)[..., None]
        values = values[..., :3] * values[..., 3:] + pattern * (1 - values[..., 3:])
    levels = np.rint(255 * values).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels).convert("RGB")
