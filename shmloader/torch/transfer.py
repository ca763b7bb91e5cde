"""Pins batches or moves them to a device. The copy runs in a thread, beside the training step."""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import interrupts
from ..errors import warn
from ..imaging.plan import Conversion, results_of
from ..pipeline.pipeline import Pipeline
from .arguments import Arguments
from .internals import pin_memory

Arrival = Callable[[], Any]  # gives the batch, safe to use on the current stream

_JOIN_TIMEOUT = 1.0  # seconds; a batch's own `pin_memory` method may never return


def transfer_for(
    loader: Arguments, owner: object, floats: Conversion | None, *, by_row: bool
) -> Transfer:
    """Return the transfer for one epoch, to the current device. `owner` keeps its stream."""
    if (device := loader.extras.device) is None:
        return PinTransfer() if loader.pin_memory and _can_pin() else Transfer()
    if device.type != "cuda":
        return DeviceTransfer(device, floats)
    state = _cuda_states.setdefault(owner, _CudaState())
    return CudaTransfer(device, floats, state, by_row=by_row)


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
    if isinstance(batch, torch.Tensor):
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


class _TransferThread(threading.Thread):
    """Makes one call with an accelerator as the current device, and ends. Nothing must stop it."""

    def __init__(self, device_index: int, call: Callable[[], Any]) -> None:
        super().__init__(name="shmloader-transfer", daemon=True)
        self._device_index, self._call = device_index, call
        self._done = threading.Event()
        self._value: Any = None
        self._errors: list[BaseException] = []
        torch.get_num_threads()  # this fixes the caller's number, which `run` would change too
        with interrupts.postponed():
            self.start()

    def run(self) -> None:
        try:
            torch.set_num_threads(1)  # as in PyTorch's pinning thread, or a copy takes every core
            torch.accelerator.set_device_index(self._device_index)
            self._value = self._call()
        except BaseException as error:
            self._errors.append(error)
        finally:
            del self._call  # it holds the batch's slot
            self._done.set()

    def result(self) -> Any:
        """Wait for the call, and return its value or raise its exception."""
        self._done.wait()  # before Python 3.13, Ctrl-C in `join` marks a running thread as ended
        self.join()
        if self._errors:
            raise self._errors.pop()
        return self._value


def join_transfers() -> None:
    """Wait for the copies that are under way."""
    for thread in threading.enumerate():
        is_other = thread is not threading.current_thread()  # the collector runs in any thread
        if isinstance(thread, _TransferThread) and is_other and thread.is_alive():
            thread.join(_JOIN_TIMEOUT)


class Transfer:
    """Prepares batches for the training loop. This base class leaves them as they are."""

    works_ahead = False  # whether it helps to start a batch before the loop asks for it

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        """Begin to prepare a batch. `pipeline` is the running pipeline that loaded it, if any."""
        return lambda: batch


def _in_background(device_index: int, call: Arrival, pipeline: Pipeline | None) -> Arrival:
    if pipeline is None:  # with no workers, or after the last batch, the loop would only wait
        return call
    if join_transfers not in pipeline.on_close:
        pipeline.on_close.append(join_transfers)
    return _TransferThread(device_index, call).result


class PinTransfer(Transfer):
    """Copies batches into PyTorch's pinned memory."""

    works_ahead = True

    def __init__(self) -> None:
        self._device_index = torch.accelerator.current_device_index()

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        return _in_background(self._device_index, functools.partial(pin_memory, batch), pipeline)


class DeviceTransfer(Transfer):
    """Moves batches to any device, when they are yielded."""

    def __init__(self, device: Any, floats: Conversion | None) -> None:
        """With `floats`, a batch's first item is uint8 and is to be normalised on the device."""
        self._device = device
        self._table = self._starts = None
        if floats:  # a table gives the CPU's values, whichever way the device rounds
            self._table = torch.tensor(results_of(floats).reshape(-1), device=device)
            self._starts = torch.tensor([[[0]], [[256]], [[512]]], dtype=torch.int32, device=device)

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        return lambda: self._finished(batch)

    def _finished(self, batch: Any) -> Any:
        batch = _each(lambda left: left.to(self._device), batch)
        if self._table is None:
            return batch
        entries = batch[0] + self._starts
        return [self._table.index_select(0, entries.view(-1)).view(entries.shape), *batch[1:]]


