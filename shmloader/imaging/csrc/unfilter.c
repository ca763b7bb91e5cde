/* A pixel depends on its left, upper and upper-left neighbours, so a row alone is one long chain.
   The AVX2 path takes eight rows at once, each one pixel behind the row above:

       row 0   . . . . . . . X
       row 1   . . . . . . X          X: decoded together, one 32-bit lane a row
       row 2   . . . . . X

   Plain C does the triangles that this leaves at both ends. */
#include "unfilter.h"

#include <stdlib.h>
#include <string.h>

INLINE int paeth(int left, int up, int corner) {
    int to_left = abs(up - corner), to_up = abs(left - corner);
    int to_corner = abs(left + up - 2 * corner);
    int other = to_up <= to_corner ? up : corner, to_other = to_up <= to_corner ? to_up : to_corner;
    return to_left <= to_other ? left : other;
}

/* Pixels `from` to `to` of one row. Its filter is the byte before it. */
static void unfilter_span(uint8_t *row, const uint8_t *above, size_t step, size_t from, size_t to) {
    int filter = row[-1];
    size_t i = from * step, end = to * step;
    for (; i < step && i < end; i++) /* nothing to the left counts as zero */
        row[i] += filter == FILTER_AVERAGE ? above[i] / 2 : filter >= FILTER_UP ? above[i] : 0;
    switch (filter) {
    case FILTER_SUB:
        for (; i < end; i++) row[i] += row[i - step];
        break;
    case FILTER_UP:
        for (; i < end; i++) row[i] += above[i];
        break;
    case FILTER_AVERAGE:
        for (; i < end; i++) row[i] += (row[i - step] + above[i]) / 2;
        break;
    case FILTER_PAETH:
        for (; i < end; i++) row[i] += paeth(row[i - step], above[i], above[i - step]);
    }
}

#ifdef BUILD_AVX2
enum { LANES = 8 };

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
    __m256i sub = _mm256_cmpeq_epi32(filters, _mm256_set1_epi32(FILTER_SUB));
    __m256i up = _mm256_cmpeq_epi32(filters, _mm256_set1_epi32(FILTER_UP));
    __m256i average = _mm256_cmpeq_epi32(filters, _mm256_set1_epi32(FILTER_AVERAGE));
    __m256i all = _mm256_cmpeq_epi32(filters, _mm256_set1_epi32(FILTER_PAETH));
    return (struct lane_masks){all | sub, all | up, all, average};
}

AVX2 INLINE __m256i predict_any(struct lane_masks masks, __m256i left, __m256i up, __m256i corner) {
    __m256i mean = _mm256_sub_epi8(_mm256_avg_epu8(left, up), (left ^ up) & _mm256_set1_epi8(1));
    return paeth_lanes(left & masks.left, up & masks.up, corner & masks.corner) | (mean & masks.average);
}

AVX2 INLINE void transpose(__m256i v[LANES]) {
    __m256i pairs[LANES], quads[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32(v[i], v[i + 1]);
    }
    for (int i = 0; i < LANES; i += 4)
        for (int k = 0; k < 2; k++) {
            quads[i + 2 * k] = _mm256_unpacklo_epi64(pairs[i + k], pairs[i + k + 2]);
            quads[i + 2 * k + 1] = _mm256_unpackhi_epi64(pairs[i + k], pairs[i + k + 2]);
        }
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}

AVX2 INLINE __m256i load_pixels(const uint8_t *pixels, size_t step) {
    if (step == 4) return _mm256_loadu_si256((const __m256i *)pixels);
    __m256i order = _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4, 5, 6,
                                     -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1);
    return _mm256_shuffle_epi8(load_eight_rgb(pixels), order);
}

AVX2 INLINE void store_pixels(uint8_t *pixels, __m256i values, size_t step) {
    if (step == 4) {
        _mm256_storeu_si256((__m256i *)pixels, values);
        return;
    }
    __m256i order = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7);
    values = _mm256_permutevar8x32_epi32(drop_fourth_bytes(values), order);
    _mm_storeu_si128((__m128i *)pixels, _mm256_castsi256_si128(values));
    _mm_storel_epi64((__m128i *)(pixels + 16), _mm256_extracti128_si256(values, 1));
}

/* Four bytes even for RGB: the spare one is never stored, and the row goes on past it. */
INLINE int32_t pixel_at(const uint8_t *pixel) {
    int32_t value;
    memcpy(&value, pixel, sizeof value);
    return value;
}

