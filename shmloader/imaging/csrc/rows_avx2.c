#include "rows.h"

#ifdef BUILD_AVX2
#include <string.h>

/* Sums of levels times the two parts of their weights, in eight 32-bit lanes. */
struct sums {
    __m256i high, low;
};

AVX2 INLINE struct sums start_sums(void) {
    return (struct sums){_mm256_setzero_si256(), _mm256_set1_epi32(1 << (WEIGHT_BITS - 1))};
}

AVX2 INLINE __m256i both_taps(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

/* Each lane of `levels` holds the two taps' 16-bit levels. */
AVX2 INLINE void add_pair(struct sums *sums, __m256i levels, const struct tap_pair *pair) {
    sums->high = _mm256_add_epi32(sums->high, _mm256_madd_epi16(levels, both_taps(pair->high)));
    sums->low = _mm256_add_epi32(sums->low, _mm256_madd_epi16(levels, both_taps(pair->low)));
}

AVX2 INLINE __m256i finish(struct sums sums) {
    __m256i total = _mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low);
    return _mm256_srai_epi32(total, WEIGHT_BITS);
}

/* Of the two RGB pixels from byte `at` of each half: R R G G B B 0 0, as 16-bit lanes. */
AVX2 INLINE __m256i pair_up(__m256i pixels, int at) {
    __m128i order = _mm_setr_epi8(at, -1, at + 3, -1, at + 1, -1, at + 4, -1, at + 2, -1, at + 5,
                                  -1, -1, -1, -1, -1);
    return _mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(order));
}

/* One output pixel of two rows, a row in each half. */
AVX2 INLINE __m256i across_pixel(const uint8_t *source0, const uint8_t *source1,
                                 const struct tap_pair *weights, int pairs) {
    struct sums sums = start_sums();
    for (int pair = 0; pair < pairs; pair += 2) {
        __m256i pixels = load_halves(source0 + 6 * (size_t)pair, source1 + 6 * (size_t)pair);
        add_pair(&sums, pair_up(pixels, 0), weights + pair);
        if (pair + 1 < pairs) add_pair(&sums, pair_up(pixels, 6), weights + pair + 1);
    }
    return finish(sums);
}

AVX2 INLINE void across_with(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                             uint8_t *out0, uint8_t *out1, int pairs) {
    const struct tap_pair *weights = x->weights;
    const int *first = x->first, size = x->size, low = x->low;
    for (int i = 0; i < size; i += 4, out0 += 12, out1 += 12) {
        __m256i pixels[4];
        for (int k = 0; k < 4; k++, weights += pairs) {
            size_t at = 3 * (size_t)(first[i + k] - low);
            pixels[k] = across_pixel(source0 + at, source1 + at, weights, pairs);
        }
        __m256i rgb = drop_fourth_bytes(clamp_to_bytes(pixels[0], pixels[1], pixels[2], pixels[3]));
        _mm_storeu_si128((__m128i *)out0, _mm256_castsi256_si128(rgb));
        _mm_storeu_si128((__m128i *)out1, _mm256_extracti128_si256(rgb, 1));
    }
}

AVX2 static void across(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                        uint8_t *out0, uint8_t *out1) {
    switch (x->pairs) { /* constants, so that the usual cases are unrolled */
    case 1: across_with(x, source0, source1, out0, out1, 1); break;
    case 2: across_with(x, source0, source1, out0, out1, 2); break;
    case 3: across_with(x, source0, source1, out0, out1, 3); break;
    case 4: across_with(x, source0, source1, out0, out1, 4); break;
    case 5: across_with(x, source0, source1, out0, out1, 5); break;
    case 6: across_with(x, source0, source1, out0, out1, 6); break;
    default: across_with(x, source0, source1, out0, out1, x->pairs);
    }
}

/* One grey output pixel of two rows, a row in each half, as four lanes that are to be added. */
AVX2 INLINE __m256i across_grey_pixel(const uint8_t *source0, const uint8_t *source1,
                                      const struct tap_pair *weights, int pairs) {
    const __m256i twice = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 1, -1, 0, -1, 1, -1, 2, -1, 3, -1, 2, -1, 3, -1));
    __m256i sums = _mm256_setzero_si256(); /* high, low, high, low: the order of the weights */
    for (int pair = 0; pair < pairs; pair += 2) {
        const __m128i *at = (const __m128i *)(weights + pair);
        __m128i both = pair + 1 < pairs ? _mm_loadu_si128(at) : _mm_loadl_epi64(at);
        __m256i pixels = load_halves(source0 + 2 * (size_t)pair, source1 + 2 * (size_t)pair);
        __m256i levels = _mm256_shuffle_epi8(pixels, twice);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(levels, _mm256_broadcastsi128_si256(both)));
    }
    return _mm256_sllv_epi32(sums, _mm256_set1_epi64x(LOW_BITS));
}

