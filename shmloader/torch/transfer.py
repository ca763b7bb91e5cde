"""Pins batches or moves them to a device. The copy runs in a thread, beside the training step."""

from __future__ import annotations

import copy
import functools
import numbers
import os
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from .. import interrupts
from ..diagnostics.counters import EpochCounters
from ..errors import warn
from ..pipeline.pipeline import Pipeline
from .arguments import Arguments
from .batches.deferred import is_plain_container
from .batches.packed import PackedImages
from .internals import pin_memory
from .pinning import PageLocks, TransferThread, join_transfers, pinned
from .rendering import Renderer, Upload

if TYPE_CHECKING:
    from ..pipeline.inline import InlinePipeline

Arrival = Callable[[], Any]  # gives the batch, safe to use on the current stream
_Span = tuple[int, int]  # an address and a length


@dataclass
class _DeviceState:
    """What a loader keeps from one epoch to the next."""

    renderer: Renderer
    # By device index. PyTorch's allocator keeps a pool of GPU memory for each stream.
    streams: dict[int, Any] = field(default_factory=dict)
    locks: weakref.WeakKeyDictionary[Pipeline, PageLocks] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    may_lock: bool = True


# By the loader's TorchRunner. A stream cannot be pickled, so it must not be part of the loader.
_states: weakref.WeakKeyDictionary[object, _DeviceState] = weakref.WeakKeyDictionary()


def renderer_for(loader: Arguments, owner: object) -> Renderer:
    """Return a loader's renderer, which lasts as long as `owner`."""
    if owner not in _states:
        _states[owner] = _DeviceState(Renderer(loader.extras.render))
    return _states[owner].renderer


def transfer_for(
    loader: Arguments, owner: object, counters: EpochCounters, *, by_row: bool
) -> Transfer:
    """Return the transfer for one epoch. `owner` is as for `renderer_for`."""
    if (device := loader.extras.device) is None:
        return PinTransfer() if loader.pin_memory and _can_pin() else Transfer()
    renderer = renderer_for(loader, owner)
    if device.type != "cuda":
        return DeviceTransfer(device, renderer, counters)
    device = torch.device("cuda", _own_gpu() if device.index is None else device.index)
    return CudaTransfer(device, _states[owner], counters, by_row=by_row)


def _own_gpu() -> int:
    """Return the current GPU. A rank whose script has not chosen one gets that of its number."""
    current, rank = int(torch.cuda.current_device()), os.environ.get("LOCAL_RANK", "")
    return current or (int(rank) % max(1, torch.cuda.device_count()) if rank.isdecimal() else 0)


def _can_pin() -> bool:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if accelerator and accelerator.type != "mps":
        return True
    # Scripts filter PyTorch's warning by these first words.
    obstacle = "not supported on MPS" if accelerator else "no accelerator is found"
    warn(f"'pin_memory' argument is set as true but {obstacle}, so no batch is pinned.")
    return False


def _each(function: Callable[[Any], Any], batch: Any) -> Any:
    """Return the batch with `function(tensor)` in place of each tensor that PyTorch would pin."""
    if isinstance(batch, torch.Tensor | PackedImages):
        return function(batch)
    if hasattr(batch, "pin_memory"):  # only the object knows which of its tensors are meant
        with _InPlaceOfPinning(function):
            return batch.pin_memory()
    if isinstance(batch, Mapping):
        return _like(batch, {key: _each(function, value) for key, value in batch.items()})
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes | bytearray | range):
        return _like(batch, [_each(function, item) for item in batch])
    return batch


def _like(container: Any, items: Any) -> Any:
    """Return these items in a container of the same class, if one can be made."""
    try:
        if hasattr(container, "_fields") and isinstance(container, tuple):
            return type(container)(*items)
        if not isinstance(container, MutableMapping | MutableSequence):
            return type(container)(items)
        result = copy.copy(container)  # it may have attributes
        if isinstance(result, MutableMapping):
            result.update(items)
        else:
            for place, item in enumerate(items):
                result[place] = item
    except TypeError:
        return items
    return result


class _InPlaceOfPinning(TorchFunctionMode):  # type: ignore[misc]
    """Within its `with` block, a tensor's `pin_memory` calls another function, in this thread."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", "") == "pin_memory":
            return self._function(args[0])
        return call(*args, **kwargs or {})


class Transfer:
    """Prepares batches for the training loop. This base class leaves them as they are."""

    works_ahead = False  # whether it helps to start a batch before the loop asks for it

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        """Begin to prepare a batch. `pipeline` is the running pipeline that loaded it, if any."""
        return lambda: batch

    def note_wait(self, asked: float, pipeline: Pipeline | InlinePipeline | None) -> None:
        """Learn that the loop now gets the batch for which it asked at this `perf_counter` time."""


def _in_background(device_index: int, call: Arrival, pipeline: Pipeline | None) -> Arrival:
    if pipeline is None:  # with no workers, or after the last batch, the loop would only wait
        return call
    if join_transfers not in pipeline.on_close:
        pipeline.on_close.append(join_transfers)
    return TransferThread(device_index, call).result


class PinTransfer(Transfer):
    """Copies batches into PyTorch's pinned memory."""

    works_ahead = True

    def __init__(self) -> None:
        self._device_index = torch.accelerator.current_device_index()

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        def pin() -> Any:
            with _InPlaceOfPinning(pinned):
                return pin_memory(batch)

        return _in_background(self._device_index, pin, pipeline)


