"""The native JPEG decoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..diagnostics import timing
from . import engines, pillow
from .encoded import Encoded, Pixels
from .plan import Box


class EntryPoints(NamedTuple):
    """A file's record of the places where Huffman decoding can start, or the way to store one.

    The decoder ignores a record that is damaged, or that was made from other bytes.
    """

    record: bytes = b""
    store: Callable[[bytes], None] | None = None


class Jpeg(Encoded):
    """A JPEG file. Decoding stops at a region's last row, and computes only the region's pixels."""

    entry_points = EntryPoints()

    @classmethod
    def recognise(cls, data: pillow.Data, exif_transpose: bool) -> Jpeg | None:
        """Return a Jpeg if the native engine can decode `data`, or else None."""
        if not engines.HAS_JPEG or data[:3] != b"\xff\xd8\xff":
            return None
        if (header := engines.jpeg.header(data)) is None:
            return None
        width, height, may_be_turned = header
        if not pillow.allows_native("JPEG", width, height):
            return None
        orientation = pillow.header_orientation(data) if may_be_turned and exif_transpose else 1
        return cls(data, width, height, orientation)

    @timing.timed(timing.DECODING)
    def region(self, box: Box) -> Pixels | None:
        left, top, right, bottom = box
        rows = np.empty((bottom - top, right - left + engines.jpeg.EXTRA_COLUMNS, 3), np.uint8)
        first = engines.jpeg.decode(self.data, box, rows, engines.simd, *self.entry_points)
        return None if first is None else rows[:, left - first : right - first]
