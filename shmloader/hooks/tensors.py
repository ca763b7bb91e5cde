"""Turns an image into a tensor in one pass, with the values that a library's own steps give.

Those steps treat each level alone. So they are run once on an image of all 256 levels, and the
result is the table for every other image. It also shows the dtype, the class and the axis order.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..imaging import context, engines
from ..imaging.plan import Conversion, Form, results_of
from ..imaging.planned import PlannedImage
from ..imaging.sources import Pixels, PixelSource
from .pending import Pending, is_pillows, pixels_of

_Result = TypeVar("_Result")

_MOST_TABLES = 64
_SMALL_IMAGE = 1 << 16  # pixels; copying all of it is quicker than cropping it in Pillow first


class Table(NamedTuple):
    """What some steps make of each level, and the kind of tensor that they return."""

    entries: bytes  # 256 for each channel
    dtype: Any
    kind: type  # Tensor, or a subclass
    planes: bool  # whether the memory is in the order (C, H, W), and not (H, W, C)

    def write(self, image: PlannedImage | Pixels, out: Any) -> None:
        """Fill a contiguous tensor."""
        if isinstance(image, PlannedImage):
            conversion = _conversion(self.entries, self.dtype.itemsize, self.planes)
            image.write(memory_of(out, (out.nbytes,)), conversion)
        else:
            memory = memory_of(out, (out.nbytes,))
            engines.kernels.look_up(image, image.shape[2], self.entries, memory, self.planes)

    @staticmethod
    @functools.lru_cache(_MOST_TABLES)
    def of(conversion: Conversion) -> Table:
        """Return the table that does what a conversion of our own steps does."""
        torch, is_floats = sys.modules["torch"], conversion.form == Form.FLOAT
        entries = results_of(conversion).tobytes() if is_floats else bytes(range(256)) * 3
        dtype = getattr(torch, conversion.result_dtype.name)
        return Table(entries, dtype, torch.Tensor, planes=not conversion.is_interleaved)

    def values(self) -> Any:
        """Return the entries as a tensor, with a row for each channel."""
        return (
            sys.modules["torch"].frombuffer(bytearray(self.entries), dtype=self.dtype).view(-1, 256)
        )

    def followed_by(self, step: Callable[[Any], Any]) -> Table | None:
        """Return the table of these steps and one more, or None if that one fails on it."""
        rows = self.values()[:, None].repeat(1, 2, 1)
        rows = rows if self.planes else rows.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        return _make_table(len(rows), lambda: step(rows.as_subclass(self.kind)))

    def tensor_of(self, image: PlannedImage | Pixels) -> Any:
        """Return an image's tensor. It is deferred if the context asks for that."""
        defer = context.current().defer
        if defer and (isinstance(image, PlannedImage) or image.shape[2] == 3):
            return defer(image, self)
        return self.computed(image)

    def computed(self, image: PlannedImage | Pixels) -> Any:
        height, width, channels = (
            (*image.size[::-1], 3) if isinstance(image, PlannedImage) else image.shape
        )
        out = empty(
            (channels, height, width) if self.planes else (height, width, channels), self.dtype
        )
        self.write(image, out)
        out = out if self.planes else out.permute(2, 0, 1)
        return out if self.kind is type(out) else out.as_subclass(self.kind)


@functools.lru_cache(_MOST_TABLES)
def _conversion(entries: bytes, width: int, planes: bool) -> Conversion:
    words = np.dtype(f"u{width}")  # NumPy may not have the tensor's dtype
    return Conversion(Form.FLOAT, dtype=words, channels_last=not planes, table=entries)


_tables: dict[object, Any] = {}


def remembered(key: object, make_table: Callable[[], _Result]) -> _Result:
    """Return the table with this key, which is made at its first use. Only a few are kept."""
    table: _Result
    try:
        table = _tables[key]
    except KeyError:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = make_table()
    return table


