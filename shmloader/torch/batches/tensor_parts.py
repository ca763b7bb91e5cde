"""Splits a collated batch into parts for a slot, so that no tensor's data is pickled."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data._utils import collate

from ...batch.dtypes import is_bfloat16, to_torch
from ...batch.parts import Part, part_of
from ...batch.records import Uncollated
from ...imaging.lazy.patches import Function, Patch
from ...imaging.lazy.tensors import allocator, empty
from ...memory.leases import Bytes

StartOf = Callable[[list[Any]], int | None]


def _keep_whole(values: Any, *, collate_fn_map: Any = None) -> Any:
    return values  # as for strings


def _collate_arrays(arrays: Any, *, collate_fn_map: Any = None) -> Any:
    if is_bfloat16(arrays[0].dtype):
        return collate.collate(with_bfloat16_tensors(list(arrays)), collate_fn_map=collate_fn_map)
    return collate.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)


# These are in PyTorch's own table, because a user's collate_fn may call `default_collate`.
collate.default_collate_fn_map[Uncollated] = _keep_whole
if collate.default_collate_fn_map.get(np.ndarray) is collate.collate_numpy_array_fn:
    collate.default_collate_fn_map[np.ndarray] = _collate_arrays


def with_bfloat16_tensors(sample: Any) -> Any:
    """Return a sample with tensors for its arrays of bfloat16, which PyTorch cannot convert."""
    if type(sample) is dict:
        return {key: with_bfloat16_tensors(value) for key, value in sample.items()}
    if type(sample) in (list, tuple):
        return type(sample)(map(with_bfloat16_tensors, sample))
    is_ours = isinstance(sample, np.ndarray) and is_bfloat16(sample.dtype)
    return to_torch(sample) if is_ours else sample


def parts_of(batch: Any, start_of: StartOf) -> list[Part]:
    """`start_of` says where tensors that are to be stacked lie in the slot, if they do already."""
    # Classes are pickled by reference where that works, so that they arrive as themselves.
    try:
        return _parts(batch, pickle.Pickler, start_of)
    except (pickle.PicklingError, AttributeError):
        return _parts(batch, cloudpickle.Pickler, start_of)


class _Stack:
    """Tensors that are stacked only as they are written into the slot."""

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors


def collate_lazily(samples: Any) -> Any:
    """Collate as `default_collate` does, but stack the tensors only when they are written."""
    stock = collate.default_collate_fn_map
    # A user's own collate function or container must be given real tensors.
    ours = (getattr(f, "__module__", None) in (__name__, collate.__name__) for f in stock.values())
    if not (all(ours) and isinstance(samples, list) and samples and _is_simple(samples[0])):
        return collate.default_collate(samples)
    return collate.collate(samples, collate_fn_map=stock | {torch.Tensor: _stack_later})


def _is_simple(sample: Any) -> bool:
    if type(sample) in (dict, list, tuple):
        return all(map(_is_simple, sample.values() if type(sample) is dict else sample))
    plain = torch.Tensor | np.ndarray | np.generic | int | float | str | bytes | Uncollated
    return isinstance(sample, plain)


def keep_out_of_dev_shm() -> None:
    """Stop `default_collate` from stacking into a file in /dev/shm, as it does in a worker."""
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = stack_privately


def stack_privately(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    if tensors[0].is_nested or tensors[0].layout != torch.strided:
        return collate.collate_tensor_fn(tensors)  # it raises the error that explains this
    if not _are_alike(tensors):
        return torch.stack(tensors).contiguous()
    first = tensors[0]  # if collate_fn returns this stack, the next one is made in the slot
    out = empty((len(tensors), *first.shape), first.dtype)
    torch.stack(tensors, out=out)
    return out


@contextmanager
def stacking_in_slot() -> Iterator[None]:
    """Within this block, `torch.stack` may put its result straight into the batch slot."""
    patch = Patch(torch, "stack", _stack_hook)
    try:
        yield
    finally:
        patch.undo()


def _stack_hook(original: Function) -> Function:
    def stack(tensors: Any, dim: Any = 0, **keywords: Any) -> Any:
        allocate = allocator.get()
        if keywords or not allocate or dim != 0 or not _are_contiguous_rows(tensors):
            return original(tensors, **keywords) if dim == 0 else original(tensors, dim, **keywords)
        return original(tensors, out=allocate((len(tensors), *tensors[0].shape), tensors[0].dtype))

    return stack


def _are_contiguous_rows(tensors: Any) -> bool:
    if type(tensors) not in (list, tuple) or {type(each) for each in tensors} != {torch.Tensor}:
        return False
    return _are_alike(tensors) and all(each.is_contiguous() for each in tensors)


def _are_alike(tensors: Any) -> bool:
    """Return whether these are plain tensors of one shape and dtype, and not empty."""
    first = tensors[0]
    alike = all(_is_plain(t) and (t.shape, t.dtype) == (first.shape, first.dtype) for t in tensors)
    return alike and first.numel() > 0


def _stack_later(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    return _Stack(tensors) if _are_alike(tensors) else stack_privately(tensors)


def _is_plain(value: Any) -> bool:
    """Return whether this is a tensor that its dtype, shape, bytes and attributes describe."""
    kind = type(value)
    return (
        (kind is torch.Tensor or kind.__module__.startswith("torchvision.tv_tensors"))
        and isinstance(value, torch.Tensor)
        and (value.device.type, value.layout) == ("cpu", torch.strided)
        and not (value.requires_grad or value.is_nested or value.is_quantized)
    )


def _parts(batch: Any, pickler: Any, start_of: StartOf) -> list[Part]:
    parts: list[Part] = []
    known: dict[int, tuple[Any, Any]] = {}  # the value is kept so that its id is not used again

    class Pickler(pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if id(value) not in known and (found := _taken_apart(value, start_of)):
                parts.append(found[0])
                known[id(value)] = value, (len(parts), *found[1:])
            return known[id(value)][1] if id(value) in known else None

    try:
        Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
        return [part_of(stream.getvalue()), *parts]
    finally:  # the class above is garbage only to the cycle collector, and must keep no tensor
        known.clear()
        parts.clear()


def _taken_apart(value: Any, start_of: StartOf) -> tuple[Any, ...] | None:
    """Return an array's Part, a function that rebuilds the array, and that function's arguments."""
    if type(value) is _Stack:
        dtype, shape = value.tensors[0].dtype, (len(value.tensors), *value.tensors[0].shape)
        part = Part(
            math.prod(shape) * dtype.itemsize,
            lambda out: torch.stack(value.tensors, out=_tensor(out, dtype, shape)),
            start_of(value.tensors),
        )
        return part, _tensor, dtype, shape
    if type(value) is np.ndarray and _holds_numbers(value.dtype) and value.size:
        layout = value.dtype, value.shape, np.isfortran(value)
        return (
            Part(value.nbytes, lambda out: np.copyto(_array(out, *layout), value)),
            _array,
            *layout,
        )
    if _is_plain(value) and value.numel():
        # Keep its order in memory, such as channels last.
        order = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
        form = value.dtype, tuple(value.shape), None if value.is_contiguous() else order
        part = Part(value.nbytes, lambda out: _tensor(out, *form).copy_(value), start_of([value]))
        return part, _tagged, type(value), vars(value), *form
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        torch.save(value, saved := io.BytesIO())  # plain unpickling keeps these alive for good
        return part_of(saved.getvalue()), _loaded
    return None


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_bfloat16(dtype)


def _loaded(data: Bytes) -> Any:
    return torch.load(io.BytesIO(data.data), weights_only=False)  # it is our own worker's


def _array(data: Bytes, dtype: Any, shape: tuple[int, ...], fortran: bool) -> Any:
    return data.view(dtype).reshape(shape, order="F" if fortran else "C")


def _tensor(data: Bytes, dtype: Any, shape: tuple[int, ...], order: list[int] | None = None) -> Any:
    flat = torch.from_numpy(data).view(dtype)
    if order is None:
        return flat.view(shape)
    return flat.view([shape[axis] for axis in order]).permute(np.argsort(order).tolist())


def _tagged(data: Bytes, kind: type, attributes: dict[str, Any], *form: Any) -> Any:
    tensor = _tensor(data, *form)
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