class DeviceTransfer(Transfer):
    """Moves batches to any device when they are yielded, and renders their packets there."""

    def __init__(self, device: Any, renderer: Renderer, counters: EpochCounters) -> None:
        self._device, self._renderer, self._counters = device, renderer, counters
        self._yielded_at: float | None = None

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        return lambda: self._arrived(*self._moved(batch, lambda tensor: tensor.to(self._device)))

    def note_wait(self, asked: float, pipeline: Pipeline | InlinePipeline | None) -> None:
        earlier, self._yielded_at = self._yielded_at, time.perf_counter()
        if earlier is not None:  # the first batch waits for the workers to start
            now = self._yielded_at
            self._renderer.note_step(now - asked, now - earlier, self._device)
        if pipeline:
            pipeline.use_span(self._renderer.span)

    def _moved(self, batch: Any, upload: Upload) -> tuple[Any, list[int]]:
        """Return the batch, and how many images the GPU has decoded for each of its tensors."""
        decoded: list[int] = []

        def move(value: Any) -> Any:
            if not isinstance(value, PackedImages):
                return upload(value)
            tensor, count = self._renderer.render(value, upload)
            decoded.append(count)
            return tensor

        return _each(move, batch), decoded

    def _arrived(self, batch: Any, decoded: list[int]) -> Any:
        self._renderer.warn_of_failure()
        self._counters.gpu_images += sum(decoded) / max(1, len(decoded))
        return batch


class CudaTransfer(DeviceTransfer):
    """Copies and renders each batch on a side stream, while the batch before it is in use."""

    works_ahead = True

    def __init__(
        self, device: Any, state: _DeviceState, counters: EpochCounters, *, by_row: bool
    ) -> None:
        super().__init__(device, state.renderer, counters)
        if device.index not in state.streams:
            state.streams[device.index] = torch.cuda.Stream(device)
        self._stream, self._state, self._by_row = state.streams[device.index], state, by_row

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        if (spans := _spans_of(batch)) is None:  # the loop must never get a slot as pinned memory
            self._state.may_lock = False
            for earlier in list(self._state.locks.values()):
                earlier.close()
        locks = self._locks_of(pipeline) if pipeline else None
        copy_batch = functools.partial(self._copy, batch, locks, spans)
        copied = _in_background(self._device.index, copy_batch, pipeline)

        def arrive() -> Any:
            (moved, decoded), current = copied(), torch.cuda.current_stream(self._device)
            if locks and locks.refusal and self._state.may_lock:
                self._state.may_lock = False
                warn(locks.refusal)
            return self._arrived(_each(functools.partial(self._used_on, current), moved), decoded)

        return arrive

    def _used_on(self, stream: Any, tensor: Any) -> Any:
        if tensor.is_cuda and tensor.layout == torch.strided:
            # Or the allocator would give its memory to a later copy while the model reads it.
            tensor.record_stream(stream)
        return tensor.to(self._device)

    def _copy(
        self, batch: Any, locks: PageLocks | None, spans: list[_Span] | None
    ) -> tuple[Any, list[int]]:
        def upload(tensor: Any) -> Any:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor  # for `_used_on`, on the stream that it belongs to
            source = tensor if tensor.is_pinned() or not tensor.numel() else pinned(tensor)
            return source.to(self._device, non_blocking=True)

        if locks and spans:
            locks.cover(spans)
        try:
            with torch.cuda.stream(self._stream):
                return self._moved(batch, upload)
        finally:
            self._stream.synchronize()  # until then, holding the batch keeps its slot from reuse

    def _locks_of(self, pipeline: Pipeline) -> PageLocks | None:
        """Return the locks of the pipeline's ring, unless it must not be locked."""
        state = self._state
        if state.may_lock and pipeline.ring and pipeline not in state.locks:
            while self._by_row and pipeline.add_slot():  # locking takes the memory of every slot
                pass
            locks = PageLocks(pipeline.ring, self._device, self._stream, is_sparse=not self._by_row)
            # A Finalizer, because another thread may have closed the pipeline meanwhile.
            pipeline.on_close.append(interrupts.Finalizer(pipeline, locks.close, at_exit=False).run)
            state.locks[pipeline] = locks
        return state.locks.get(pipeline)


def _spans_of(value: Any) -> list[_Span] | None:
    """Return the memory that a batch's copy reads, or None if the loop may keep a part of it."""
    if is_plain_container(value):
        parts = list(map(_spans_of, value.values() if type(value) is dict else value))
        return None if None in parts else [span for part in parts for span in part or ()]
    if isinstance(value, PackedImages):
        return [(value.data.ctypes.data, value.data.nbytes)]
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        storage = value.untyped_storage()
        return None if vars(value) else [(storage.data_ptr(), storage.nbytes())]
    return [] if isinstance(value, str | bytes | numbers.Number | None) else None
