"""The interface of the caches, and their keys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import xxhash

from .. import system

_CHECK_EVERY, _LEFT_FREE = 32 << 20, 256 << 20  # bytes of the machine's or container's memory


class Cache(ABC):
    """Records of bytes that all workers share. It is a `MemoryCache` or a `DiskCache`.

    A key is a number below 2**128. It must cover all that decides the record's bytes.
    """

    budget: int  # bytes
    fds: tuple[int, ...] = ()  # the descriptors that a worker must inherit

    @property
    @abstractmethod
    def used(self) -> int:
        """The bytes in use."""

    @abstractmethod
    def __contains__(self, key: int) -> bool:
        """Return whether `get` is likely to find a record."""

    @abstractmethod
    def get(self, key: int) -> memoryview | None:
        """Return a read-only view of a record, or None if there is none."""

    @abstractmethod
    def has_room(self, length: int) -> bool:
        """Return whether a record of this length is worth making."""

    @abstractmethod
    def put(self, key: int, parts: Sequence[bytes | memoryview]) -> None:
        """Store flat `parts` as one record, unless the key has one or there is no room."""


def key_of(*parts: str | bytes | memoryview) -> int:
    """Return the key for some texts and contiguous bytes."""
    digest = xxhash.xxh3_128()
    for part in parts:
        data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        digest.update(data.nbytes.to_bytes(8, "little"))
        digest.update(data)
    return digest.intdigest()


def runs_short_of_memory(used: int, length: int) -> bool:
    """Return whether a cache must stop growing. It looks only now and then, as that is slow."""
    is_due = used // _CHECK_EVERY != (used + length) // _CHECK_EVERY
    return is_due and system.available_memory() < _LEFT_FREE + length
