"""Large read-only arrays that a fresh interpreter can map, so that pickling need not copy them."""

from __future__ import annotations

import functools
import mmap
import os
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import interrupts, system

_WORTH_SHARING = 1 << 20  # bytes; a smaller array is not worth its descriptors


class _File(mmap.mmap):
    """A mapping that remembers its descriptor."""

    fd: int


def freeze(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only copy in shared memory, or the array itself if small or not numeric."""
    if array.nbytes < _WORTH_SHARING or array.dtype.kind not in "biuf":
        return array
    fd = system.nameless_memory(array.nbytes)
    try:
        with open(fd, "wb", closefd=False) as stream:
            stream.write(np.ascontiguousarray(array).data)
        return np.frombuffer(_map(fd, array.nbytes), array.dtype).reshape(array.shape)
    finally:
        os.close(fd)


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
    view = buffer.raw()
    owner: Any = view
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner.fd if isinstance(owner, _File) and len(owner) == len(view) else None


def attach(fd: int, length: int) -> mmap.mmap:
    """Map a descriptor from `descriptor_of` for reading, and close it."""
    try:
        return _map(fd, length)
    finally:
        os.close(fd)
