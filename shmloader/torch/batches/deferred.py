"""Tensors whose values are not computed yet, so that a user's own dataset can leave that to a GPU.

A deferred tensor has no storage, so no code can see wrong values. It can be asked for its shape,
and be stacked. Any other use computes it, and it then becomes an ordinary tensor in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ...hooks import tensors
from ...hooks.patches import Patch
from ...hooks.tensors import Table
from ...imaging import context, packets
from ...imaging.jpeg import SoundJpeg
from ...imaging.planned import PlannedImage
from ...imaging.sources import Pixels, PixelSource
from .. import internals
from .packed import PackedImages

_PROPERTIES = "shape dtype device layout ndim is_cpu is_cuda is_nested is_sparse requires_grad"
_METHODS = "size dim numel stride is_contiguous is_floating_point element_size __len__"
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_WORK, _VALUE = "_shmloader_work", "_shmloader_value"  # keys in a tensor's `__dict__`


class _Work(NamedTuple):
    """One image of shape (3, H, W), or a stack of images."""

    images: Sequence[PlannedImage]
    table: Table
    is_stack: bool

    def compute(self) -> Any:
        if not self.is_stack:
            return self.table.computed(self.images[0])
        out = tensors.empty((len(self.images), 3, *self.images[0].size[::-1]), self.table.dtype)
        for row, image in enumerate(self.images):
            self.table.write(image, out[row])
        return out


class DeferredTensor(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_function__(cls, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if call in _NEED_NO_VALUES and _work_of(args[0]):
            with internals.subclasses_ignored():
                return call(*args, **kwargs)
        if (result := _without_values(getattr(call, "__name__", ""), args, kwargs)) is not None:
            return result
        return call(*_mapped(computed, args), **_mapped(computed, kwargs))

    @classmethod
    def __torch_dispatch__(cls, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """C++ refers to the tensor during this call, so it cannot be swapped."""
        return call(*_mapped(_value_of, args), **_mapped(_value_of, kwargs or {}))

    def as_subclass(self, kind: type) -> Any:
        """This method does not go through `__torch_function__`."""
        return computed(self).as_subclass(kind)

    def _deferred_after(self, step: Callable[[Any], Any]) -> Any:
        """Return `step(self)` with no pixel computed, or None. It must treat each value alone."""
        work = _work_of(self)
        if not work or work.is_stack or not (table := work.table.followed_by(step)):
            return None
        return _deferred(work._replace(table=table))


@contextmanager
def deferring() -> Iterator[None]:
    """Within this block, the hooks give this thread deferred tensors."""
    with context.changed(defer=defer), _DATA_PATCH:
        yield


def _data_property(original: Any) -> property:
    """`other.data = deferred` asks no subclass, and would leave `other` with no storage."""
    return property(original.__get__, lambda self, value: original.__set__(self, computed(value)))


_DATA_PATCH = Patch(torch.Tensor, "data", torch.Tensor.data, _data_property(torch.Tensor.data))


def defer(image: PlannedImage | Pixels, table: Table) -> Any:
    """Return the tensor of an RGB image. Only a JPEG that cannot fail is not decoded at once.

    Any other source may raise, or be changed by the dataset.
    """
    if not isinstance(image, PlannedImage):
        image = PlannedImage(PixelSource.of(image))
    elif type(image.source) is not SoundJpeg:
        sound = (file := packets.jpeg_of(image)) and SoundJpeg.copy_of(file)
        image = PlannedImage(sound, image.plan) if sound else image.copied()
    return _deferred(_Work([image], table, is_stack=False))


def stacked(rows: Any) -> Any:
    """Return a deferred, contiguous stack of these tensors, or None unless all are alike."""
    if not (first := _work_of(rows[0]) if len(rows) else None):
        return None
    works = [work for work in map(_work_of, rows) if work and not work.is_stack]
    kinds = {(work.table, work.images[0].size) for work in works}
    if len(works) < len(rows) or len(kinds) > 1:
        return None
    table = first.table._replace(kind=torch.Tensor, planes=True)
    return _deferred(_Work([work.images[0] for work in works], table, is_stack=True))


def computed(tensor: Any) -> Any:
    """Return a tensor with values. It is the same object, unless that has a weak reference."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    value = _value_of(tensor)
    attributes = {name: each for name, each in vars(tensor).items() if name != _VALUE}
    with suppress(RuntimeError), internals.subclasses_ignored():
        torch.utils.swap_tensors(tensor, value)
        vars(value).clear()  # it is the wrapper now, and refers to itself
        tensor.__dict__.update(attributes)
        return tensor
    return value


