"""Keeps decoded pixels in a cache, and the entry points of the JPEGs whose pixels find no room.

Callers differ only in their keys. A record of pixels is a header, the array, and then its `info`
and its `label`.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray

from ..diagnostics import decodes
from ..imaging import context
from ..imaging.jpeg import EntryPoints, Jpeg
from ..imaging.pillow import Data
from ..imaging.sources import Encoded, Pixels
from .store import Cache, key_of

_HEADER = struct.Struct("=4s5I")  # the dtype, the number of axes, three sizes, the info's length

RECORD_BYTES = 4000  # the most that a file's entry points take, with the cache's own bytes
_SMALL_PIXELS = 16 * RECORD_BYTES  # below that, pixels save about as much time for each byte
_ENOUGH_FOR_A_MEAN = 8  # images
_ENOUGH_UNSTORED = 32  # samples in a row; with that many, few records are still missing


class Record(NamedTuple):
    """An array of up to three axes, and what else is needed to stand in for its file."""

    array: NDArray[Any]
    info: Data = b""  # what the decoder gave beside the pixels
    label: Data = b""  # if it is stored with the image, as in a shard


class PixelCache:
    """One thread's access to a cache, for a dataset with `size` samples, or 0 if that is unknown.

    For each byte, entry points save far more time than pixels. So pixels must leave room for the
    entry points of all samples that have no pixels yet. That room shrinks to nothing as the last
    pixels go in, so a dataset whose pixels fit is kept whole. It is also given up while no new
    records come, as when this rank sees only a part of the dataset, or the files are progressive.
    """

    def __init__(self, store: Cache, size: int = 0) -> None:
        self.store, self._size = store, size
        self.reserved = 0  # bytes for remote files, which are smaller and slower to get
        self._hits = self._misses = 0
        self._images = self._pixel_bytes = 0  # of all that this thread has offered
        self._has_jpegs = False
        self._unstored = 0  # the samples without pixels since this thread last stored entry points

    def get(self, key: int) -> Record | None:
        """Return a record as read-only views. Copy what may outlive the cache."""
        stored = self.store.get(key)
        if stored is None:
            return None
        dtype, axes, *shape, info_bytes = _HEADER.unpack_from(stored)
        array = np.ndarray(shape[:axes], dtype.decode().strip(), stored, _HEADER.size)
        tail = stored[_HEADER.size + array.nbytes :]
        self._hits += 1
        return Record(array, tail[:info_bytes], tail[info_bytes:])

    def offer(
        self, key: int, length: int, decode: Callable[[], Record | None], source: object = None
    ) -> Record | None:
        """Store and return what `decode` gives. It is called only if there is room for `length`.

        If there is not, and `source` is a JPEG, that gets its entry points.
        """
        self._images += 1
        self._pixel_bytes += length
        self._has_jpegs |= isinstance(source, Jpeg)
        if not self._fits(length):
            self._misses += 1
            if isinstance(source, Jpeg):
                source.entry_points = self._entry_points(key)
            else:
                self._unstored += 1
            return None
        record = decode()
        if record is None:
            return None
        self._misses += 1
        array = np.ascontiguousarray(record.array)
        shape = (*array.shape, 0, 0)[:3]
        header = _HEADER.pack(
            array.dtype.str.ljust(4).encode(), array.ndim, *shape, len(record.info)
        )
        flat = array.reshape(-1).view(np.uint8).data
        self.store.put(key, [header, flat, bytes(record.info), bytes(record.label)])
        return record._replace(array=array)

    def native_pixels(
        self,
        data: Data,
        layout: object,
        length: int,
        decode: Callable[[], Pixels | None],
        source: object = None,
    ) -> Pixels | None:
        """Return a private copy of what the native engine makes of a file, if it can be cached.

        The engine declines any file whose pixels could depend on Pillow's settings.
        """
        key = key_of(f"native {PIL.__version__} {layout}", memoryview(data))
        if record := self.get(key):
            decodes.note_cached()
            return record.array.copy()

        def make() -> Record | None:
            pixels = decode()
            return None if pixels is None else Record(pixels)

        record = self.offer(key, length, make, source)
        return record.array if record else None

    def fill(self, file: Encoded, channels: int = 3) -> None:
        """Give a file all its pixels, if they can be cached. A grey one needs only one channel."""

        def decode() -> Pixels | None:
            pixels = file.decode(file.whole)
            return None if pixels is None else pixels[..., :channels]

        length = channels * file.width * file.height
        pixels = self.native_pixels(file.data, channels, length, decode, file)
        if pixels is not None:
            file.hold(pixels)

    def entry_points_for(self, key: int) -> EntryPoints | None:
        """Return a JPEG's entry points, or None if the key has pixels or may yet get them."""
        if self._images < _ENOUGH_FOR_A_MEAN or not self._keeps_entry_points():
            return None
        if self._fits(self._pixel_bytes // self._images) or key in self.store:
            return None
        return self._entry_points(key)

    def take_hits(self, samples: int) -> int:
        """Return how many of these samples count as hits, and reset the counts.

        A sample may decode several images, and a dataset may load a whole batch in one call.
        """
        hits, decodes = self._hits, self._hits + self._misses
        self._hits = self._misses = 0
        return hits and samples * hits // decodes

    def _entry_points(self, key: int) -> EntryPoints:
        """Return those that stand in for a key's pixels or, if they fit, a way to store them."""
        if not self._keeps_entry_points():
            return EntryPoints()
        self._unstored += 1
        record = self.store.get(key ^ 1)
        if record is not None:
            return EntryPoints(bytes(record))  # a copy, because an image may outlive the cache
        if not self._has_room(RECORD_BYTES):
            return EntryPoints()
        return EntryPoints(store=functools.partial(self._store_entry_points, key ^ 1))

    def _store_entry_points(self, key: int, record: bytes) -> None:
        self._unstored = 0
        self.store.put(key, [record])

    def _keeps_entry_points(self) -> bool:
        return self._has_jpegs and self._pixel_bytes >= _SMALL_PIXELS * self._images

    def _has_room(self, length: int) -> bool:
        store = self.store
        leaves_enough = not self.reserved or store.used + length + self.reserved <= store.budget
        return leaves_enough and store.has_room(length)

    def _fits(self, length: int) -> bool:
        """Return whether pixels of this length may be stored."""
        fits = self._has_room(length)
        if not (fits and self._keeps_entry_points() and self._unstored < _ENOUGH_UNSTORED):
            return fits
        used = self.store.used + length
        without_pixels = self._size - used * self._images / self._pixel_bytes
        return used + RECORD_BYTES * without_pixels <= self.store.budget


def current_cache() -> PixelCache | None:
    """Return the cache for the files that a user's code decodes in this thread."""
    cache: PixelCache | None = context.current().cache
    return cache
