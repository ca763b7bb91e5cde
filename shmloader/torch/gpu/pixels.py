"""The kernels that turn coefficients into resized pixels. Each rounds as libjpeg or Pillow does.

The second axis of a grid is the image. The programs along the first share its tiles.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .fields import (
    ACROSS,
    BETWEEN,
    BLOCK,
    COLUMNS,
    DOWN,
    FIELDS,
    FIRST_COLUMN,
    FIRST_ROW,
    HEIGHT,
    LEFT,
    MCU_BLOCKS,
    OUT_HEIGHT,
    OUT_WIDTH,
    PACKET,
    PIXEL,
    REGION_HEIGHT,
    REGION_WIDTH,
    ROW,
    ROWS,
    TOO_LARGE,
    TOP,
    VERTICAL_FIRST,
    WIDTH,
    X_TAPS,
    X_TAPS_AT,
)

# libjpeg rounds only at the end of a pass, so its butterflies equal these cosines times 2^13. A row
# makes one output from the eight frequencies.
_UPPER_HALF = [
    [8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260],
    [8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436],
    [8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633],
    [8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363],
]
COSINES = _UPPER_HALF + [[(-1) ** k * c for k, c in enumerate(row)] for row in _UPPER_HALF[::-1]]


@triton.jit
def _level(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), 255)


@triton.jit
def inverse_dct(
    plans: tl.tensor,
    cosines: tl.tensor,
    coefficients: tl.tensor,
    levels: tl.tensor,
    failed: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A tile is a number of lines, of which a block has eight. The vertical pass comes first."""
    plan, eight = plans + tl.program_id(1) * FIELDS, tl.arange(0, 8)
    lines = tl.load(plan + COLUMNS) * tl.load(plan + ROWS) * tl.load(plan + MCU_BLOCKS) * 8
    first = tl.load(plan + BLOCK).to(tl.int64) * 64
    matrix = tl.load(cosines + eight[:, None] * 8 + eight[None, :])
    start = tl.program_id(0) * TILE
    while start < lines:
        line = start + tl.arange(0, TILE)[:, None]
        top_line = first + line // 8 * 64 + eight[None, :]
        sums = tl.full((TILE, 8), 1 << 10, tl.int32)
        for frequency in tl.static_range(8):
            row = tl.load(coefficients + top_line + frequency * 8, line < lines, 0).to(tl.int32)
            sums += row * tl.load(cosines + line % 8 * 8 + frequency)
        sums >>= 11
        tl.store(failed + tl.program_id(1) + sums * 0, 1, tl.abs(sums) >= TOO_LARGE)
        result = tl.sum(sums[:, None, :] * matrix[None, :, :], 2) + ((128 << 18) + (1 << 17))
        tl.store(levels + top_line + line % 8 * 8, _level(result >> 18).to(tl.uint8), line < lines)
        start += tl.num_programs(0) * TILE