/* Each row's upper neighbours are the lanes before; row 0's comes from the row above. */
AVX2 INLINE __m256i from_above(__m256i lanes, const uint8_t *above) {
    lanes = _mm256_permutevar8x32_epi32(lanes, _mm256_setr_epi32(0, 0, 1, 2, 3, 4, 5, 6));
    return _mm256_blend_epi32(lanes, _mm256_set1_epi32(pixel_at(above)), 1);
}

/* Row 0 goes from pixel LANES to `end`, and row r from LANES - r to end - r. */
AVX2 INLINE void wavefront(uint8_t *top, const uint8_t *above, size_t stride, size_t end, size_t step,
                           bool only_paeth) {
    int32_t lefts[LANES], corners[LANES], filters[LANES];
    for (int r = 0; r < LANES; r++) {
        const uint8_t *row = top + r * stride;
        lefts[r] = pixel_at(row + (LANES - 1 - r) * step);
        corners[r] = pixel_at((r ? row - stride : above) + (LANES - 1 - r) * step);
        filters[r] = row[-1];
    }
    struct lane_masks masks = masks_of(_mm256_loadu_si256((const __m256i *)filters));
    __m256i left = _mm256_loadu_si256((const __m256i *)lefts);
    __m256i corner = _mm256_loadu_si256((const __m256i *)corners);
    for (size_t x = LANES; x < end; x += LANES) {
        __m256i block[LANES];
        for (int r = 0; r < LANES; r++) block[r] = load_pixels(top + r * stride + (x - r) * step, step);
        transpose(block);
        for (int k = 0; k < LANES; k++) {
            __m256i up = from_above(left, above + (x + k) * step);
            __m256i guess =
                only_paeth ? paeth_lanes(left, up, corner) : predict_any(masks, left, up, corner);
            block[k] = left = _mm256_add_epi8(block[k], guess);
            corner = up;
        }
        transpose(block);
        for (int r = 0; r < LANES; r++) store_pixels(top + r * stride + (x - r) * step, block[r], step);
    }
}

AVX2 static void unfilter_eight_rows(uint8_t *top, const uint8_t *above, size_t stride, size_t step,
                                     size_t columns) {
    size_t end = (columns - 1) / LANES * LANES; /* short of the last pixel, for pixel_at */
    bool only_paeth = true;
    for (size_t r = 0; r < LANES; r++) {
        uint8_t *row = top + r * stride;
        unfilter_span(row, r ? row - stride : above, step, 0, LANES - r);
        only_paeth &= row[-1] == FILTER_PAETH;
    }
    if (step == 3 && only_paeth) wavefront(top, above, stride, end, 3, true);
    else if (step == 3) wavefront(top, above, stride, end, 3, false);
    else wavefront(top, above, stride, end, 4, false);
    for (size_t r = 0; r < LANES; r++) {
        uint8_t *row = top + r * stride;
        unfilter_span(row, r ? row - stride : above, step, end - r, columns);
    }
}
#endif

static void drop_alpha(uint8_t *row, size_t columns) {
    for (size_t x = 1; x < columns; x++) memmove(row + 3 * x, row + 4 * x, 4);
}

bool unfilter(struct scanlines image, size_t rows, size_t columns, bool keep_alpha, bool avx2) {
    /* All rows, so that whether a file is valid does not depend on the crop. */
    for (size_t y = 0; y < image.height; y++)
        if (image.bytes[y * image.stride] > FILTER_PAETH) return false;
    uint8_t *zeros = calloc(image.stride, 1);
    if (!zeros) return false;
    for (size_t y = 0; y < rows;) {
        uint8_t *row = image.bytes + y * image.stride + 1;
        const uint8_t *above = y ? row - image.stride : zeros;
#ifdef BUILD_AVX2
        if (avx2 && image.channels >= 3 && y + LANES <= rows && columns > 2 * LANES) {
            unfilter_eight_rows(row, above, image.stride, image.channels, columns);
            y += LANES;
            continue;
        }
#endif
        unfilter_span(row, above, image.channels, 0, columns);
        y++;
    }
    free(zeros);
    for (size_t y = 0; image.channels == 4 && !keep_alpha && y < rows; y++)
        drop_alpha(image.bytes + y * image.stride + 1, columns);
    return true;
}