AVX2 static void across_grey(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                             uint8_t *out0, uint8_t *out1) {
    const struct tap_pair *weights = x->weights;
    const int *first = x->first, size = x->size, low = x->low, pairs = x->pairs;
    if (x->picks) { /* as for a mask */
        for (int i = 0; i < size; i++)
            out0[i] = source0[first[i] - low], out1[i] = source1[first[i] - low];
        return;
    }
    for (int i = 0; i < size; i += 4) {
        __m256i parts[4];
        for (int k = 0; k < 4; k++, weights += pairs)
            parts[k] = across_grey_pixel(source0 + first[i + k] - low, source1 + first[i + k] - low,
                                         weights, pairs);
        __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32(parts[0], parts[1]),
                                         _mm256_hadd_epi32(parts[2], parts[3]));
        sums = _mm256_srai_epi32(_mm256_add_epi32(sums, start_sums().low), WEIGHT_BITS);
        __m256i levels = clamp_to_bytes(sums, sums, sums, sums);
        int32_t upper = _mm256_extract_epi32(levels, 0), lower = _mm256_extract_epi32(levels, 4);
        memcpy(out0 + i, &upper, 4);
        memcpy(out1 + i, &lower, 4);
    }
}

AVX2 INLINE void down_with(const struct tap_pair *restrict weights, int count, const uint8_t *source,
                           size_t stride, uint8_t *restrict out, size_t bytes) {
    const __m256i zero = _mm256_setzero_si256();
    for (size_t at = 0; at < bytes; at += 32) {
        if (at + 32 > bytes) at = bytes - 32; /* the last block overlaps the one before */
        struct sums a = start_sums(), b = a, c = a, d = a;
        for (int tap = 0; tap < count; tap += 2) {
            const uint8_t *row = source + tap * stride + at;
            __m256i upper = _mm256_loadu_si256((const __m256i *)row);
            __m256i lower = _mm256_loadu_si256((const __m256i *)(tap + 1 < count ? row + stride : row));
            __m256i left = _mm256_unpacklo_epi8(upper, lower);
            __m256i right = _mm256_unpackhi_epi8(upper, lower);
            const struct tap_pair *pair = weights + tap / 2;
            add_pair(&a, _mm256_unpacklo_epi8(left, zero), pair);
            add_pair(&b, _mm256_unpackhi_epi8(left, zero), pair);
            add_pair(&c, _mm256_unpacklo_epi8(right, zero), pair);
            add_pair(&d, _mm256_unpackhi_epi8(right, zero), pair);
        }
        __m256i levels = clamp_to_bytes(finish(a), finish(b), finish(c), finish(d));
        _mm256_storeu_si256((__m256i *)(out + at), levels);
    }
}

AVX2 static void down(const struct tap_pair *weights, int count, const uint8_t *source,
                      size_t stride, uint8_t *out, size_t bytes) {
    if (bytes < 32) PLAIN_ROWS.down(weights, count, source, stride, out, bytes);
    else if (count == 2) down_with(weights, 2, source, stride, out, bytes);
    else if (count == 3) down_with(weights, 3, source, stride, out, bytes);
    else if (count == 4) down_with(weights, 4, source, stride, out, bytes);
    else down_with(weights, count, source, stride, out, bytes);
}

/* One channel of the pixels from load_eight_rgb, as 32-bit lanes. */
AVX2 INLINE __m256i channel_of(__m256i pixels, int channel) {
    __m256i bytes = _mm256_add_epi32(_mm256_setr_epi32(0, 3, 6, 9, 4, 7, 10, 13),
                                     _mm256_set1_epi32(channel - 256)); /* upper bytes: 0xFF */
    return _mm256_shuffle_epi8(pixels, bytes);
}

AVX2 static void to_planes(const uint8_t *row, int width, uint8_t *out, size_t plane) {
    int i = 0;
    for (; i + 8 <= width; i += 8, row += 24) {
        __m256i pixels = load_eight_rgb(row), blue = channel_of(pixels, 2);
        __m256i packed = clamp_to_bytes(channel_of(pixels, 0), channel_of(pixels, 1), blue, blue);
        uint64_t channels[4];
        packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)channels, packed);
        for (int channel = 0; channel < 3; channel++)
            memcpy(out + channel * plane + i, channels + channel, 8);
    }
    PLAIN_ROWS.to_planes(row, width - i, out + i, plane);
}

/* Exactly level / 255 for all 256 levels. The first product is exact, and the second is small. */
AVX2 INLINE __m256 to_unit(__m256i levels) {
    const double most = 257.0 / 65536, rest = 1.0 / 255 - most;
    __m256 floats = _mm256_cvtepi32_ps(levels);
    return floats * _mm256_set1_ps(most) + floats * _mm256_set1_ps(rest);
}

AVX2 static void to_floats(const uint8_t *row, int width, float *out, size_t plane,
                           const float *mean, const float *std) {
    int whole = width / 8 * 8;
    __m256 shift[3], spread[3];
    for (int channel = 0; channel < 3; channel++)
        shift[channel] = _mm256_set1_ps(mean[channel]), spread[channel] = _mm256_set1_ps(std[channel]);
    for (size_t i = 0; i < (size_t)whole; i += 8) {
        __m256i pixels = load_eight_rgb(row + 3 * i);
        for (int channel = 0; channel < 3; channel++) {
            __m256 unit = to_unit(channel_of(pixels, channel));
            _mm256_storeu_ps(out + channel * plane + i, (unit - shift[channel]) / spread[channel]);
        }
    }
    if (whole < width)
        PLAIN_ROWS.to_floats(row + 3 * (size_t)whole, width - whole, out + whole, plane, mean, std);
}

const struct row_kernels AVX2_ROWS = {across, across_grey, down, to_planes, to_floats};
#endif
