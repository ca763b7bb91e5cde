"""Moves batches to a device. For CUDA the copy runs beside the model, from page-locked memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from ..errors import OptionError, warn
from ..imaging.plan import Conversion
from ..pipeline.pipeline import Pipeline

Arrival = Callable[[], Any]  # gives the batch, safe to use on the current stream


_page_locked: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def checked_device(device: Any) -> Any:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device={device!r} is no device: {error}") from None
    if found.type == "cuda" and not torch.cuda.is_available():
        raise OptionError(f"device={device!r} was asked for, but PyTorch finds no GPU")
    return found


def transfer_for(loader: Any, floats: Conversion | None) -> Transfer | None:
    if (device := loader._extras.device) is None:
        return None
    return (CudaTransfer if device.type == "cuda" else Transfer)(device, floats)


def pins(loader: Any) -> bool:
    if not loader.pin_memory or loader._extras.device is not None:
        return False
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator or accelerator.type == "mps":
        warn("'pin_memory' is set, but no accelerator here can use it.")
        return False
    return True


def _each(kinds: Any, function: Callable[[Any], Any], batch: Any) -> Any:
    # Part of a PackedSequence must stay on the CPU, so it moves itself.
    return tree_map_only(kinds, function, batch, lambda item: isinstance(item, PackedSequence))


class Transfer:
    """Moves batches to any device, when they are yielded."""

    def __init__(self, device: Any, floats: Conversion | None) -> None:
        """With `floats`, a batch's first item is uint8 and is to be normalised on the device."""
        self._device = device
        self._floats = floats and [
            torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)
            for values in (floats.mean, floats.std)
        ]

    def start(self, batch: Any, pipeline: object) -> Arrival:
        """Begin to move a batch. `pipeline` is its Pipeline, if the ring may be page-locked."""
        return lambda: self._finished(batch)

    def wait(self) -> None:
        """Wait until all copies have finished reading their source."""

    def _finished(self, batch: Any) -> Any:
        batch = _each((torch.Tensor, PackedSequence), lambda left: left.to(self._device), batch)
        if not self._floats:
            return batch
        mean, std = self._floats
        return [batch[0].float().div_(255).sub_(mean).div_(std), *batch[1:]]


class CudaTransfer(Transfer):
    """Copies each batch to a GPU on a side stream, while the batch before it is in use."""

    def __init__(self, device: Any, floats: Conversion | None) -> None:
        self._stream = torch.cuda.Stream(device)
        self._under_way: list[tuple[Any, Any]] = []  # holding a batch keeps its slot from reuse
        super().__init__(self._stream.device, floats)

    def start(self, batch: Any, pipeline: object) -> Arrival:
        if isinstance(pipeline, Pipeline) and pipeline.ring and pipeline not in _page_locked:
            self._lock_pages(pipeline)
        self.wait()
        with torch.cuda.stream(self._stream):
            moved = _each(torch.Tensor, self._copy, batch)
            self._under_way.append((copied := self._stream.record_event(), batch))

        def arrive() -> Any:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(copied)
            # Or the allocator would reuse their memory as soon as the side stream is done.
            _each(
                torch.Tensor,
                lambda t: t.is_cuda and t.layout == torch.strided and t.record_stream(current),
                moved,
            )
            return self._finished(moved)

        return arrive

    def wait(self) -> None:
        for copied, _ in self._under_way:
            copied.synchronize()
        self._under_way.clear()

    def _copy(self, tensor: Any) -> Any:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor  # for `_finished`, on the stream that it belongs to
        source = tensor if tensor.is_pinned() or not tensor.numel() else tensor.pin_memory()
        return source.to(self._device, non_blocking=True)

    def _lock_pages(self, pipeline: Pipeline) -> None:
        assert pipeline.ring
        mapping, runtime = pipeline.ring.block.mapping, torch.cuda.cudart()
        address, device = np.frombuffer(mapping, np.uint8).ctypes.data, self._device
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(mapping), 0))

        def unlock() -> None:
            torch.cuda.synchronize(device)  # a copy may still be reading the ring
            runtime.cudaHostUnregister(address)

        pipeline.on_close.append(unlock)
        _page_locked.add(pipeline)
