/* A pixel depends on its left, upper and upper-left neighbours, so a row alone is one long chain.
   This takes 32 rows at once, each one pixel behind the row above:

       row 0   . . . . . . . X
       row 1   . . . . . . X          X: decoded together, one byte of a vector for each row
       row 2   . . . . . X

   The rows are copied to a tile in which the diagonal is a column, and the tile is transposed. */
#include "unfilter.h"

#ifdef BUILD_AVX2
#include <string.h>

enum { TILE_BYTES = 192 }; /* a multiple of 32 and of every size of pixel */

struct tile {
    _Alignas(32) uint8_t rows[STRIP_ROWS][TILE_BYTES], above[TILE_BYTES];
    __m256i columns[TILE_BYTES];
};

/* Paeth without leaving 8 bits. With the corner between the other two, the guess lies as far below
   the higher as the corner lies above the lower; outside, saturation makes one gap zero. */
AVX2 INLINE __m256i paeth_lanes(__m256i left, __m256i up, __m256i corner) {
    __m256i lower = _mm256_min_epu8(left, up), higher = _mm256_max_epu8(left, up);
    __m256i to_lower = _mm256_subs_epu8(higher, corner), to_higher = _mm256_subs_epu8(corner, lower);
    __m256i lower_wins = _mm256_cmpeq_epi8(
        _mm256_min_epu8(to_lower, _mm256_subs_epu8(to_higher, to_lower)), to_lower);
    __m256i higher_wins = _mm256_cmpeq_epi8(
        _mm256_min_epu8(to_higher, _mm256_subs_epu8(to_lower, to_higher)), to_higher);
    return _mm256_blendv_epi8(_mm256_blendv_epi8(corner, lower, lower_wins), higher, higher_wins);
}

/* Which lanes have which filter. None, Sub and Up are Paeth with some neighbours set to zero. */
struct lane_masks {
    __m256i left, up, corner, average;
};

AVX2 INLINE struct lane_masks masks_of(__m256i filters) {
    __m256i sub = _mm256_cmpeq_epi8(filters, _mm256_set1_epi8(FILTER_SUB));
    __m256i up = _mm256_cmpeq_epi8(filters, _mm256_set1_epi8(FILTER_UP));
    __m256i average = _mm256_cmpeq_epi8(filters, _mm256_set1_epi8(FILTER_AVERAGE));
    __m256i all = _mm256_cmpeq_epi8(filters, _mm256_set1_epi8(FILTER_PAETH));
    return (struct lane_masks){all | sub, all | up, all, average};
}

AVX2 INLINE __m256i predict(struct lane_masks masks, __m256i left, __m256i up, __m256i corner) {
    __m256i mean = _mm256_sub_epi8(_mm256_avg_epu8(left, up), (left ^ up) & _mm256_set1_epi8(1));
    return paeth_lanes(left & masks.left, up & masks.up, corner & masks.corner) | (mean & masks.average);
}

/* Transposes 16 x 16 bytes in each half. */
AVX2 INLINE void transpose(__m256i v[16]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m256i mixed[16];
        for (int i = 0; i < 8; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + 8]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + 8]);
        }
        for (int i = 0; i < 16; i++) v[i] = mixed[i];
    }
}

AVX2 static void rows_to_columns(struct tile *tile) {
    for (int x = 0; x < TILE_BYTES; x += 16) {
        __m256i v[16];
        for (int i = 0; i < 16; i++) v[i] = load_halves(tile->rows[i] + x, tile->rows[i + 16] + x);
        transpose(v);
        for (int i = 0; i < 16; i++) tile->columns[x + i] = v[i];
    }
}

AVX2 static void columns_to_rows(struct tile *tile) {
    for (int x = 0; x < TILE_BYTES; x += 16) {
        __m256i v[16];
        for (int i = 0; i < 16; i++) v[i] = tile->columns[x + i];
        transpose(v);
        for (int i = 0; i < 16; i++) {
            _mm_store_si128((__m128i *)(tile->rows[i] + x), _mm256_castsi256_si128(v[i]));
            _mm_store_si128((__m128i *)(tile->rows[i + 16] + x), _mm256_extracti128_si256(v[i], 1));
        }
    }
}

