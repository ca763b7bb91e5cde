#include "adler32.h"

enum { BLOCK = 1024, MODULUS = 65521 }; /* the sums of a column of a block fit 16 bits */

struct sums {
    uint32_t total, weighted; /* a byte's weight is its distance from the end of the block */
};

/* It adds by columns in 16 bits, which compilers vectorise. */
static struct sums sums_of_block(const uint8_t *bytes) {
    enum { COLUMNS = 64 };
    int16_t columns[COLUMNS] = {0}, earlier[COLUMNS] = {0};
    for (int row = 0; row < BLOCK / COLUMNS; row++, bytes += COLUMNS)
        for (int n = 0; n < COLUMNS; n++) earlier[n] += columns[n], columns[n] += bytes[n];
    struct sums sums = {0};
    for (int n = 0; n < COLUMNS; n++) {
        sums.total += columns[n];
        sums.weighted += COLUMNS * earlier[n] + (int16_t)(COLUMNS - n) * columns[n];
    }
    return sums;
}

#ifdef BUILD_AVX2
AVX2 static struct sums sums_of_block_avx2(const uint8_t *bytes) {
    const __m256i weights = _mm256_set_epi8(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18,
                                            19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32);
    const __m256i zero = _mm256_setzero_si256(), ones = _mm256_set1_epi16(1);
    __m256i total = zero, earlier = zero, weighted = zero;
    for (int at = 0; at < BLOCK; at += 32) {
        __m256i row = _mm256_loadu_si256((const __m256i *)(bytes + at));
        earlier = _mm256_add_epi32(earlier, total);
        total = _mm256_add_epi32(total, _mm256_sad_epu8(row, zero));
        weighted = _mm256_add_epi32(weighted, _mm256_madd_epi16(_mm256_maddubs_epi16(row, weights), ones));
    }
    __m256i both = _mm256_hadd_epi32(total, _mm256_add_epi32(weighted, _mm256_slli_epi32(earlier, 5)));
    both = _mm256_hadd_epi32(both, both);
    __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    return (struct sums){_mm_extract_epi32(sums, 0), _mm_extract_epi32(sums, 1)};
}
#endif

uint32_t update_adler32(uint32_t checksum, const uint8_t *bytes, size_t size, enum simd simd) {
    struct sums (*sums_of)(const uint8_t *) = sums_of_block;
#ifdef BUILD_AVX2
    if (simd) sums_of = sums_of_block_avx2;
#endif
    uint32_t low = checksum & 0xFFFF, high = checksum >> 16;
    for (; size >= BLOCK; size -= BLOCK, bytes += BLOCK) {
        struct sums sums = sums_of(bytes);
        high = (high + BLOCK * low + sums.weighted) % MODULUS;
        low = (low + sums.total) % MODULUS;
    }
    while (size--) high += low += *bytes++;
    return high % MODULUS << 16 | low % MODULUS;
}