@triton.jit
def _mcu(plan: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the region's first block of the MCU that has this place in the chroma's planes."""
    column, row = (x >> 3) - tl.load(plan + FIRST_COLUMN), (y >> 3) - tl.load(plan + FIRST_ROW)
    return (row * tl.load(plan + COLUMNS) + column) * tl.load(plan + MCU_BLOCKS)


@triton.jit
def _chroma(
    levels: tl.tensor, plan: tl.tensor, x: tl.tensor, y: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return the blue and the red level as the halves of one integer, to blend both at once."""
    blue = levels + (_mcu(plan, x, y) + tl.load(plan + MCU_BLOCKS) - 2) * 64 + (y & 7) * 8 + (x & 7)
    return tl.load(blue, mask, 128).to(tl.int32) | tl.load(blue + 64, mask, 128).to(tl.int32) << 16


@triton.jit
def to_rgb(plans: tl.tensor, levels: tl.tensor, pixels: tl.tensor, TILE: tl.constexpr) -> None:
    """Write the region's pixels, each as one word."""
    plan = plans + tl.program_id(1) * FIELDS
    width, across, down = tl.load(plan + REGION_WIDTH), tl.load(plan + ACROSS), tl.load(plan + DOWN)
    count, shift_x, shift_y = width * tl.load(plan + REGION_HEIGHT), across - 1, down - 1
    levels += tl.load(plan + BLOCK).to(tl.int64) * 64
    start = tl.program_id(0) * TILE
    while start < count:
        number = start + tl.arange(0, TILE)
        x, y = tl.load(plan + LEFT) + number % width, tl.load(plan + TOP) + number // width
        near_x, near_y, mask = x >> shift_x, y >> shift_y, number < count
        block = _mcu(plan, near_x, near_y) + ((y >> 3) & shift_y) * across + ((x >> 3) & shift_x)
        luma = tl.load(levels + block * 64 + (y & 7) * 8 + (x & 7), mask, 0).to(tl.int32)
        both = _chroma(levels, plan, near_x, near_y, mask & (tl.load(plan + MCU_BLOCKS) > 1))
        if across == 2:  # the nearer level counts three times as much as the farther one
            last_x, last_y = (
                (tl.load(plan + WIDTH) - 1) >> 1,
                (tl.load(plan + HEIGHT) - 1) >> shift_y,
            )
            far_x = tl.minimum(tl.maximum(near_x + (x & 1) * 2 - 1, 0), last_x)
            far_y = tl.minimum(tl.maximum(near_y + ((y & 1) * 2 - 1) * shift_y, 0), last_y)
            near = 3 * both + _chroma(levels, plan, near_x, far_y, mask)
            far = 3 * _chroma(levels, plan, far_x, near_y, mask)
            far += _chroma(levels, plan, far_x, far_y, mask)
            bias = tl.where(down == 2, 8 - (x & 1), 4 + 4 * (x & 1))
            both = ((3 * near + far + bias * 0x10001) >> 4) & 0xFF00FF
        cb, cr = (both & 255) - 128, (both >> 16) - 128
        red = _level(luma + ((91881 * cr + 32768) >> 16))
        green = _level(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16))
        blue = _level(luma + ((116130 * cb + 32768) >> 16))
        tl.store(pixels + tl.load(plan + PIXEL) + number, red | green << 8 | blue << 16, mask)
        start += tl.num_programs(0) * TILE


@triton.jit
def resize(
    words: tl.tensor,
    plans: tl.tensor,
    pixels: tl.tensor,
    out: tl.tensor,
    IS_LAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Run one of the two passes, with 22-bit weights. The last writes RGB bytes to the batch."""
    plan = plans + tl.program_id(1) * FIELDS
    is_vertical = tl.load(plan + VERTICAL_FIRST)
    width, height = tl.load(plan + OUT_WIDTH), tl.load(plan + OUT_HEIGHT)
    source_width = tl.load(plan + REGION_WIDTH)
    if IS_LAST:
        source_width = tl.where(is_vertical == 1, source_width, width)
        is_vertical = 1 - is_vertical
        pixels += tl.load(plan + BETWEEN)
        out += tl.load(plan + ROW).to(tl.int64) * width * height * 3
    else:
        width = tl.where(is_vertical == 1, source_width, width)
        height = tl.where(is_vertical == 1, height, tl.load(plan + REGION_HEIGHT))
        pixels += tl.load(plan + PIXEL)
        out += tl.load(plan + BETWEEN)
    taps = words + tl.load(plan + PACKET) + tl.load(plan + X_TAPS_AT + is_vertical)
    most_taps = tl.load(plan + X_TAPS + is_vertical)
    size = tl.where(is_vertical == 1, height, width)
    stride = tl.where(is_vertical == 1, source_width, 1)
    start = tl.program_id(0) * TILE
    while start < width * height:
        number = start + tl.arange(0, TILE)
        x, y, mask = number % width, number // width, number < width * height
        weights = taps + tl.where(is_vertical == 1, y, x)
        source = pixels + tl.where(is_vertical == 1, x, y * source_width)
        source += tl.load(weights, mask, 0) * stride
        red = tl.full((TILE,), 1 << 21, tl.int32)
        green, blue, tap = red, red, 0
        while tap < most_taps:
            weight = tl.load(weights + (tap + 1) * size, mask, 0)
            pixel = tl.load(source + tap * stride, weight != 0, 0)  # a spare tap may lie outside
            red += (pixel & 255) * weight
            green += ((pixel >> 8) & 255) * weight
            blue += (pixel >> 16) * weight
            tap += 1
        red, green, blue = _level(red >> 22), _level(green >> 22), _level(blue >> 22)
        if IS_LAST:
            tl.store(out + 3 * number, red.to(tl.uint8), mask)
            tl.store(out + 3 * number + 1, green.to(tl.uint8), mask)
            tl.store(out + 3 * number + 2, blue.to(tl.uint8), mask)
        else:
            tl.store(out + number, red | green << 8 | blue << 16, mask)
        start += tl.num_programs(0) * TILE