def _used_on(stream: Any, tensor: Any) -> Any:
    if tensor.is_cuda and tensor.layout == torch.strided:
        tensor.record_stream(stream)
    return tensor


@dataclass
class _CudaState:
    """What a loader keeps from one epoch to the next."""

    # By device index. PyTorch's allocator keeps a pool of GPU memory for each stream.
    streams: dict[int, Any] = field(default_factory=dict)
    page_locked: weakref.WeakSet[Pipeline] = field(default_factory=weakref.WeakSet)
    was_refused: bool = False  # whether CUDA has refused to page-lock a ring


# By the loader's TorchRunner. A stream cannot be pickled, so it must not be part of the loader.
_cuda_states: weakref.WeakKeyDictionary[object, _CudaState] = weakref.WeakKeyDictionary()


class CudaTransfer(DeviceTransfer):
    """Copies each batch to a GPU on a side stream, while the batch before it is in use."""

    works_ahead = True

    def __init__(
        self, device: Any, floats: Conversion | None, state: _CudaState, *, by_row: bool
    ) -> None:
        """Only a ring of rows is page-locked. The other kind is a sparse file of several GiB."""
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), floats)
        if index not in state.streams:
            state.streams[index] = torch.cuda.Stream(self._device)
        self._stream, self._state, self._by_row = state.streams[index], state, by_row

    def start(self, batch: Any, pipeline: Pipeline | None) -> Arrival:
        state = self._state
        if self._by_row and pipeline and not (state.was_refused or pipeline in state.page_locked):
            self._lock_pages(pipeline)
        copied = _in_background(self._device.index, functools.partial(self._copy, batch), pipeline)

        def arrive() -> Any:
            moved, current = copied(), torch.cuda.current_stream(self._device)
            # Or the allocator would give their memory to a later copy while the model reads it.
            moved = _each(functools.partial(_used_on, current), moved)
            return self._finished(moved)

        return arrive

    def _copy(self, batch: Any) -> Any:
        try:
            with torch.cuda.stream(self._stream):
                return _each(self._copy_tensor, batch)
        finally:
            self._stream.synchronize()  # until then, holding the batch keeps its slot from reuse

    def _copy_tensor(self, tensor: Any) -> Any:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor  # for `_finished`, on the stream that it belongs to
        source = tensor if tensor.is_pinned() or not tensor.numel() else tensor.pin_memory()
        return source.to(self._device, non_blocking=True)

    def _lock_pages(self, pipeline: Pipeline) -> None:
        if not pipeline.ring:
            return
        while pipeline.add_slot():  # locking takes the memory of every slot
            pass
        memory = np.frombuffer(pipeline.ring.block.mapping, np.uint8)
        runtime, device = torch.cuda.cudart(), self._device

        def unlock() -> None:
            join_transfers()
            torch.cuda.synchronize(device)  # a copy may still be reading the ring
            runtime.cudaHostUnregister(memory.ctypes.data)

        # CUDA keeps a failed call's error for its thread, where the next kernel would raise it.
        # PyTorch has no call that clears it, so this one gets a thread of its own.
        register = functools.partial(runtime.cudaHostRegister, memory.ctypes.data, len(memory), 0)
        with interrupts.postponed():
            if not (code := int(_TransferThread(device.index, register).result())):
                # A Finalizer, because another thread may have closed the pipeline meanwhile.
                pipeline.on_close.append(interrupts.Finalizer(pipeline, unlock, at_exit=False).run)
                self._state.page_locked.add(pipeline)
                return
        self._state.was_refused = True
        warn(
            f"CUDA refused to page-lock the batch ring of {len(memory):,} bytes (cudaHostRegister "
            f"gave error {code}). Batches reach the GPU through PyTorch's pinned memory instead, "
            "which takes one more copy."
        )
