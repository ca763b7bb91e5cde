/* Affine transforms. Output pixel (x, y) comes from (m0 x + m1 y + m2, m3 x + m4 y + m5), where
   both are measured to the pixels' centres. The result is cut off, not rounded, so it takes doubles
   to get Pillow's levels. With AVX2, the channels of one pixel are the lanes of a vector. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "augment.h"
#include "taps.h"

#define CUBIC(a, b, c, d, t) \
    ((b) + (t) * ((c) - (a) + (t) * (2 * ((a) - (b)) + (c) - (d) + (t) * ((b) - (a) - (c) + (d)))))
#define CUBIC_AT(LOAD, at, step, t) \
    CUBIC(LOAD((at) - (step)), LOAD(at), LOAD((at) + (step)), LOAD((at) + 2 * (step)), t)
#define LINEAR(a, b, t) ((a) + ((b) - (a)) * (t))

enum { MARGIN = 2 };

/* A copy with four bytes for each pixel, whose edges are repeated MARGIN times. */
INLINE uint32_t *padded_copy(const struct image *in) {
    size_t width = in->width, stride = width + 2 * MARGIN;
    uint32_t *copy = malloc(stride * (in->height + 2 * MARGIN) * sizeof *copy);
    for (size_t y = 0; copy && y < in->height + 2 * MARGIN; y++) {
        size_t from = y < MARGIN ? 0 : y - MARGIN < in->height ? y - MARGIN : in->height - 1;
        const uint8_t *restrict row = in->bytes + from * row_bytes(in);
        uint8_t *restrict wide = (uint8_t *)(copy + y * stride + MARGIN);
        for (size_t x = 0; in->channels == 1 && x < width; x++) memset(wide + 4 * x, row[x], 4);
        for (size_t x = 0; in->channels == 3 && x < width; x++)
            for (int i = 0; i < 4; i++) wide[4 * x + i] = i < 3 ? row[3 * x + i] : 0;
        uint32_t *edges = copy + y * stride;
        edges[0] = edges[1] = edges[MARGIN];
        edges[stride - 1] = edges[stride - 2] = edges[stride - 1 - MARGIN];
    }
    return copy;
}

/* Defines a function that gives one output value from the pixels around `at`, as one double or as
   a vector. A fraction of zero leaves one term, which makes shears and shifts twice as quick. */
#define DEFINE_INTERPOLATION(name, type, LOAD)                                                     \
    INLINE type name(const uint8_t *at, ptrdiff_t stride, double dx, double dy, int filter) {      \
        if (filter == BILINEAR) {                                                                  \
            type upper = LINEAR(LOAD(at), LOAD(at + 4), dx);                                       \
            if (dy == 0) return upper;                                                             \
            return LINEAR(upper, LINEAR(LOAD(at + stride), LOAD(at + stride + 4), dx), dy);        \
        }                                                                                          \
        if (dy == 0) return CUBIC_AT(LOAD, at, 4, dx);                                             \
        if (dx == 0) return CUBIC_AT(LOAD, at, stride, dy);                                        \
        type a = CUBIC_AT(LOAD, at - stride, 4, dx), b = CUBIC_AT(LOAD, at, 4, dx);                \
        type c = CUBIC_AT(LOAD, at + stride, 4, dx), d = CUBIC_AT(LOAD, at + 2 * stride, 4, dx);   \
        return CUBIC(a, b, c, d, dy);                                                              \
    }

typedef void pixel_writer(uint8_t *result, size_t channels, const uint8_t *at, ptrdiff_t stride, double dx,
                          double dy, int filter);

