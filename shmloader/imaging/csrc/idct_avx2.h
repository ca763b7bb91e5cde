/* The inverse DCT of one block, with the results of libjpeg's accurate integer method. */
#pragma once

#include "simd.h"

/* Two 16-bit numbers in each lane. */
AVX2 INLINE __m256i both(int16_t low, int16_t high) {
    return _mm256_set1_epi32((int32_t)((uint32_t)(uint16_t)high << 16 | (uint16_t)low));
}

AVX2 INLINE __m256i weigh(__m256i pairs, int16_t low, int16_t high) {
    return _mm256_madd_epi16(pairs, both(low, high));
}

/* Where the transform wants the coefficient in a row and a column. Both are in the order
   0 4 2 6 1 3 5 7, and each pair of rows is interleaved. */
static inline int idct_place(int row, int column) {
    static const uint8_t RANK[8] = {0, 4, 2, 5, 1, 6, 3, 7};
    return RANK[row] / 2 * 16 + RANK[column] * 2 + RANK[row] % 2;
}

/* Eight one-dimensional transforms, one in each lane. libjpeg rounds only at the end of a pass, so
   its butterflies equal this matrix of cosines times 2^13. No sum can overflow. */
AVX2 INLINE void idct_pass(const __m256i pairs[4], int32_t bias, int shift, __m256i out[8]) {
    static const int16_t ODD[4][4] = {
        {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436},
        {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363},
    };
    __m256i rounding = _mm256_set1_epi32(bias + (1 << (shift - 1)));
    __m256i sum = _mm256_add_epi32(weigh(pairs[0], 8192, 8192), rounding);
    __m256i difference = _mm256_add_epi32(weigh(pairs[0], 8192, -8192), rounding);
    __m256i outer = weigh(pairs[1], 10703, 4433), inner = weigh(pairs[1], 4433, -10704);
    __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                       _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
    for (int n = 0; n < 4; n++) {
        __m256i odd = _mm256_add_epi32(weigh(pairs[2], ODD[n][0], ODD[n][1]), weigh(pairs[3], ODD[n][2], ODD[n][3]));
        out[n] = _mm256_srai_epi32(_mm256_add_epi32(even[n], odd), shift);
        out[7 - n] = _mm256_srai_epi32(_mm256_sub_epi32(even[n], odd), shift);
    }
}

/* Four rows of eight levels. Each half of `rows` has two of them. */
AVX2 INLINE void store_rows(__m256i rows, uint8_t *out, size_t stride) {
    __m128i halves[2] = {_mm256_castsi256_si128(rows), _mm256_extracti128_si256(rows, 1)};
    for (int n = 0; n < 2; n++, out += 4 * stride) {
        _mm_storel_epi64((__m128i *)out, halves[n]);
        _mm_storeh_pi((__m64 *)(out + stride), _mm_castsi128_ps(halves[n]));
    }
}

/* Writes 8 x 8 levels, and zeroes the block. Returns the magnitudes between the passes. */
AVX2 INLINE __m256i idct(int16_t *block, const int16_t *quantisers, uint8_t *out, size_t stride) {
    __m256i pairs[4], lines[8], packed[4], magnitudes = _mm256_setzero_si256();
    for (int n = 0; n < 4; n++)
        pairs[n] = _mm256_mullo_epi16(_mm256_loadu_si256((const __m256i *)block + n),
                                      _mm256_loadu_si256((const __m256i *)quantisers + n));
    for (int n = 0; n < 4; n++) _mm256_storeu_si256((__m256i *)block + n, _mm256_setzero_si256());
    idct_pass(pairs, 0, 11, lines);
    for (int n = 0; n < 4; n++) {
        packed[n] = _mm256_packs_epi32(lines[2 * n], lines[2 * n + 1]);
        magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(packed[n]));
    }
    /* Transpose, so that a vector has one pair of columns, from every row. */
    __m256 parts[4];
    for (int n = 0; n < 4; n += 2) {
        __m256 upper = _mm256_castsi256_ps(packed[n]), lower = _mm256_castsi256_ps(packed[n + 1]);
        parts[n] = _mm256_shuffle_ps(upper, lower, 0x88), parts[n + 1] = _mm256_shuffle_ps(upper, lower, 0xDD);
    }
    for (int n = 0; n < 2; n++) {
        pairs[n] = _mm256_castps_si256(_mm256_permute2f128_ps(parts[n], parts[n + 2], 0x20));
        pairs[n + 2] = _mm256_castps_si256(_mm256_permute2f128_ps(parts[n], parts[n + 2], 0x31));
    }
    idct_pass(pairs, 128 << 18, 18, lines);
    __m256i by_row = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    __m256i left = _mm256_shuffle_epi8(clamp_to_bytes(lines[0], lines[1], lines[2], lines[3]), by_row);
    __m256i right = _mm256_shuffle_epi8(clamp_to_bytes(lines[4], lines[5], lines[6], lines[7]), by_row);
    store_rows(_mm256_unpacklo_epi32(left, right), out, stride);
    store_rows(_mm256_unpackhi_epi32(left, right), out + 2 * stride, stride);
    return magnitudes;
}

/* libjpeg adds pairs of numbers in 16 bits, which overflows from 2^14. An encoder gives about 2^12
   at most, so only damage gets there. The first pass amplifies, so this covers its input too. */
AVX2 INLINE bool idct_was_exact(__m256i magnitudes) {
    return _mm256_testz_si256(magnitudes, _mm256_set1_epi16(-(1 << 14)));
}
