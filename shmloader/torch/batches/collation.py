"""Collates as PyTorch's workers do, but into the batch slot and not into /dev/shm."""

from __future__ import annotations

import operator
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...batch.dtypes import is_bfloat16, to_torch
from ...batch.records import Uncollated
from ...hooks.patches import Function, Patch
from ...hooks.tensors import empty
from ...imaging import context
from .. import internals
from . import deferred

_form_of = operator.attrgetter("shape", "dtype")
_kind_of = operator.attrgetter("is_cpu", "layout", "requires_grad", "is_nested", "is_quantized")
_PLAIN = True, torch.strided, False, False, False  # its dtype, shape and bytes describe it


def _register_uncollated() -> None:
    if stock := internals.collation():
        stock.default_collate_fn_map.setdefault(Uncollated, _keep_whole)


# This is in PyTorch's own table, because a user's collate_fn may call `default_collate`.
Uncollated.announce = _register_uncollated


class _Bfloat16Arrays:
    """Within its `with` block, `default_collate` takes our steps' arrays of bfloat16."""

    def __init__(self) -> None:
        stock = internals.collation()
        self._table = stock.default_collate_fn_map if stock else {}
        self._stock = getattr(stock, "collate_numpy_array_fn", NotImplemented)
        self._blocks: list[None] = []  # that are open, in any thread

    def __enter__(self) -> None:
        self._blocks.append(None)
        if "ml_dtypes" in sys.modules and self._table.get(np.ndarray) is self._stock:
            self._table[np.ndarray] = _collate_arrays

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop()
        if not self._blocks and self._table.get(np.ndarray) is _collate_arrays:
            self._table[np.ndarray] = self._stock


bfloat16_arrays = _Bfloat16Arrays()


def _keep_whole(values: Any, *, collate_fn_map: Any = None) -> Any:
    return values  # as for strings


def _collate_arrays(arrays: Any, *, collate_fn_map: Any = None) -> Any:
    stock = internals.collation()
    if is_bfloat16(arrays[0].dtype):
        return stock.collate(with_bfloat16_tensors(list(arrays)), collate_fn_map=collate_fn_map)
    return stock.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)


def with_bfloat16_tensors(sample: Any) -> Any:
    """Return a sample with tensors for its arrays of bfloat16, which PyTorch cannot convert."""
    if type(sample) is dict:
        return {key: with_bfloat16_tensors(value) for key, value in sample.items()}
    if type(sample) in (list, tuple):
        return type(sample)(map(with_bfloat16_tensors, sample))
    is_ours = isinstance(sample, np.ndarray) and is_bfloat16(sample.dtype)
    return to_torch(sample) if is_ours else sample


class Stack:
    """Tensors that are stacked only as they are written into the slot."""

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors


def collate_lazily(samples: Any) -> Any:
    """Collate as `default_collate` does, but stack the tensors only when they are written."""
    stock = internals.collation()
    table = stock.default_collate_fn_map
    # A user's own collate function or container must be given real tensors.
    ours = (getattr(f, "__module__", None) in (__name__, stock.__name__) for f in table.values())
    if not (all(ours) and isinstance(samples, list) and samples and _is_simple(samples[0])):
        return default_collate(samples)
    return stock.collate(samples, collate_fn_map=table | {torch.Tensor: _stack_later})


def _is_simple(sample: Any) -> bool:
    if type(sample) in (dict, list, tuple):
        return all(map(_is_simple, sample.values() if type(sample) is dict else sample))
    plain = torch.Tensor | np.ndarray | np.generic | int | float | str | bytes | Uncollated
    return isinstance(sample, plain)


def _stack_later(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    if (stack := deferred.stacked(tensors)) is not None:
        return stack
    tensors = deferred.all_computed(tensors)
    return Stack(tensors) if _are_alike(tensors) else _stack_privately(tensors)


def keep_out_of_dev_shm() -> None:
    """Stop `default_collate` from stacking into a file in /dev/shm, as it does in a worker."""
    stock = internals.collation()
    if stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn:
        stock.default_collate_fn_map[torch.Tensor] = _stack_privately


def _stack_privately(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    """As in PyTorch's workers, the first tensor decides the class and the dtype of the stack."""
    if (stack := deferred.stacked(tensors)) is not None:
        return stack
    first = (tensors := deferred.all_computed(tensors))[0]
    if first.is_nested or first.layout != torch.strided or first.is_quantized:
        return internals.collation().collate_tensor_fn(tensors)
    shape = len(tensors), *first.shape
    # If collate_fn returns a stack from `empty`, the next one is made in the slot.
    out = empty(shape, first.dtype) if _are_alike(tensors) else first.new_empty(shape)
    return torch.stack(tensors, 0, out=out)


def stacking_in_slot() -> AbstractContextManager[object]:
    """Within this block, `torch.stack` may take its result from the context's allocator.

    All threads share one patch, so that none can take another's hook for the original.
    """
    return _STACK_PATCH if torch.stack is _STACK_PATCH.original else nullcontext()


def _stack_hook(original: Function) -> Function:
    def stack(tensors: Any, dim: Any = 0, **keywords: Any) -> Any:
        allocate = context.current().allocate
        is_usual = keywords.keys() <= {"out"} and keywords.get("out") is None
        if not is_usual or not allocate or dim != 0 or not _are_contiguous_rows(tensors):
            return original(tensors, **keywords) if dim == 0 else original(tensors, dim, **keywords)
        shape = len(tensors), *tensors[0].shape
        try:
            return original(tensors, out=allocate(shape, tensors[0].dtype))
        except RuntimeError:  # `vmap` and its like take no `out`
            return original(tensors)

    return stack


_STACK_PATCH = Patch.of(torch, "stack", _stack_hook)


def _are_contiguous_rows(tensors: Any) -> bool:
    if type(tensors) not in (list, tuple) or set(map(type, tensors)) != {torch.Tensor}:
        return False
    return _are_alike(tensors) and all(map(torch.Tensor.is_contiguous, tensors))


def _are_alike(tensors: Any) -> bool:
    """Return whether these have one shape and dtype, and give a plain stack that is not empty."""
    first = tensors[0]
    if not all(map(_is_plain_class, set(map(type, tensors)))):
        return False
    # This runs for each sample, so it is all done in C.
    if set(map(_kind_of, tensors)) != {_PLAIN} or len(set(map(_form_of, tensors))) > 1:
        return False
    return bool(first.numel() > 0 and type(first.new_empty(0)) is torch.Tensor)


def _is_plain_class(kind: type) -> bool:
    is_tv_tensor = kind.__module__.startswith("torchvision.tv_tensors")
    return kind is torch.Tensor or (is_tv_tensor and issubclass(kind, torch.Tensor))