INLINE bool interpolate(struct image in, struct image out, const double *m, int filter, pixel_writer *write) {
    uint8_t *copy = (uint8_t *)padded_copy(&in), *result = out.bytes;
    if (!copy) return false;
    const ptrdiff_t stride = 4 * (in.width + 2 * MARGIN);
    const double width = in.width, height = in.height, m0 = m[0], m2 = m[2], m3 = m[3], m5 = m[5];
    for (size_t row = 0; row < out.height; row++) {
        double x_of_row = m[1] * (row + 0.5), y_of_row = m[4] * (row + 0.5), centre = 0.5;
        for (size_t column = 0; column < out.width; column++, centre++, result += out.channels) {
            double x = m0 * centre + x_of_row + m2, y = m3 * centre + y_of_row + m5;
            if (!(x >= 0 && x < width && y >= 0 && y < height)) continue;
            x -= 0.5, y -= 0.5;
            int left = x < 0 ? -1 : (int)x, top = y < 0 ? -1 : (int)y;
            const uint8_t *at = copy + (top + MARGIN) * stride + 4 * (left + MARGIN);
            write(result, out.channels, at, stride, x - left, y - top, filter);
        }
    }
    free(copy);
    return true;
}

#define LOAD_LEVEL(at) ((int)*(at))
DEFINE_INTERPOLATION(one_channel, double, LOAD_LEVEL)

INLINE void write_plain(uint8_t *result, size_t channels, const uint8_t *at, ptrdiff_t stride, double dx,
                        double dy, int filter) {
    for (size_t i = 0; i < channels; i++) result[i] = clamp_level((int32_t)one_channel(at + i, stride, dx, dy, filter));
}

#ifdef BUILD_AVX2
#define LOAD_PIXEL(at) _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(*(const int32_t *)(at))))
AVX2 DEFINE_INTERPOLATION(all_channels, __m256d, LOAD_PIXEL)

AVX2 INLINE void write_avx2(uint8_t *result, size_t channels, const uint8_t *at, ptrdiff_t stride, double dx,
                            double dy, int filter) {
    __m128i whole = _mm256_cvttpd_epi32(all_channels(at, stride, dx, dy, filter));
    __m128i words = _mm_packs_epi32(whole, whole);
    uint32_t levels = _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
    result[0] = levels;
    if (channels == 3) result[1] = levels >> 8, result[2] = levels >> 16;
}

AVX2 static bool interpolate_avx2(const struct image *in, const struct image *out, const double *m, int filter) {
    if (filter == BILINEAR) return interpolate(*in, *out, m, BILINEAR, write_avx2);
    return interpolate(*in, *out, m, BICUBIC, write_avx2);
}
#endif

INLINE void pick(const struct image *in, size_t x, size_t y, uint8_t *result, size_t channels) {
    if (x < in->width && y < in->height) memcpy(result, in->bytes + (y * in->width + x) * channels, channels);
}

INLINE int64_t to_fixed(double value) { return (int64_t)floor(value * 65536 + 0.5); }

/* Pillow steps through the source by sums, which decide ties: of doubles if nothing is turned or
   sheared, and otherwise with 16 binary places. */
INLINE void pick_nearest(struct image in, struct image out, const double *m, size_t channels) {
    uint8_t *result = out.bytes;
    if (m[1] == 0 && m[3] == 0) {
        double y = m[5] + m[4] * 0.5, step = m[0];
        for (size_t row = 0; row < out.height; row++, y += m[4]) {
            double x = m[2] + step * 0.5;
            for (size_t column = 0; column < out.width; column++, x += step, result += channels)
                if (x >= 0 && y >= 0) pick(&in, (int64_t)x, (int64_t)y, result, channels);
        }
        return;
    }
    int64_t x_step = to_fixed(m[0]), y_step = to_fixed(m[3]);
    for (size_t row = 0; row < out.height; row++) {
        int64_t x = to_fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + (int64_t)row * to_fixed(m[1]);
        int64_t y = to_fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + (int64_t)row * to_fixed(m[4]);
        for (size_t column = 0; column < out.width; column++, x += x_step, y += y_step, result += channels)
            pick(&in, x >> 16, y >> 16, result, channels);
    }
}

bool affine(bool simd, const struct image *in, const struct image *out, const double *matrix, int filter) {
    if (filter == NEAREST) {
        if (in->channels == 3) pick_nearest(*in, *out, matrix, 3);
        else pick_nearest(*in, *out, matrix, 1);
        return true;
    }
#ifdef BUILD_AVX2
    if (simd) return interpolate_avx2(in, out, matrix, filter);
#endif
    (void)simd;
    return interpolate(*in, *out, matrix, filter, write_plain);
}
