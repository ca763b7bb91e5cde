"""Turns an image into a tensor in one pass, with the values that torchvision's steps give.

Those steps treat each level alone. So they are run once on an image of all 256 levels, and the
result is the table for every other image. It also shows the dtype, the class and the axis order.
"""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..imaging import context, engines
from .pending import is_pillows, pixels_of

_MOST_TABLES = 64


class _Table(NamedTuple):
    entries: bytes  # 256 for each channel
    dtype: Any
    kind: type  # Tensor, or a subclass
    planes: bool  # whether the memory is in the order (C, H, W), and not (H, W, C)


_tables: dict[object, _Table | None] = {}


def convert(image: Any, key: object, steps: Callable[[Any], Any]) -> Any:
    """Return `steps(image)`. `key` is a hashable value that changes whenever `steps` do."""
    torch = sys.modules["torch"]
    if not is_pillows(image):
        return steps(image)
    image.load()
    if image.mode not in ("RGB", "L") or min(image.size) < 2:  # one row or column has odd strides
        return steps(image)
    key = key, image.mode, torch.get_default_dtype()
    if (table := _tables.get(key, False)) is False:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(image.mode, steps)
    if not isinstance(table, _Table):
        return steps(image)
    pixels = pixels_of(image)
    height, width, channels = pixels.shape
    out = empty((channels, height, width) if table.planes else pixels.shape, table.dtype)
    # `numpy()` would make the tensor's storage unresizable.
    memory = (ctypes.c_char * out.nbytes).from_address(out.data_ptr())
    engines.kernels.look_up(pixels, channels, table.entries, memory, table.planes)
    out = out if table.planes else out.permute(2, 0, 1)
    return out if table.kind is torch.Tensor else out.as_subclass(table.kind)


def _make_table(mode: str, steps: Callable[[Any], Any]) -> _Table | None:
    """Return the table, or None if the steps raise or give something unexpected."""
    torch = sys.modules["torch"]
    levels = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (2, 1))).convert(mode)
    try:
        with context.changed(is_native=False):
            result = steps(levels)
        plain = result.as_subclass(torch.Tensor)
        entries = plain[:, 0].contiguous().view(torch.uint8).numpy().tobytes()
    except Exception:
        return None
    planes = _has_planes(plain)
    is_dense = planes or plain.permute(1, 2, 0).is_contiguous()
    if plain.shape != (len(mode), 2, 256) or not is_dense or plain.itemsize > 8 or vars(result):
        return None
    return _Table(entries, plain.dtype, type(result), planes)


def normalize(tensor: Any, mean: Any, std: Any) -> Any:
    """Return torchvision's `normalize` of a float image with one pass fewer, or else None."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad
    if not is_plain or tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return None
    if tensor.ndim != 3 or min(tensor.shape[1:]) < 2:
        return None
    values = [each.tolist() if hasattr(each, "tolist") else each for each in (mean, std)]
    if not all(_fits(each, len(tensor)) for each in values) or min(map(abs, values[1])) < 1e-30:
        return None
    mean, std = (np.array(each * (len(tensor) // len(each)), np.float32) for each in values)
    if planes := _has_planes(tensor):
        rows, mean, std = tensor, mean[:, None, None], std[:, None, None]
    elif (interleaved := tensor.permute(1, 2, 0)).is_contiguous():
        # torch is slow with an innermost axis of three, so repeat the values along a whole row.
        rows = interleaved.flatten(1)
        mean, std = np.tile(mean, tensor.shape[2]), np.tile(std, tensor.shape[2])
    else:
        return None
    out = empty(tuple(rows.shape if planes else interleaved.shape), tensor.dtype)
    torch.sub(rows, torch.from_numpy(mean), out=out.view(rows.shape)).div_(torch.from_numpy(std))
    return out if planes else out.permute(2, 0, 1)


def _has_planes(tensor: Any) -> bool:
    """With one channel, both orders are contiguous, and only the stride shows which it has."""
    return bool(tensor.is_contiguous() and tensor.stride(0) != 1)


def _fits(values: Any, channels: int) -> bool:
    is_list = type(values) in (list, tuple) and len(values) in (1, channels) and channels > 0
    return is_list and all(type(each) in (int, float) and math.fabs(each) < 1e6 for each in values)


def empty(shape: tuple[int, ...], dtype: Any) -> Any:
    if allocate := context.current().allocate:
        return allocate(shape, dtype)
    return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
