"""Gets batches into page-locked memory, from which a GPU can copy them by itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from .. import interrupts, system
from ..hooks.tensors import memory_of
from ..memory.ring import Ring, whole_pages

_JOIN_TIMEOUT = 1.0  # seconds; a batch's own `pin_memory` method may never return
_MOST_THREADS, _BYTES_PER_THREAD = 4, 4 << 20  # for one tensor's copy
_HEADROOM = 1.25  # a later batch in the same slot may be somewhat larger


class TransferThread(threading.Thread):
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
        if isinstance(thread, TransferThread) and is_other and thread.is_alive():
            thread.join(_JOIN_TIMEOUT)


def pinned(tensor: Any) -> Any:
    """Return `tensor.pin_memory()`. A large tensor is copied by several threads."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    is_special = is_plain and (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
    if not is_plain or is_special or tensor.nbytes < 2 * _BYTES_PER_THREAD:
        return tensor.pin_memory()
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.is_pinned():
        return tensor.pin_memory()
    out = torch.empty_like(tensor, pin_memory=True)
    count = min(_MOST_THREADS, tensor.nbytes // _BYTES_PER_THREAD, system.cpu_share())
    parts = (np.array_split(memory_of(each, (tensor.nbytes,)), count) for each in (out, tensor))
    own, *others = zip(*parts, strict=True)
    threads = [threading.Thread(None, np.copyto, "shmloader-copy", pair) for pair in others]
    for thread in threads:
        thread.start()
    np.copyto(*own)
    for thread in threads:
        thread.join()
    return out


class PageLocks:
    """The parts of one batch ring that CUDA has page-locked, so that no copy on the host is needed.

    A ring of rows is locked whole. The other kind is a sparse file of several GiB, so there only
    the used part of each slot is.
    """

    def __init__(self, ring: Ring, device: Any, stream: Any, *, is_sparse: bool) -> None:
        """Only `stream` may copy from the ring."""
        self.refusal: str | None = None  # a warning, if CUDA has refused
        self._memory = np.frombuffer(ring.block.mapping, np.uint8)
        self._part_bytes = ring.slot_bytes if is_sparse else len(self._memory)
        self._device, self._stream, self._is_sparse = device, stream, is_sparse
        self._locked: dict[int, int] = {}  # the bytes from each part's address
        self._lock = threading.RLock()

    def cover(self, spans: Iterable[tuple[int, int]]) -> None:
        """Lock those of a batch's addresses and lengths that lie in the ring, with one call."""
        for start, length in sorted(spans, key=sum, reverse=True):
            self._cover(start, length)

    def _cover(self, start: int, length: int) -> None:
        offset = start - self._memory.ctypes.data
        address, needed = start - offset % self._part_bytes, offset % self._part_bytes + length
        with self._lock:
            if not 0 <= offset < len(self._memory) or needed <= self._locked.get(address, 0):
                return
            self._unlock(address)  # a copy must lie wholly within one locked range, or outside all
            wanted = whole_pages(int(_HEADROOM * needed)) if self._is_sparse else self._part_bytes
            if not self.refusal:
                self._register(address, min(wanted, self._part_bytes))

    def close(self) -> None:
        """Unlock everything, for good."""
        join_transfers()
        with self._lock:
            for address in list(self._locked):
                self._unlock(address)
            self._memory = np.empty(0, np.uint8)

    def _register(self, address: int, length: int) -> None:
        # CUDA keeps a failed call's error for its thread, where the next kernel would raise it.
        # PyTorch has no call that clears it, so this one gets a thread of its own.
        register = functools.partial(torch.cuda.cudart().cudaHostRegister, address, length, 0)
        with interrupts.postponed():
            if not (code := int(TransferThread(self._device.index, register).result())):
                self._locked[address] = length
                return
        self.refusal = (
            f"CUDA refused to page-lock {length:,} bytes of the batch ring (cudaHostRegister gave "
            f"error {code}). Batches reach the GPU through PyTorch's pinned memory instead, which "
            "takes one more copy."
        )

    def _unlock(self, address: int) -> None:
        if self._locked.pop(address, None):
            self._stream.synchronize()  # a copy may still be reading it
            torch.cuda.cudart().cudaHostUnregister(address)