def table_for(key: object, channels: int, convert_levels: Callable[[], Any]) -> Table | None:
    """Return the table, or None if the steps raise or give something unexpected.

    `convert_levels` runs them on `levels()`. `key` is hashable, and changes whenever they do.
    """
    key = key, channels, sys.modules["torch"].get_default_dtype()
    return remembered(key, lambda: _make_table(channels, convert_levels))


def levels(mode: str = "RGB") -> Image.Image:
    """Return an image with two rows of all 256 levels."""
    return Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (2, 1))).convert(mode)


def _make_table(channels: int, convert_levels: Callable[[], Any]) -> Table | None:
    torch = sys.modules["torch"]
    try:
        with context.changed(is_native=False):
            result = convert_levels()
        plain = result.as_subclass(torch.Tensor)
        entries = plain[:, 0].contiguous().view(torch.uint8).numpy().tobytes()
    except Exception:
        return None
    planes = _has_planes(plain)
    is_dense = planes or plain.permute(1, 2, 0).is_contiguous()
    if plain.shape != (channels, 2, 256) or not is_dense or plain.itemsize > 8 or vars(result):
        return None
    return Table(entries, plain.dtype, type(result), planes)


def convert(image: Any, key: object, steps: Callable[[Any], Any]) -> Any:
    """Return `steps(image)`, where `key` is as for `table_for`."""
    if not is_pillows(image):
        return steps(image)
    image.load()
    if image.mode not in ("RGB", "L") or min(image.size) < 2:  # one row or column has odd strides
        return steps(image)
    table = table_for(key, len(image.mode), lambda: steps(levels(image.mode)))
    if not table:
        return steps(image)
    planned = planned_image(image) if Pending.of(image) else None
    if planned and (not planned.is_whole or context.current().defer):
        return table.tensor_of(planned)
    return table.tensor_of(pixels_of(image))


def planned_image(image: Any) -> PlannedImage | None:
    """Return a PIL image as a PlannedImage, if it is in RGB and cannot fail to load."""
    if not is_pillows(image) or image.mode != "RGB" or getattr(image, "tile", None):
        return None
    if pending := Pending.of(image):
        if getattr(pending.planned.source, "channels", 3) == 3:
            return pending.planned
    elif image.width * image.height > _SMALL_IMAGE:
        return PlannedImage(image)
    return PlannedImage(PixelSource.of(pixels_of(image))) if all(image.size) else None


def planned_tensor(tensor: Any) -> PlannedImage | None:
    """Return a plain uint8 tensor of shape (3, H, W) as a PlannedImage. It may share the memory."""
    torch = sys.modules["torch"]
    if tensor.dtype != torch.uint8 or not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    if tensor.is_nested or tensor.ndim != 3 or tensor.shape[0] != 3 or min(tensor.shape) < 2:
        return None
    if not has_memory(tensor):
        return None
    planes = memory_of(tensor, tuple(tensor.shape), tensor.stride())
    pixels = planes.transpose(1, 2, 0)
    if pixels.strides[1:] != (3, 1) or pixels.strides[0] < 3 * pixels.shape[1]:
        pixels = np.empty(pixels.shape, np.uint8)
        red, green, blue = np.ascontiguousarray(planes)[..., None]
        engines.kernels.merge(pixels, red, green, blue, engines.simd)
    return PlannedImage(PixelSource.of(pixels))


def has_memory(tensor: Any) -> bool:
    """Return False for a tensor that only stands in for another, as under `vmap`."""
    try:
        return bool(tensor.data_ptr())
    except RuntimeError:
        return False


def memory_of(tensor: Any, shape: tuple[int, ...], strides: Any = None) -> NDArray[np.uint8]:
    """Return a view of a tensor's bytes. `numpy()` would make its storage unresizable."""
    interface = {"version": 3, "typestr": "|u1", "shape": shape, "strides": strides}
    interface["data"] = tensor.data_ptr(), False
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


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
