"""Decides which JPEG and PNG files every library decodes alike, and decodes them whole.

A plain file is undamaged, and has nothing that makes libjpeg or libpng warn or change a pixel.
The libraries differ on all other files, so those are left to them.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import deflate

from . import engines, png
from .pillow import Data

JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PN"

_LONGEST_SIDE, _MOST_PIXELS = 65500, 1 << 28  # below the limits of all the libraries

# An EXIF entry for an orientation from 2 to 8, in each byte order. The libraries differ in where
# they look for one, and they ignore its type. So it counts anywhere in the header.
_TURNS = (
    re.compile(rb"\x01\x12.{6}\0[\x02-\x08]", re.DOTALL),
    re.compile(rb"\x12\x01.{6}[\x02-\x08]\0", re.DOTALL),
)

_SRGB_PRIMARIES = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
_MOST_ANCILLARY = 64  # chunks; libpng warns of a thousand
_TEXT = rb"(?!Raw profile)[ -~]{1,79}\0"  # a raw profile may hold an orientation
_HARMLESS_BODIES = {
    b"pHYs": rb".{9}",
    b"gAMA": rb"\0\0\xb1[\x8e\x8f]",  # that of sRGB
    b"sRGB": rb"[\0-\3]",
    b"cHRM": re.escape(_SRGB_PRIMARIES),
    b"bKGD": rb"(\0.)+",
    b"tIME": rb"..[\x01-\x0c][\x01-\x1f][\0-\x17][\0-\x3b]{2}",
    b"tEXt": _TEXT + rb".{0,65535}",
    b"iTXt": _TEXT + rb"\0\0[^\0]*\0[^\0]*\0.{1,65535}",  # not compressed
}
_HARMLESS = {kind: re.compile(body, re.DOTALL) for kind, body in _HARMLESS_BODIES.items()}


class PlainFile(NamedTuple):
    """A file whose header is plain. Its pixels may still turn out to be damaged."""

    format: str
    width: int
    height: int
    channels: int
    # Takes dense memory, its channels (the file's, or 3), and whether blue comes first.
    # It returns False for damage.
    decode: Callable[[Any, int, bool], bool]


def recognise(data: Data, applies_orientation: bool) -> PlainFile | None:
    """Return None unless the file is plain. One that the library might turn is not."""
    is_jpeg = data[:3] == JPEG_START
    file = _jpeg(data, applies_orientation) if is_jpeg else _png(memoryview(data))
    if not file or max(file.width, file.height) > _LONGEST_SIDE:
        return None
    return file if file.width * file.height <= _MOST_PIXELS else None


def _jpeg(data: Data, applies_orientation: bool) -> PlainFile | None:
    header = engines.jpeg.plain_header(data) if engines.HAS_JPEG else None
    if not header:
        return None
    width, height, channels, header_bytes = header
    if applies_orientation and any(turn.search(data, 0, header_bytes) for turn in _TURNS):
        return None

    def decode(out: Any, out_channels: int, is_bgr: bool) -> bool:
        simd = engines.simd
        return engines.jpeg.decode_whole(data, width, height, out, out_channels, is_bgr, simd)

    return PlainFile("JPEG", width, height, channels, decode)


def _png(data: memoryview) -> PlainFile | None:
    header = png.read_header(data)
    if not header:
        return None
    width, height, channels = header
    compressed = _compressed_pixels(data, channels)
    if not compressed:
        return None
    # Unlike our decoder, libpng keeps to the window that the stream declares.
    window = 256 << (compressed[0][0] >> 4)
    if window < min(1 << 15, height * (1 + width * channels)):
        return None

    def decode(out: Any, out_channels: int, is_bgr: bool) -> bool:
        whole = compressed, width, height, channels, width, height, True, engines.simd
        arguments: tuple[Any, ...] = *whole, out, out_channels, is_bgr
        return engines.kernels.decode_png(*arguments) is not None

    return PlainFile("PNG", width, height, channels, decode)


def _compressed_pixels(data: memoryview, channels: int) -> tuple[memoryview, ...]:
    """Return the bodies of the IDAT chunks, or none unless all chunks are intact and harmless."""
    compressed: list[memoryview] = []
    ancillary: list[bytes] = []
    previous = b""
    for kind, body, end in png.chunks(data):
        checked = data[end - len(body) - 8 : end - 4]
        if end > len(data) or deflate.crc32(checked) != int.from_bytes(data[end - 4 : end], "big"):
            break
        if kind == b"IEND" and not body:
            return tuple(compressed)
        if kind == b"IDAT" and body and (previous == b"IDAT" or not compressed):
            compressed.append(body)
        elif _is_harmless(kind, body, channels) and _may_follow(kind, ancillary, bool(compressed)):
            ancillary.append(kind)
        else:
            break
        previous = kind
    return ()


def _is_harmless(kind: bytes, body: memoryview, channels: int) -> bool:
    if kind == b"bKGD" and len(body) != 2 * min(channels, 3):
        return False
    return kind in _HARMLESS and _HARMLESS[kind].fullmatch(body) is not None


def _may_follow(kind: bytes, ancillary: list[bytes], is_after_pixels: bool) -> bool:
    if kind in (b"tEXt", b"iTXt"):
        return len(ancillary) < _MOST_ANCILLARY
    return kind not in ancillary and (kind == b"tIME" or not is_after_pixels)
