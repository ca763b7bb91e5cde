"""Splits a collated batch into parts for a slot, so that no tensor's data is pickled.

It is pickled as PyTorch's workers pickle it, but each storage goes into the slot. So PyTorch's own
code decides a tensor's class, strides and autograd state, and which tensors share their memory.
"""

from __future__ import annotations

import copy
import enum
import functools
import io
import math
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from ...batch.dtypes import is_bfloat16
from ...batch.parts import Part, part_of
from ...memory.leases import Bytes
from ...pipeline.backends.forking_pickler import CloudForkingPickler
from .. import internals
from .collation import Stack
from .deferred import DeferredTensor, computed

StartOf = Callable[[list[Any]], int | None]
_Builder = Callable[[Bytes], Any]  # makes an array or a storage of its part

_SLACK = 1 << 16  # unused bytes that are not worth avoiding
_WIDEST_ITEM = 16  # bytes


class Kept(enum.Enum):
    """What happens to a storage that the dataset keeps. PyTorch shares it with the loop."""

    SHARED = enum.auto()
    SHARED_IF_LARGE = enum.auto()  # for a stream, whose generator keeps even its newest sample
    COPIED = enum.auto()  # the part that the batch uses, so that the worker may die


def parts_of(held: list[Any], start_of: StartOf, kept: Kept) -> list[Part]:
    """Take the batch out of `held`, which must be the last reference to it, and return its parts.

    `start_of` says where tensors that are to be stacked lie in the slot, if they do already.
    """
    found = _Contents.of(held[0], {})
    if kept is Kept.COPIED and (stand_ins := dict(_stand_ins(found))):
        found = _Contents.of(held[0], stand_ins)
    wasteful = {key for key, tensors in found.tensors.items() if _waste_their_storage(tensors)}
    held.clear()
    found.tensors.clear()
    parts, builders = list[Part](), list[_Builder]()
    for value in found.arrays:
        may_share = kept is Kept.SHARED or (kept is Kept.SHARED_IF_LARGE and id(value) in wasteful)
        if type(value) is torch.UntypedStorage and (
            (may_share and internals.has_tensors(value))
            or (kept is not Kept.COPIED and value.is_shared())
        ):
            part, builder = _shared_storage(value)
        else:
            part, builder = _taken_apart(value, start_of)
        parts.append(part)
        builders.append(builder)
    return [part_of(found.pickled), part_of(bytes(ForkingPickler.dumps(builders))), *parts]


def batch_of(parts: list[Bytes]) -> Any:
    """Undo `parts_of`. The batch's tensors and arrays use the memory of the parts."""
    builders = pickle.loads(parts[1].data)
    arrays = [build(part) for build, part in zip(builders, parts[2:], strict=True)]
    return _Unpickler(parts[0], arrays).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled.data))
        self._arrays = arrays

    def persistent_load(self, pid: Any) -> Any:
        """`pid` is the number of an array, or else a tensor that stands in for another."""
        return self._arrays[pid] if type(pid) is int else pid


class _Contents:
    """A batch's pickle, and the storages, arrays and stacks that were left out of it."""

    def __init__(self, stand_ins: dict[int, Any]) -> None:
        self.pickled = b""
        self.arrays: list[Any] = []
        self.tensors: dict[int, list[Any]] = {}  # by the id of their storage
        self._numbers: dict[int, int] = {}  # by id: the place in `arrays`
        self._stand_ins = stand_ins  # by the id of a tensor

    @classmethod
    def of(cls, batch: Any, stand_ins: dict[int, Any]) -> _Contents:
        # Classes are pickled by reference where that works, so that they arrive as themselves.
        try:
            return cls(stand_ins)._filled(batch, _Pickler)
        except (pickle.PicklingError, AttributeError):
            return cls(stand_ins)._filled(batch, _CloudPickler)

    def _filled(self, batch: Any, kind: Any) -> _Contents:
        stream = io.BytesIO()
        kind(stream, self).dump(batch)
        self.pickled = stream.getvalue()
        return self

    def take(self, value: Any) -> Any:
        """Return what to pickle in place of a value, or None."""
        if isinstance(value, DeferredTensor) and (plain := computed(value)) is not value:
            return plain
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            if _has_own_storage(value):
                self.tensors.setdefault(id(value.untyped_storage()), []).append(value)
            return self._stand_ins.get(id(value))
        if not _is_array(value):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._numbers[id(value)]


class _Pickler(ForkingPickler):
    def __init__(self, stream: io.BytesIO, contents: _Contents) -> None:
        super().__init__(stream)
        self._take = contents.take

    def persistent_id(self, value: Any) -> Any:
        return self._take(value)


class _CloudPickler(CloudForkingPickler):
    def __init__(self, stream: io.BytesIO, contents: _Contents) -> None:
        super().__init__(stream)
        self._take = contents.take

    def persistent_id(self, value: Any) -> Any:
        return self._take(value)


