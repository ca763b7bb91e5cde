"""The kernels that turn scans into coefficients.

Each lane decodes one span of a scan. It does not know where a code starts there, but a decoder
that starts at a wrong bit soon falls into step. So a lane starts from the state in which the lane
before it ended, and repeats that until the state no longer changes. Running sums then give each
lane its first block and its DC predictors, and a last pass writes the coefficients.

A state is: the bits past the span's start << 9 | the block in its MCU << 6 | the next coefficient.

No address depends on a scan's bits unless a mask keeps it within that image's part of a buffer.
Each step of a lane uses at least one bit, so every loop ends.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .fields import (
    ACROSS,
    BLOCK,
    BLOCKS,
    CODE_BYTES,
    CODES,
    COLUMNS,
    DOWN,
    FIELDS,
    FIRST_COLUMN,
    FIRST_ROW,
    INTERVAL,
    LANE,
    LANES_AT,
    MCU_BLOCKS,
    MCU_COLUMNS,
    PACKET,
    ROWS,
    SCAN,
    STEPS,
    TOO_LARGE,
)

# A table has an entry for each value of a code's first 10 bits. Then come entries for each value of
# all 16 bits from LONG_CODES on. An entry is: the coefficients that the symbol passes << 9 | the
# bits of its value << 5 | those of its code.
TABLE, LONG_CODES = tl.constexpr(3072), tl.constexpr(0xF800)
END_OF_BLOCK, NO_SYMBOL = tl.constexpr(64), tl.constexpr(127)
MOST_PASSES = tl.constexpr(33)  # in one launch; that is enough for a state to cross a warp


@triton.jit(do_not_specialize=["count"])
def make_tables(
    data: tl.tensor, plans: tl.tensor, tables: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr
) -> None:
    """Each image has four: for the DC and the AC of luma, and then of chroma."""
    table = tl.minimum(tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE), count - 1)[:, None]
    entry = tl.program_id(1) * 1024 + tl.arange(0, 1024)[None, :] + table * 0
    packet = tl.load(plans + table // 4 * FIELDS + PACKET).to(tl.int64)
    counts = data + (packet + CODES) * 4 + table % 4 * CODE_BYTES
    bits = tl.where(entry < 1024, entry << 6, LONG_CODES - 1024 + entry)
    length, place = entry * 0, entry * 0
    first_code, shorter = table * 0, table * 0
    for size in tl.static_range(1, 17):
        codes, code = tl.load(counts + size - 1).to(tl.int32), bits >> (16 - size)
        is_found = (length == 0) & (code < first_code + codes)
        place = tl.where(is_found, shorter + code - first_code, place)
        length = tl.where(is_found, size, length)
        first_code, shorter = (first_code + codes) * 2, shorter + codes
    symbol = tl.load(counts + 16 + (place & 255)).to(tl.int32)
    passed = tl.where(((symbol & 15) != 0) | (symbol == 0xF0), (symbol >> 4) + 1, END_OF_BLOCK)
    passed = tl.where(table % 2 == 0, 1, passed)
    result = tl.where(length == 0, (NO_SYMBOL << 9) + 16, passed << 9 | (symbol & 15) << 5 | length)
    tl.store(tables + table * TABLE + entry, result.to(tl.uint16))


@triton.jit
def _word(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load 32 bits of a scan, whose first byte counts most."""
    word = tl.load(address, mask, 0).to(tl.uint32, bitcast=True)
    return (word << 24 | (word & 0xFF00) << 8 | (word >> 8) & 0xFF00 | word >> 24).to(tl.uint64)


