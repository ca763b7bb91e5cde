"""Large read-only arrays that a fresh interpreter can map, so that pickling need not copy them."""

from __future__ import annotations

import functools
import mmap
import os
import pickle
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .. import interrupts, system

_WORTH_SHARING = 1 << 20  # bytes; a smaller array is not worth its descriptors


class _File(mmap.mmap):
    """A mapping that remembers its descriptor."""

    fd: int


def freeze(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only copy in shared memory, or the array itself if small or not numeric."""
    if array.nbytes < _WORTH_SHARING or array.dtype.kind not in "biuf" or _file_of(array):
        return array
    fd = system.nameless_memory(array.nbytes)
    try:
        with open(fd, "wb", closefd=False) as stream:
            stream.write(np.ascontiguousarray(array).data)
        return np.frombuffer(_map(fd, array.nbytes), array.dtype).reshape(array.shape)
    finally:
        os.close(fd)


class FrozenBuilder:
    """Builds a frozen array from parts, without ever holding a second copy. Close it after use."""

    def __init__(self) -> None:
        self._recent = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, data: bytes) -> None:
        self._recent += data
        if len(self._recent) >= _WORTH_SHARING:
            self._flush()

    def array(self, dtype: type[np.generic]) -> NDArray[Any]:
        if not self._file:
            return np.frombuffer(self._recent, dtype)
        self._flush()
        return map_file(self._file.fileno(), self._file.tell()).view(dtype)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _flush(self) -> None:
        self._file = self._file or os.fdopen(system.nameless_memory(0), "wb")
        self._file.write(self._recent)
        self._file.flush()
        self._recent.clear()


def map_file(fd: int, length: int) -> NDArray[np.uint8]:
    """Return the first bytes of a file as a frozen array. The caller still owns `fd`."""
    return np.frombuffer(_map(fd, length), np.uint8)


def _map(fd: int, length: int) -> _File:
    file = _File(fd, length, access=mmap.ACCESS_READ)
    file.fd = os.dup(fd)
    interrupts.Finalizer(file, functools.partial(os.close, file.fd), at_exit=False)
    return file


def descriptor_of(buffer: pickle.PickleBuffer) -> int | None:
    """Return the descriptor of a buffer that is a whole frozen array, or else None."""
    return file.fd if (file := _file_of(buffer.raw())) else None


def _file_of(view: memoryview | NDArray[Any]) -> _File | None:
    owner: Any = view
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, _File) and len(owner) == view.nbytes else None


def attach(fd: int, length: int) -> mmap.mmap:
    """Map a descriptor from `descriptor_of` for reading, and close it."""
    try:
        return _map(fd, length)
    finally:
        os.close(fd)