def _is_array(value: Any) -> bool:
    kind = type(value)
    if kind is np.ndarray:
        holds_numbers = value.dtype.kind in "biufc" or is_bfloat16(value.dtype)
        return bool(holds_numbers and value.dtype.isnative and value.size)
    if isinstance(value, torch.Tensor):  # it is sparse
        return bool(value.is_cpu)
    return kind is Stack or (kind is torch.UntypedStorage and value.device.type == "cpu")


def _has_own_storage(tensor: Any) -> bool:
    """Return whether a tensor's values lie in one storage of its own, in this process's memory."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_nested or tensor.is_quantized
    return not is_special and bool(tensor.is_cpu)


# Tensors that are small parts of a large storage


def _span(tensor: Any) -> tuple[int, int]:
    """Return the first byte of its storage that a tensor uses, and the one after its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    items = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + items * tensor.itemsize


def _is_wasteful(nbytes: int, tensors: list[Any]) -> bool:
    return nbytes > _SLACK + 4 * sum(tensor.nbytes for tensor in tensors)


def _waste_their_storage(tensors: list[Any]) -> bool:
    return _is_wasteful(tensors[0].untyped_storage().nbytes(), tensors)


def _stand_ins(found: _Contents) -> Iterator[tuple[int, Any]]:
    """Yield the id of each tensor that should not travel as it is, and an equal one that should."""
    for tensors in found.tensors.values():
        if tensors[0].untyped_storage().nbytes() > 2 * sum(tensor.nbytes for tensor in tensors):
            for start, stop, group in _overlapping(tensors):
                yield from _on_a_part(group, start - start % _WIDEST_ITEM, stop)
        for tensor in tensors:
            if tensor.is_conj() or tensor.is_neg():  # PyTorch's pickle of it loses the sign
                yield id(tensor), _with_data(tensor, tensor.detach().clone())


def _overlapping(tensors: list[Any]) -> list[tuple[int, int, list[Any]]]:
    """Group tensors whose spans overlap, and return each group with its span."""
    groups: list[tuple[int, int, list[Any]]] = []
    for tensor in sorted(tensors, key=_span):
        start, stop = _span(tensor)
        if groups and start < groups[-1][1]:
            first, last, group = groups.pop()
            groups.append((first, max(last, stop), [*group, tensor]))
        else:
            groups.append((start, stop, [tensor]))
    return groups


def _on_a_part(tensors: list[Any], start: int, stop: int) -> Iterator[tuple[int, Any]]:
    """Move tensors to a storage that is only this part of theirs, unless that is mostly gaps."""
    part = tensors[0].untyped_storage()[start:stop]
    has_gaps = _is_wasteful(stop - start, tensors)
    for tensor in tensors:
        if has_gaps or not tensor.numel():
            data = tensor.detach().clone()
        else:
            offset = tensor.storage_offset() - start // tensor.itemsize
            data = _empty(tensor.dtype).set_(part, offset, tensor.shape, tensor.stride())
        yield id(tensor), _with_data(tensor, data)


def _with_data(tensor: Any, data: Any) -> Any:
    """Return a tensor with the class, attributes and `requires_grad` of one, and other memory."""
    result = copy.copy(tensor)
    result.data = data
    return result


# Parts, and what is built from them


def _shared_storage(storage: Any) -> tuple[Part, _Builder]:
    """PyTorch's pickle of the builder moves the storage to shared memory."""
    return part_of(b""), functools.partial(_shared, storage)


def _taken_apart(value: Any, start_of: StartOf) -> tuple[Part, _Builder]:
    if type(value) is Stack:
        dtype, shape = value.tensors[0].dtype, (len(value.tensors), *value.tensors[0].shape)
        tensor = functools.partial(_tensor, dtype, shape)
        part = Part(
            math.prod(shape) * dtype.itemsize,
            lambda out: torch.stack(value.tensors, out=tensor(out)),
            start_of(value.tensors),
        )
        return part, tensor
    if type(value) is np.ndarray:
        array = functools.partial(_array, value.dtype, value.shape, value.flags.fnc)
        return Part(value.nbytes, lambda out: np.copyto(array(out), value)), array
    if isinstance(value, torch.Tensor):  # PyTorch's workers pickle it in a way that draws a warning
        torch.save(value, saved := io.BytesIO())
        return part_of(saved.getvalue()), _loaded
    flat = _empty(torch.uint8).set_(value)
    start = start_of([flat]) if len(flat) else None
    return Part(len(flat), lambda out: torch.from_numpy(out).copy_(flat), start), _storage


def _empty(dtype: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu")


def _shared(storage: Any, data: Bytes) -> Any:
    return storage


def _loaded(data: Bytes) -> Any:
    return torch.load(io.BytesIO(data.data), weights_only=False)  # it is our own worker's


def _storage(data: Bytes) -> Any:
    return torch.from_numpy(data).untyped_storage() if len(data) else torch.UntypedStorage()


def _array(dtype: Any, shape: tuple[int, ...], fortran: bool, data: Bytes) -> Any:
    return data.view(dtype).reshape(shape, order="F" if fortran else "C")


def _tensor(dtype: Any, shape: tuple[int, ...], data: Bytes) -> Any:
    """`view` would make it a view to autograd, which refuses `detach_` for one."""
    return _empty(dtype).set_(_storage(data), 0, shape)