@triton.jit
def _lane(
    words: tl.tensor, plans: tl.tensor, images: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return each lane's number, whether it exists, its image, and the address of its words."""
    number = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    lane = tl.minimum(number, lanes - 1)
    image = tl.load(images + lane)
    plan = plans + image * FIELDS
    own = tl.load(plan + PACKET) + tl.load(plan + LANES_AT) + 4 * (lane - tl.load(plan + LANE))
    return lane, number < lanes, image, words + own


@triton.jit
def _decode_span(
    words: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    own: tl.tensor,
    span: tl.tensor,
    active: tl.tensor,
    state: tl.tensor,
    block: tl.tensor,
    luma_dc: tl.tensor,
    blue_dc: tl.tensor,
    red_dc: tl.tensor,
    last_block: tl.tensor,
    out: tl.tensor,
    WRITE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the state, the block and the predictors after the span, and whether it is damaged."""
    start, limit = tl.load(own), tl.load(own + 1)
    end = tl.minimum(start + span, limit)
    bit, part, k = start + (state >> 9), (state >> 6) & 7, state & 63
    luma, parts = tl.load(plan + ACROSS) * tl.load(plan + DOWN), tl.load(plan + MCU_BLOCKS)
    mcu_columns, packet = tl.load(plan + MCU_COLUMNS), words + tl.load(plan + PACKET)
    first_column, columns = tl.load(plan + FIRST_COLUMN), tl.load(plan + COLUMNS)
    rows = tl.load(plan + ROWS)
    x, y = block // parts % mcu_columns, block // parts // mcu_columns - tl.load(plan + FIRST_ROW)
    active = active & (bit < end)
    at, held = SCAN + (bit >> 5), 32 - (bit & 31)
    buffer = _word(packet + at, active) << (64 - held).to(tl.uint64)
    is_damaged = active & (bit < 0)
    while tl.max(active.to(tl.int32), 0) > 0:
        for _ in tl.static_range(4):
            is_low = active & (held < 32)
            at += is_low.to(tl.int32)
            buffer |= _word(packet + at, is_low) << ((32 - held) & 63).to(tl.uint64)
            held = tl.where(is_low, held + 32, held)
            top = (buffer >> 48).to(tl.int32)
            index = tl.where(top >= LONG_CODES, top - (LONG_CODES - 1024), top >> 6)
            table = tl.where(part < luma, 0, 2 * TABLE) + tl.where(k == 0, 0, TABLE)
            entry = tl.load(tables + (table + index), active, 0).to(tl.int32)
            size = (entry >> 5) & 15
            used = (entry & 31) + size
            # The padding at an interval's end is never a whole symbol.
            active &= bit + used <= limit
            size, used = tl.where(active, size, 0), tl.where(active, used, 0)
            passed, ones = tl.where(active, entry >> 9, 0), (1 << size) - 1
            raw = (buffer >> 32 >> (32 - used).to(tl.uint64)).to(tl.int32) & ones
            value = tl.where(raw > ones >> 1, raw, raw - ones)
            buffer <<= used.to(tl.uint64)
            held, bit = held - used, bit + used
            is_dc = k == 0
            luma_dc = tl.where(is_dc & (part < luma), luma_dc + value, luma_dc)
            blue_dc = tl.where(is_dc & (part == luma), blue_dc + value, blue_dc)
            red_dc = tl.where(is_dc & (part > luma), red_dc + value, red_dc)
            k += passed
            is_damaged |= (k > 64) & (passed != END_OF_BLOCK)
            has_ended = (k >= 64).to(tl.int32)
            if WRITE:
                dc = tl.where(part < luma, luma_dc, tl.where(part == luma, blue_dc, red_dc))
                value, column = tl.where(is_dc, dc, value), x - first_column
                is_kept = active & (value != 0) & (k <= 64) & (block < last_block)
                is_kept &= (column >= 0) & (column < columns) & (y >= 0) & (y < rows)
                component = tl.maximum(part - luma + 1, 0)
                step = tl.load(packet + (STEPS - 1 + component * 64 + k), is_kept, 0)
                product = tl.minimum(tl.maximum(value, -TOO_LARGE), TOO_LARGE) * (step >> 6)
                is_damaged |= tl.abs(product) >= TOO_LARGE
                place = ((y * columns + column) * parts + part) * 64 + (step & 63)
                tl.store(out + place, product.to(tl.int16), is_kept)
                x += (part + has_ended == parts).to(tl.int32)
                y += (x == mcu_columns).to(tl.int32)
                x = tl.where(x == mcu_columns, 0, x)
            k, part, block = tl.where(k >= 64, 0, k), part + has_ended, block + has_ended
            part = tl.where(part == parts, 0, part)
            active &= bit < end
    is_damaged |= (bit < end) & (end < limit)
    state = tl.maximum(bit - end, 0) << 9 | part << 6 | k
    return state, block, luma_dc, blue_dc, red_dc, is_damaged


@triton.jit(do_not_specialize=["lanes", "span"])
def synchronise(
    words: tl.tensor,
    plans: tl.tensor,
    images: tl.tensor,
    tables: tl.tensor,
    entries: tl.tensor,
    exits: tl.tensor,
    sums: tl.tensor,
    flags: tl.tensor,
    lanes: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Decode again each span whose entry is not the exit of the span before it.

    `sums` has four rows: each span's blocks, and its changes of the three predictors.
    """
    lane, exists, image, own = _lane(words, plans, images, lanes, WIDTH)
    plan, tables, zero = plans + image * FIELDS, tables + image * (4 * TABLE), lane * 0
    entry, has_predecessor = tl.load(entries + lane), tl.load(own + 2) > 0
    passes = 0
    while passes < MOST_PASSES:
        # Until the lane before has run, this is 0, which serves as a guess.
        state = tl.load(exits + lane - 1, has_predecessor, 0, volatile=True)
        is_stale = exists & (state != entry)
        if tl.max(is_stale.to(tl.int32), 0) > 0:
            after, blocks, luma, blue, red, is_damaged = _decode_span(
                words, tables, plan, own, span, is_stale, state, zero, zero, zero, zero, zero,
                sums, False,
            )  # fmt: skip
            tl.store(exits + lane, after, is_stale)
            tl.store(sums + lane, blocks, is_stale)
            tl.store(sums + lanes + lane, luma, is_stale)
            tl.store(sums + 2 * lanes + lane, blue, is_stale)
            tl.store(sums + 3 * lanes + lane, red, is_stale)
            tl.store(flags + lane, is_damaged.to(tl.int32), is_stale)
            entry = state
            passes += 1
            tl.debug_barrier()
        else:
            passes += MOST_PASSES
    tl.store(entries + lane, entry, exists)


@triton.jit
def _sum_before(totals: tl.tensor, lane: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Return the sum over the lanes from `first` until `lane`. A total may have wrapped around."""
    return tl.load(totals + lane) - tl.load(totals + first)


@triton.jit(do_not_specialize=["lanes", "span"])
def write_coefficients(
    words: tl.tensor,
    plans: tl.tensor,
    images: tl.tensor,
    tables: tl.tensor,
    entries: tl.tensor,
    exits: tl.tensor,
    totals: tl.tensor,
    flags: tl.tensor,
    coefficients: tl.tensor,
    failed: tl.tensor,
    lanes: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Write the region's coefficients, times their quantisers, into zeroed blocks.

    `totals` is the sum of all of `sums` before each place. An image fails if a lane is damaged or
    not in step, or if an interval has a wrong number of blocks.
    """
    lane, exists, image, own = _lane(words, plans, images, lanes, WIDTH)
    plan, entry = plans + image * FIELDS, tl.load(entries + lane)
    first, first_block = lane - tl.load(own + 2), tl.load(own + 3)
    block = first_block + _sum_before(totals, lane, first)
    next_block = first_block + _sum_before(totals, lane + 1, first)
    last_block = tl.minimum(first_block + tl.load(plan + INTERVAL), tl.load(plan + BLOCKS))
    is_wrong = (tl.load(own) + span >= tl.load(own + 1)) & (next_block != last_block)
    is_wrong |= (entry != tl.load(exits + lane - 1, lane > first, 0)) | (tl.load(flags + lane) != 0)
    row_blocks = tl.load(plan + MCU_COLUMNS) * tl.load(plan + MCU_BLOCKS)
    top = tl.load(plan + FIRST_ROW) * row_blocks
    is_needed = exists & (next_block >= top) & (block < top + tl.load(plan + ROWS) * row_blocks)
    luma = _sum_before(totals + lanes, lane, first)
    blue = _sum_before(totals + 2 * lanes, lane, first)
    red = _sum_before(totals + 3 * lanes, lane, first)
    out = coefficients + tl.load(plan + BLOCK).to(tl.int64) * 64
    results = _decode_span(
        words, tables + image * (4 * TABLE), plan, own, span, is_needed, entry, block, luma, blue,
        red, last_block, out, True,
    )  # fmt: skip
    tl.store(failed + image, 1, exists & (is_wrong | (is_needed & results[5])))