def all_computed(rows: Any) -> Any:
    return list(map(computed, rows)) if context.current().defer else rows


def packed(batch: Any, span: int, found: list[PackedImages]) -> Any:
    """Return the batch with packets for the deferred stacks that the transfer is sure to find."""
    if (work := _work_of(batch)) and work.is_stack:
        found.append(PackedImages.of(work.images, work.table, span))
        return found[-1]
    if not (is_plain_container(batch) and _has_stack(batch)):
        return batch
    if type(batch) is dict:
        return {key: packed(value, span, found) for key, value in batch.items()}
    items = [packed(item, span, found) for item in batch]
    return type(batch)(items) if type(batch) in (list, tuple) else type(batch)(*items)


def is_plain_container(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return type(value) in (dict, list, tuple) or (
        is_named_tuple and not hasattr(value, "pin_memory")
    )


def _has_stack(value: Any, depth: int = 8) -> bool:
    """The depth is limited, because a container may hold itself."""
    if not is_plain_container(value):
        return bool((work := _work_of(value)) and work.is_stack)
    items = value.values() if type(value) is dict else value
    return depth > 0 and any(_has_stack(item, depth - 1) for item in items)


def _deferred(work: _Work) -> Any:
    (width, height), table = work.images[0].size, work.table
    shape, strides = (3, height, width), (height * width, width, 1)
    if work.is_stack:
        shape, strides = (len(work.images), *shape), (3 * height * width, *strides)  # type: ignore[assignment]
    elif not table.planes:
        strides = 1, 3 * width, 3
    tensor = internals.tensor_without_storage(_class_for(table.kind), shape, strides, table.dtype)
    vars(tensor)[_WORK] = work
    return tensor


@functools.cache
def _class_for(kind: type) -> type:
    """`isinstance` must still know one of torchvision's classes, such as `Image`."""
    return (
        DeferredTensor if kind is torch.Tensor else type(kind.__name__, (DeferredTensor, kind), {})
    )


def _work_of(value: Any) -> _Work | None:
    return vars(value).get(_WORK) if isinstance(value, DeferredTensor) else None


def _value_of(tensor: Any) -> Any:
    if work := _work_of(tensor):
        with context.changed(defer=None), torch.inference_mode(False):
            vars(tensor)[_VALUE] = work.compute()
        del vars(tensor)[_WORK]
    return vars(tensor)[_VALUE]


def _without_values(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of a stack, or of a call that changes nothing. Otherwise return None."""
    if name == "stack" and type(args[0] if args else None) in (list, tuple):
        is_usual = (
            args[1:] in ((), (0,)) and kwargs.get("dim", 0) == 0 and kwargs.get("out") is None
        )
        # torch keeps the order of channels of other rows.
        has_planes = (work := _work_of(args[0][0])) and work.table.planes
        return stacked(args[0]) if is_usual and has_planes else None
    if len(args) != 1 or not (work := _work_of(args[0])) or not work.is_stack:
        return None
    keeps_layout = kwargs in ({}, {"memory_format": torch.contiguous_format})
    keeps_type = name in ("contiguous", "to") or (name, work.table.dtype) == (
        "float",
        torch.float32,
    )
    return args[0] if keeps_layout and keeps_type else None


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the arguments of a call, with `function` applied to the deferred tensors in them."""
    if isinstance(value, DeferredTensor):
        return function(value)
    if not isinstance(value, dict | list | tuple):
        return value
    keys = list(value) if isinstance(value, dict) else range(len(value))
    items = [_mapped(function, value[key]) for key in keys]
    if all(item is value[key] for item, key in zip(items, keys, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(keys, items, strict=True))
    return items if isinstance(value, list) else tuple(items)