/* Each row's upper neighbour is the lane before; row 0's comes from the row above. */
AVX2 INLINE __m256i from_above(__m256i lanes, uint8_t above) {
    __m256i before = _mm256_inserti128_si256(_mm256_set1_epi8(above), _mm256_castsi256_si128(lanes), 1);
    return _mm256_alignr_epi8(lanes, before, 15);
}

/* The part of the tile's row that is within the image's row, when the tile's row starts at `start`. */
struct overlap {
    ptrdiff_t from, to;
};

INLINE struct overlap overlap_of(ptrdiff_t start, ptrdiff_t bytes) {
    return (struct overlap){start < 0 ? -start : 0, bytes - start < TILE_BYTES ? bytes - start : TILE_BYTES};
}

/* Compilers make memcpy and memset of this size slower. */
AVX2 INLINE void copy_tile_row(uint8_t *to, const uint8_t *from) {
    for (int x = 0; x < TILE_BYTES; x += 32)
        _mm256_storeu_si256((__m256i *)(to + x), _mm256_loadu_si256((const __m256i *)(from + x)));
}

/* PNG counts what is left of the image as zero. Zeros stay zeros under every filter. */
AVX2 INLINE void load_row(uint8_t *to, const uint8_t *row, ptrdiff_t start, ptrdiff_t bytes) {
    struct overlap part = overlap_of(start, bytes);
    if (part.to - part.from == TILE_BYTES) {
        copy_tile_row(to, row + start);
        return;
    }
    static const uint8_t ZEROS[TILE_BYTES];
    copy_tile_row(to, ZEROS);
    if (part.from < part.to) memcpy(to + part.from, row + (start + part.from), part.to - part.from);
}

AVX2 INLINE void store_row(const uint8_t *from, uint8_t *row, ptrdiff_t start, ptrdiff_t bytes) {
    struct overlap part = overlap_of(start, bytes);
    if (part.to - part.from == TILE_BYTES) copy_tile_row(row + start, from);
    else if (part.from < part.to) memcpy(row + (start + part.from), from + part.from, part.to - part.from);
}

AVX2 INLINE void unfilter_with(uint8_t *top, const uint8_t *above, size_t stride, int rows, ptrdiff_t bytes,
                               int step, __m256i filters) {
    const struct lane_masks masks = masks_of(filters);
    struct tile tile;
    memset(tile.rows + rows, 0, (STRIP_ROWS - rows) * TILE_BYTES);
    __m256i left[4] = {0}, corner[4] = {0}; /* one for each channel */
    for (ptrdiff_t start = 0; start < bytes + (rows - 1) * step; start += TILE_BYTES) {
        load_row(tile.above, above, start, bytes);
        for (int r = 0; r < rows; r++) load_row(tile.rows[r], top + r * stride, start - r * step, bytes);
        rows_to_columns(&tile);
        for (int x = 0; x < TILE_BYTES; x += step)
            for (int c = 0; c < step; c++) {
                __m256i up = from_above(left[c], tile.above[x + c]);
                __m256i guess = predict(masks, left[c], up, corner[c]);
                tile.columns[x + c] = left[c] = _mm256_add_epi8(tile.columns[x + c], guess);
                corner[c] = up;
            }
        columns_to_rows(&tile);
        for (int r = 0; r < rows; r++) store_row(tile.rows[r], top + r * stride, start - r * step, bytes);
    }
}

AVX2 void unfilter_strip(uint8_t *top, const uint8_t *above, size_t stride, int rows, size_t columns,
                         int step) {
    uint8_t each[STRIP_ROWS] = {0};
    for (int r = 0; r < rows; r++) each[r] = (top + r * stride)[-1];
    __m256i filters = _mm256_loadu_si256((const __m256i *)each);
    if (_mm256_testz_si256(filters, filters)) return; /* as is usual with a palette */
    if (step == 1) unfilter_with(top, above, stride, rows, columns, 1, filters);
    else if (step == 3) unfilter_with(top, above, stride, rows, 3 * columns, 3, filters);
    else unfilter_with(top, above, stride, rows, 4 * columns, 4, filters);
}
#endif
