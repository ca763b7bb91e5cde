"""torch's antialiased resize of uint8 tensors, which torchvision's v2 and Hugging Face use."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..imaging import context
from ..imaging.plan import INTERLEAVED, Conversion, Form, TorchFilter
from ..imaging.planned import PlannedImage
from ..imaging.sources import PixelSource
from . import tensors
from .patches import Function

_PLANES = Conversion(Form.CHW)


@functools.cache
def filter_named(name: str) -> TorchFilter | None:
    """Return our filter for an interpolation, if it gives this torchvision's bytes on this CPU."""
    from torchvision.transforms import InterpolationMode, v2

    noise = np.random.RandomState(0).randint(0, 256, (61, 83, 3), np.uint8)
    image = PlannedImage(PixelSource.of(noise))
    try:
        ours, tensor = TorchFilter[name.upper()], torch.from_numpy(noise).permute(2, 0, 1)
        for width, height in (29, 23), (127, 19), (83, 97):
            with context.changed(lazy=None):
                theirs = v2.functional.resize(tensor, [height, width], InterpolationMode(name))
            if not np.array_equal(
                image.resize(width, height, ours).pixels(), theirs.permute(1, 2, 0)
            ):
                return None
    except Exception:
        return None
    return ours


def hook(original: Function) -> Function:
    """For torch's `interpolate`, as v2's `resize` calls it."""

    def interpolate(image: Any, *arguments: Any, **keywords: Any) -> Any:
        is_usual = type(image) is torch.Tensor and image.dtype == torch.uint8 and not arguments
        if is_usual and context.lazy_images() and not torch.jit.is_tracing():
            resized = _resized(image, **keywords)
            if resized is not None:
                return resized
        return original(image, *arguments, **keywords)

    return interpolate


def keep_scriptable(hook: Any) -> None:
    """TorchScript can compile a call of `interpolate`, but not that overloaded function itself."""
    vars(hook).update(__prepare_scriptable__=lambda: _interpolate)
    hook.__module__ = __name__  # or it would find the overloads by this name


def _interpolate(
    image: torch.Tensor, size: list[int], mode: str, align_corners: bool | None, antialias: bool
) -> torch.Tensor:
    return torch.nn.functional.interpolate(
        image, size, mode=mode, align_corners=align_corners, antialias=antialias
    )


def _resized(
    batch: Any, size: Any = None, mode: Any = "", antialias: Any = False, **others: Any
) -> Any:
    """Return what `interpolate` does for a batch of one RGB image, or None."""
    if antialias is not True or others != {"align_corners": False} or batch.shape[:-3] != (1,):
        return None
    # With a width of 1, torch gives other values.
    if type(size) is not list or list(map(type, size)) != [int, int] or min(size) < 2:
        return None
    resample = filter_named(mode)
    image = tensors.planned_tensor(batch[0]) if resample else None
    if not (image and resample):
        return None
    (height, width), strides = size, batch.stride()
    is_interleaved = (
        strides[1] < strides[3] < strides[2] and strides[0] >= strides[2] * batch.shape[2]
    )
    if not (is_interleaved or strides[3] == 1 or strides[1] == 1):
        return None
    out = tensors.empty(
        (1, height, width, 3) if is_interleaved else (1, 3, height, width), batch.dtype
    )
    conversion = INTERLEAVED if is_interleaved else _PLANES
    image.resize(width, height, resample).write(tensors.memory_of(out, (out.nbytes,)), conversion)
    return out.permute(0, 3, 1, 2) if is_interleaved else out
