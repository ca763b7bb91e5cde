"""A packet is one image on its way to a device: its pixels, or a JPEG and a plan for them.

Each starts with a header of 32-bit words. After that come the RGB pixels, or else these parts,
which `csrc/packet.c` writes:

- the quantisers, and the Huffman codes of luma and chroma;
- the scan, without its stuffed zeros and restart markers;
- the lanes, each of which decodes a span of the scan. A lane has four words: its first bit, the
  end of its restart interval, the number of lanes before it there, and that interval's first block;
- the resize weights of both axes;
- the file's own header, so that the CPU can still decode it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from . import engines, native
from .jpeg import Jpeg, SoundJpeg
from .plan import INTERLEAVED, Axis, Plan, TorchFilter
from .planned import PlannedImage
from .sources import Pixels

Bytes = NDArray[np.uint8]


class Header(NamedTuple):
    """The first words of a packet. Pixels need only four. A field may also be a batch's column."""

    is_jpeg: Any
    bytes: Any
    out_width: Any
    out_height: Any
    width: Any  # of the file
    height: Any
    across: Any  # the blocks of luma in an MCU, along each axis
    down: Any
    mcu_blocks: Any
    mcu_columns: Any
    blocks: Any  # in the scan
    interval: Any  # the blocks between two restart markers
    left: Any  # the region that the resize reads
    top: Any
    region_width: Any
    region_height: Any
    first_column: Any  # the MCUs that hold it
    columns: Any
    first_row: Any
    rows: Any
    vertical_first: Any
    x_taps: Any  # the most source pixels in one output pixel
    y_taps: Any
    x_taps_at: Any  # these places count words from the packet's start
    y_taps_at: Any
    lanes: Any
    lanes_at: Any
    head_at: Any
    head_bytes: Any
    filter: Any  # the plan's two axes follow


# These count words too.
HEADER, STEPS, CODES, SCAN = 48, 48, 240, 512
CODE_BYTES = 272  # of one Huffman table
HEADER_BYTES = 4 * HEADER

_LEAST_ROOM = 64 << 10


def room_for(size: tuple[int, int], file_bytes: int) -> int:
    """Return the bytes that hold an image's pixels, and nearly always its JPEG. 0 means no JPEG."""
    pixels = HEADER_BYTES + 3 * size[0] * size[1]
    return max(pixels, file_bytes and file_bytes + file_bytes // 4 + _LEAST_ROOM + 200 * sum(size))


def jpeg_of(image: PlannedImage) -> Jpeg | None:
    """Return the image's file, if it is an upright JPEG that has not been decoded."""
    file = image.source
    return file if isinstance(file, Jpeg) and file.orientation == 1 and not file.held else None


def write(image: PlannedImage, out: Bytes, span: int) -> int:
    """Write an RGB image's packet, and return its length. With a `span`, it is a JPEG if it can."""
    plan, (width, height) = image.plan, image.size
    if span and (file := jpeg_of(image)):
        how = plan.resample or Resampling.NEAREST, native.vertical_first(plan)
        if length := engines.jpeg.pack(file.data, plan.x, plan.y, *how, span, out):
            return length
    length = room_for(image.size, 0)
    out[:16].view(np.int32)[:] = False, length, width, height
    image.write(out[HEADER_BYTES:length].reshape(height, width, 3), INTERLEAVED)
    return length


def pixels_of(packet: Bytes) -> Pixels:
    """Render a JPEG's packet on the CPU."""
    words = packet[: len(packet) // 4 * 4].view(np.int32)
    values, fields = words[:HEADER].tolist(), len(Header._fields)
    header = Header._make(values[:fields])
    x, y = (Axis._make(values[fields + 7 * n :][:7]) for n in (0, 1))
    # Pillow 13 has filters with the numbers of torch's, but no plan holds them.
    kind = TorchFilter if header.filter >= min(TorchFilter) else Resampling
    file = SoundJpeg(_file_of(header, words), header.width, header.height, orientation=1)
    return PlannedImage(file, Plan(x, y, kind(header.filter))).pixels()


def _file_of(header: Header, words: NDArray[np.int32]) -> bytes:
    """Return the file from which a packet was made, up to its end marker."""
    lanes = words[header.lanes_at :][: 4 * header.lanes].reshape(-1, 4)
    intervals, scan = (lanes[lanes[:, 2] == 0, :2] // 8).tolist(), words[SCAN:].view(np.uint8)
    parts = [words[header.head_at :].view(np.uint8)[: header.head_bytes].tobytes()]
    for number, (start, stop) in enumerate(intervals):
        marker = 0xD9 if number == len(intervals) - 1 else 0xD0 + number % 8
        parts += [scan[start:stop].tobytes().replace(b"\xff", b"\xff\0"), bytes([0xFF, marker])]
    return b"".join(parts)
