"""The native JPEG decoder."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..diagnostics import decodes, timing
from . import context, engines, pillow
from .plan import Box
from .sources import Encoded, Pixels, Region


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
    def decode(self, box: Box) -> Pixels | None:
        left, top, right, bottom = box
        rows = np.empty((bottom - top, right - left + engines.jpeg.EXTRA_COLUMNS, 3), np.uint8)
        first = engines.jpeg.decode(self.data, box, rows, engines.simd, *self.entry_points)
        return None if first is None else rows[:, left - first : right - first]


class SoundJpeg(Jpeg):
    """A JPEG that Pillow is sure to decode without an error, so that its decoding can wait."""

    @classmethod
    def copy_of(cls, file: Jpeg) -> SoundJpeg | None:
        """Return a source with its own copy of the bytes, or None if `file` is no such JPEG."""
        if file.held or file.orientation != 1 or not engines.jpeg.cannot_fail(file.data):
            return None
        sound = cls(bytes(file.data), file.width, file.height, orientation=1)
        sound.entry_points = file.entry_points
        return sound

    def region(self, box: Box) -> Region | None:
        """Decode all of an image that has two crops, and of the next. It often has many."""
        held, needs_all = self.held, self.held is not None
        if lazy := context.current().lazy:
            needs_all |= lazy.has_many_crops
            lazy.has_many_crops = held is not None and box != self.whole
        if held and held.includes(box):
            return held
        return super().region(self.whole if needs_all else box)

    def _make(self, box: Box) -> Region:
        if region := super()._make(box):
            return region
        from PIL import JpegImagePlugin  # slow to import

        with context.changed(is_native=False):  # `Image.open` would give its warnings again
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(self.data)).convert("RGB")
        decodes.note_declined()
        return Region(np.asarray(image), self.whole)
