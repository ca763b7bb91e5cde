/* The method of unfilter_avx2.c in NEON: 16 rows at once, each one pixel behind the row above.
   Blocks of 16 x 16 bytes are transposed, so that a vector holds one byte of each row. */
#include "unfilter.h"

#ifdef BUILD_NEON
#include <string.h>

enum { LANES = 16 };

/* Paeth without leaving 8 bits. With the corner between the other two, the guess lies as far below
   the higher as the corner lies above the lower; outside, saturation makes one gap zero. */
INLINE uint8x16_t paeth_lanes(uint8x16_t left, uint8x16_t up, uint8x16_t corner) {
    uint8x16_t lower = vminq_u8(left, up), higher = vmaxq_u8(left, up);
    uint8x16_t to_lower = vqsubq_u8(higher, corner), to_higher = vqsubq_u8(corner, lower);
    uint8x16_t lower_wins = vcleq_u8(to_lower, vshrq_n_u8(to_higher, 1));
    uint8x16_t higher_wins = vcleq_u8(to_higher, vshrq_n_u8(to_lower, 1));
    return vbslq_u8(higher_wins, higher, vbslq_u8(lower_wins, lower, corner));
}

/* Which lanes have which filter. None, Sub and Up are Paeth with some neighbours set to zero. */
struct lane_masks {
    uint8x16_t left, up, corner, average;
};

INLINE struct lane_masks masks_of(uint8x16_t filters) {
    uint8x16_t sub = vceqq_u8(filters, vdupq_n_u8(FILTER_SUB));
    uint8x16_t up = vceqq_u8(filters, vdupq_n_u8(FILTER_UP));
    uint8x16_t average = vceqq_u8(filters, vdupq_n_u8(FILTER_AVERAGE));
    uint8x16_t all = vceqq_u8(filters, vdupq_n_u8(FILTER_PAETH));
    return (struct lane_masks){all | sub, all | up, all, average};
}

INLINE uint8x16_t predict(struct lane_masks masks, uint8x16_t left, uint8x16_t up, uint8x16_t corner) {
    uint8x16_t mean = vhaddq_u8(left, up) & masks.average;
    return paeth_lanes(left & masks.left, up & masks.up, corner & masks.corner) | mean;
}

INLINE void transpose(uint8x16_t v[LANES]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        uint8x16_t mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = vzip1q_u8(v[i], v[i + LANES / 2]);
            mixed[2 * i + 1] = vzip2q_u8(v[i], v[i + LANES / 2]);
        }
        for (int i = 0; i < LANES; i++) v[i] = mixed[i];
    }
}

/* The bytes of a vector that are within a row of `bytes` bytes, when the vector starts at `start`. */
struct overlap {
    ptrdiff_t from, to;
};

INLINE struct overlap overlap_of(ptrdiff_t start, ptrdiff_t bytes) {
    return (struct overlap){start < 0 ? -start : 0, bytes - start < LANES ? bytes - start : LANES};
}

/* PNG counts what is left of the image as zero. Zeros stay zeros under every filter. */
INLINE uint8x16_t load_row(const uint8_t *row, ptrdiff_t start, ptrdiff_t bytes) {
    if (start >= 0 && start + LANES <= bytes) return vld1q_u8(row + start);
    struct overlap part = overlap_of(start, bytes);
    uint8_t copy[LANES] = {0};
    if (part.from < part.to) memcpy(copy + part.from, row + (start + part.from), part.to - part.from);
    return vld1q_u8(copy);
}

INLINE void store_row(uint8x16_t values, uint8_t *row, ptrdiff_t start, ptrdiff_t bytes) {
    if (start >= 0 && start + LANES <= bytes) {
        vst1q_u8(row + start, values);
        return;
    }
    struct overlap part = overlap_of(start, bytes);
    uint8_t copy[LANES];
    vst1q_u8(copy, values);
    if (part.from < part.to) memcpy(row + (start + part.from), copy + part.from, part.to - part.from);
}

INLINE void unfilter_with(uint8_t *top, const uint8_t *above, size_t stride, int rows, ptrdiff_t bytes,
                          int step, uint8x16_t filters) {
    const struct lane_masks masks = masks_of(filters);
    /* The last `step` results and their upper neighbours, oldest first. */
    uint8x16_t left[4] = {{0}}, corner[4] = {{0}}, block[LANES] = {{0}};
    for (ptrdiff_t start = 0; start < bytes + (rows - 1) * step; start += LANES) {
        uint8x16_t first_ups = load_row(above, start, bytes);
        for (int r = 0; r < rows; r++) block[r] = load_row(top + r * stride, start - r * step, bytes);
        transpose(block);
#pragma GCC unroll 16
        for (int x = 0; x < LANES; x++) {
            /* Each row's upper neighbour is the lane before; row 0's comes from the row above. */
            first_ups = vextq_u8(first_ups, first_ups, 1);
            uint8x16_t up = vextq_u8(first_ups, left[0], LANES - 1);
            block[x] = vaddq_u8(block[x], predict(masks, left[0], up, corner[0]));
            for (int c = 1; c < step; c++) left[c - 1] = left[c], corner[c - 1] = corner[c];
            left[step - 1] = block[x], corner[step - 1] = up;
        }
        transpose(block);
        for (int r = 0; r < rows; r++) store_row(block[r], top + r * stride, start - r * step, bytes);
    }
}

static void unfilter_lanes(uint8_t *top, const uint8_t *above, size_t stride, int rows, size_t columns, int step) {
    uint8_t each[LANES] = {0};
    for (int r = 0; r < rows; r++) each[r] = (top + r * stride)[-1];
    uint8x16_t filters = vld1q_u8(each);
    if (vmaxvq_u8(filters) == FILTER_NONE) return; /* as is usual with a palette */
    if (step == 1) unfilter_with(top, above, stride, rows, columns, 1, filters);
    else if (step == 3) unfilter_with(top, above, stride, rows, 3 * columns, 3, filters);
    else unfilter_with(top, above, stride, rows, 4 * columns, 4, filters);
}

void unfilter_strip(uint8_t *top, const uint8_t *above, size_t stride, int rows, size_t columns, int step) {
    for (int r = 0; r < rows; r += LANES) {
        uint8_t *row = top + r * stride;
        unfilter_lanes(row, r ? row - stride : above, stride, rows - r < LANES ? rows - r : LANES, columns, step);
    }
}
#endif
