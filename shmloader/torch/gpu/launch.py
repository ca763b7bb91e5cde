"""Gives the kernels their buffers, and runs them on the JPEG packets of a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from ...imaging.packets import Header
from . import huffman, pixels
from .fields import Places

IS_INTERPRETED = not isinstance(huffman.synchronise, triton.JITFunction)

# The interpreter takes long for each step of a program, however wide that is. So it gets short
# spans, and few programs.
GPU_SPAN = 2048  # bits
SPAN = 256 if IS_INTERPRETED else GPU_SPAN
_WARP, _PROGRAMS_PER_IMAGE, _TILE = (4096, 1, 1 << 14) if IS_INTERPRETED else (32, 64, 512)
_TABLES_AT_ONCE = 32 if IS_INTERPRETED else 1

# Lanes are mostly in step after four launches. A launch that finds them so ends at once.
_LAUNCHES = 8
_MOST_SCRATCH = 512 << 20  # bytes for the images that are decoded together
_TABLES = 4 * huffman.TABLE.value  # entries for each image


class Sizes(NamedTuple):
    """How much of each buffer the images need."""

    lanes: Any
    blocks: Any
    pixels: Any
    between: Any


def decode(data: Any, headers: NDArray[Any], starts: NDArray[Any], out: Any) -> list[int]:
    """Render the JPEGs among these packets into `out`, and return the rows that have failed.

    `data` is on the device, and `starts` says where each packet lies in it. `out` is (N, H, W, 3).
    """
    (rows,) = np.nonzero(Header._make(headers.T).is_jpeg)
    each = Header._make(headers[rows].T.astype(np.int64))
    between = np.where(
        each.vertical_first,
        each.region_width * each.out_height,
        each.region_height * each.out_width,
    )
    blocks, region = (
        each.columns * each.rows * each.mcu_blocks,
        each.region_width * each.region_height,
    )
    sizes = Sizes(each.lanes, blocks, region, between)
    flags = []
    for group in _groups(sizes):
        needed, first = np.array(sizes)[:, group], int(starts[rows[group]].min())
        lane, block, pixel, middle = needed.cumsum(1) - needed
        places = Places((starts[rows[group]] - first) // 4, lane, block, pixel, middle, rows[group])
        plans = np.column_stack([headers[rows[group]], *places]).astype(np.int32, order="C")
        images = np.repeat(np.arange(len(plans), dtype=np.int32), sizes.lanes[group])
        flags.append(run(data[first:], plans, images, Sizes._make(needed.sum(1).tolist()), out))
    return rows[torch.cat(flags).cpu().numpy() != 0].tolist()  # type: ignore[no-any-return]


def _groups(sizes: Sizes) -> Iterator[slice]:
    """Cut the images into groups whose buffers fit `_MOST_SCRATCH`. Any one image does."""
    scratch = (
        2 * _TABLES + 48 * sizes.lanes + 192 * sizes.blocks + 4 * (sizes.pixels + sizes.between)
    )
    start = used = 0
    for number, more in enumerate(scratch.tolist()):
        if used and used + more > _MOST_SCRATCH:
            yield slice(start, number)
            start, used = number, 0
        used += more
    yield slice(start, len(scratch))


def run(data: Any, table: NDArray[Any], owners: NDArray[Any], sizes: Sizes, out: Any) -> Any:
    """Launch the kernels for one group. `owners` has each lane's image. Returns failure flags."""

    def empty(length: int, dtype: Any = torch.int32) -> Any:
        return data.new_empty(length, dtype=dtype)

    def sent(array: Any) -> Any:
        return torch.from_numpy(np.asarray(array, np.int32)).to(data.device)

    plans, images, cosines = sent(table), sent(owners), sent(pixels.COSINES)
    words, count, lanes = data.view(torch.int32), len(table), sizes.lanes
    tables, failed = empty(count * _TABLES, torch.uint16), empty(count).zero_()
    thirds = triton.cdiv(4 * count, _TABLES_AT_ONCE), huffman.TABLE.value // 1024
    huffman.make_tables[thirds](data, plans, tables, 4 * count, _TABLES_AT_ONCE)

    entries, exits, flags = empty(lanes).fill_(-1), empty(lanes).zero_(), empty(lanes)
    sums, width = empty(4 * lanes), min(_WARP, max(32, triton.next_power_of_2(lanes)))
    shared, warps = (words, plans, images, tables, entries, exits), (triton.cdiv(lanes, width),)
    for _ in range(_LAUNCHES):
        huffman.synchronise[warps](*shared, sums, flags, lanes, SPAN, width, num_warps=1)
    totals = empty(4 * lanes + 1).zero_()
    torch.cumsum(sums, 0, dtype=torch.int32, out=totals[1:])
    coefficients = empty(64 * sizes.blocks, torch.int16).zero_()
    results = totals, flags, coefficients, failed
    huffman.write_coefficients[warps](*shared, *results, lanes, SPAN, width, num_warps=1)

    grid, levels = (_PROGRAMS_PER_IMAGE, count), empty(64 * sizes.blocks, torch.uint8)
    decoded, between = empty(sizes.pixels), empty(sizes.between)
    pixels.inverse_dct[grid](plans, cosines, coefficients, levels, failed, _TILE // 2)
    pixels.to_rgb[grid](plans, levels, decoded, _TILE)
    pixels.resize[grid](words, plans, decoded, between, False, _TILE)
    pixels.resize[grid](words, plans, between, out, True, _TILE)
    return failed
