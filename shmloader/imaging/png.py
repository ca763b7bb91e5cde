"""The native PNG decoder. It reads the chunks, and the kernels decode the pixels."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..diagnostics import timing
from . import engines, pillow
from .plan import Box
from .sources import Encoded, Pixels

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER = struct.Struct(">IIBB3sI")  # width, height, depth, colour type, methods, CRC
_CHUNK = struct.Struct(">I4s")
_CHANNELS = {0: 1, 2: 3, 6: 4}
_MAX_INFLATION = 1032  # the highest compression ratio that DEFLATE can reach


class _Chunks(NamedTuple):
    compressed: list[memoryview]  # the bodies of the IDAT chunks
    before: set[bytes]  # the kinds of the chunks before them
    texts_after: list[memoryview]


class Png(Encoded):
    """A PNG file with 8-bit grey, RGB or RGBA pixels that is not interlaced."""

    _channels: int
    _chunks: _Chunks

    @classmethod
    def recognise(cls, data: pillow.Data, exif_transpose: bool) -> Png | None:
        """Return a Png if the native engine can decode `data`, or else None."""
        data = memoryview(data)
        if not (header := read_header(data)):
            return None
        width, height, channels = header
        if not pillow.allows_native("PNG", width, height) or not (chunks := _image_chunks(data)):
            return None
        # Do this even without exif_transpose, because Pillow also validates the metadata chunks.
        orientation = pillow.header_orientation(data) if chunks.before else 1
        png = cls(data, width, height, orientation if exif_transpose else 1)
        png._channels, png._chunks = channels, chunks
        png.has_transparency = png._channels == 4 or b"tRNS" in chunks.before
        return png

    def info(self) -> pillow.Info:
        texts = (str(text, "latin-1").partition("\0") for text in self._chunks.texts_after)
        return super().info() | {key: value for key, _, value in texts}

    @timing.timed(timing.DECODING)
    def decode(self, box: Box) -> Pixels | None:
        left, top, right, bottom = box
        found = scanlines(self._chunks.compressed, self.width, self.height, self._channels, box)
        if found is None:
            return None
        rows = found[top:bottom]
        if self._channels == 1:
            return np.stack([rows[:, left:right]] * 3, axis=-1)
        return rows[:, 3 * left : 3 * right].reshape(bottom - top, right - left, 3)


def read_header(data: memoryview) -> tuple[int, int, int] | None:
    """Return the width, the height and the channels, or None unless the kernels can decode it."""
    if data[:16] != _START or len(data) < 16 + _HEADER.size:
        return None
    width, height, depth, colour, methods, crc = _HEADER.unpack_from(data, 16)
    if depth != 8 or colour not in _CHANNELS or any(methods) or crc != zlib.crc32(data[12:29]):
        return None
    size = height * (1 + width * _CHANNELS[colour])
    if not width or not 0 < size < min(2**31, _MAX_INFLATION * len(data)):
        return None
    return width, height, _CHANNELS[colour]


def chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview, int]]:
    """Yield the kind, the body and the end of each chunk after the header. The last may be cut."""
    position = 16 + _HEADER.size
    while position + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, position)
        body = data[position + 8 : position + 8 + length]
        position += length + 12
        yield kind, body, position


def scanlines(
    compressed: list[memoryview], width: int, height: int, channels: int, box: Box | None = None
) -> Pixels | None:
    """Decode the IDAT chunks' bodies to an array of rows, or return None if they are damaged.

    With a `box`, only the pixels up to its right and lower edges are valid, and RGBA becomes RGB.
    """
    stride, (right, bottom) = 1 + width * channels, box[2:] if box else (width, height)
    if not 0 < height * stride < min(2**31, _MAX_INFLATION * sum(map(len, compressed))):
        return None
    lines = engines.kernels.decode_png(
        tuple(compressed), width, height, channels, right, bottom, not box, engines.simd
    )
    if lines is None:
        return None
    return np.frombuffer(lines, np.uint8, height * stride).reshape(height, stride)[:, 1:]


def idat_chunks(data: memoryview, position: int) -> tuple[list[memoryview], int]:
    """Return the bodies of the IDAT chunks from `position` on, and where the last body ends."""
    bodies = []
    while bytes(data[position + 4 : position + 8]) == b"IDAT":
        length, _ = _CHUNK.unpack_from(data, position)
        bodies.append(data[position + 8 : position + 8 + length])
        position += length + 12
    return bodies, position - 4


def _image_chunks(data: memoryview) -> _Chunks | None:
    """Return the chunks that matter, or None for an unusual file."""
    compressed, before, texts_after = found = _Chunks([], set(), [])
    has_trailer = False
    for kind, body, end in chunks(data):
        if kind == b"IEND":
            return found if compressed and end <= len(data) else None
        if kind == b"IDAT" and not has_trailer:
            compressed.append(body)
        elif not compressed and kind not in (b"IHDR", b"acTL", b"fcTL", b"fdAT"):
            before.add(kind)
        elif kind == b"tIME" or (kind == b"tEXt" and bytes(body[:5]) == b"date:"):
            has_trailer = True  # ImageMagick's time stamps; other chunks may hold an orientation
            if kind == b"tEXt":
                texts_after.append(body)
        else:
            return None
    return None
