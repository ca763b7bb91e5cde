#include "rows.h"

#define HALF (1 << (WEIGHT_BITS - 1))

INLINE uint8_t to_level(int32_t sum) {
    sum >>= WEIGHT_BITS;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

static void across_one(const struct taps *x, const uint8_t *source, uint8_t *out) {
    for (int i = 0; i < x->size; i++) {
        const uint8_t *pixel = source + 3 * (size_t)(x->first[i] - x->low);
        const struct tap_pair *weights = x->weights + (size_t)i * x->pairs;
        int32_t red = HALF, green = HALF, blue = HALF;
        for (int tap = 0; tap < x->count[i]; tap++, pixel += 3) {
            int32_t weight = tap_weight(weights, tap);
            red += pixel[0] * weight, green += pixel[1] * weight, blue += pixel[2] * weight;
        }
        *out++ = to_level(red), *out++ = to_level(green), *out++ = to_level(blue);
    }
}

static void across(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                   uint8_t *out0, uint8_t *out1) {
    across_one(x, source0, out0);
    across_one(x, source1, out1);
}

static void across_grey(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                        uint8_t *out0, uint8_t *out1) {
    for (int i = 0; i < x->size; i++) {
        const struct tap_pair *weights = x->weights + (size_t)i * x->pairs;
        int32_t upper = HALF, lower = HALF;
        for (int tap = 0, at = x->first[i] - x->low; tap < x->count[i]; tap++, at++) {
            int32_t weight = tap_weight(weights, tap);
            upper += source0[at] * weight, lower += source1[at] * weight;
        }
        out0[i] = to_level(upper), out1[i] = to_level(lower);
    }
}

static void down(const struct tap_pair *weights, int count, const uint8_t *source, size_t stride,
                 uint8_t *out, size_t bytes) {
    enum { BLOCK = 256 }; /* sums in a small array, which compilers vectorise */
    for (size_t start = 0; start < bytes; start += BLOCK) {
        size_t length = bytes - start < BLOCK ? bytes - start : BLOCK;
        int32_t sums[BLOCK];
        for (size_t i = 0; i < length; i++) sums[i] = HALF;
        for (int tap = 0; tap < count; tap++) {
            const uint8_t *row = source + tap * stride + start;
            int32_t weight = tap_weight(weights, tap);
            for (size_t i = 0; i < length; i++) sums[i] += row[i] * weight;
        }
        for (size_t i = 0; i < length; i++) out[start + i] = to_level(sums[i]);
    }
}

static void to_planes(const uint8_t *row, int width, uint8_t *out, size_t plane) {
    for (int channel = 0; channel < 3; channel++, out += plane)
        for (size_t i = 0; i < (size_t)width; i++) out[i] = row[3 * i + channel];
}

static void to_floats(const uint8_t *row, int width, float *restrict out, size_t plane,
                      const float *mean, const float *std) {
    for (int channel = 0; channel < 3; channel++, out += plane)
        for (size_t i = 0; i < (size_t)width; i++)
            out[i] = (row[3 * i + channel] / 255.0f - mean[channel]) / std[channel];
}

const struct row_kernels PLAIN_ROWS = {across, across_grey, down, to_planes, to_floats};
