"""The columns of the table from which the kernels learn about each image.

A row is a packet's header, and then the image's places in the kernels' buffers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl

from ...imaging import packets


class Places(NamedTuple):
    """Where an image starts in each buffer."""

    packet: Any  # in words
    lane: Any
    block: Any
    pixel: Any  # among the decoded ones
    between: Any  # among those between the two passes of the resize
    row: Any  # of the batch


_NAMES = (*packets.Header._fields, *Places._fields)


def _column(name: str) -> Any:
    return tl.constexpr(_NAMES.index(name))


FIELDS = tl.constexpr(len(_NAMES))
OUT_WIDTH, OUT_HEIGHT = _column("out_width"), _column("out_height")
WIDTH, HEIGHT, ACROSS, DOWN = map(_column, ("width", "height", "across", "down"))
MCU_BLOCKS, MCU_COLUMNS = _column("mcu_blocks"), _column("mcu_columns")
BLOCKS, INTERVAL = _column("blocks"), _column("interval")
LEFT, TOP = _column("left"), _column("top")
REGION_WIDTH, REGION_HEIGHT = _column("region_width"), _column("region_height")
FIRST_COLUMN, COLUMNS = _column("first_column"), _column("columns")
FIRST_ROW, ROWS = _column("first_row"), _column("rows")
VERTICAL_FIRST, LANES_AT = _column("vertical_first"), _column("lanes_at")
X_TAPS, X_TAPS_AT = _column("x_taps"), _column("x_taps_at")  # those of y follow each
PACKET, LANE, BLOCK, PIXEL, BETWEEN, ROW = map(_column, Places._fields)

STEPS, CODES, SCAN = map(tl.constexpr, (packets.STEPS, packets.CODES, packets.SCAN))
CODE_BYTES = tl.constexpr(packets.CODE_BYTES)

# libjpeg adds pairs of numbers in 16 bits, so from this magnitude on it may give other levels.
TOO_LARGE = tl.constexpr(1 << 14)
