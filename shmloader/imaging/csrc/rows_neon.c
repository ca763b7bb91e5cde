#include "rows.h"

#ifdef BUILD_NEON
/* Sums of levels times the two parts of their weights, in four 32-bit lanes. */
struct sums {
    int32x4_t high, low;
};

INLINE struct sums start_sums(void) {
    return (struct sums){vdupq_n_s32(0), vdupq_n_s32(1 << (WEIGHT_BITS - 1))};
}

/* The lanes are the high parts of the two weights, and then their low parts. */
INLINE int16x4_t load_pair(const struct tap_pair *pair) { return vld1_s16((const int16_t *)pair); }

INLINE void add_pair(struct sums *sums, int16x4_t first, int16x4_t second, int16x4_t pair) {
    sums->high = vmlal_lane_s16(vmlal_lane_s16(sums->high, first, pair, 0), second, pair, 1);
    sums->low = vmlal_lane_s16(vmlal_lane_s16(sums->low, first, pair, 2), second, pair, 3);
}

/* A narrowing shift takes off at most 16 bits. `to_levels` takes off the rest. Both saturate. */
INLINE uint16x4_t finish(struct sums sums) {
    return vqshrun_n_s32(vaddq_s32(vshlq_n_s32(sums.high, LOW_BITS), sums.low), 16);
}

INLINE uint8x8_t to_levels(uint16x4_t a, uint16x4_t b) {
    return vqshrn_n_u16(vcombine_u16(a, b), WEIGHT_BITS - 16);
}

/* The eight bytes at `source` in another order, as 16-bit lanes. Index -1 gives zero. */
INLINE int16x8_t load_levels(const uint8_t *source, const int8_t order[16]) {
    uint8x16_t bytes = vcombine_u8(vld1_u8(source), vdup_n_u8(0));
    return vreinterpretq_s16_u8(vqtbl1q_u8(bytes, vreinterpretq_u8_s8(vld1q_s8(order))));
}

/* One output pixel, as the lanes R, G, B and one that is not used. */
INLINE uint16x4_t across_pixel(const uint8_t *source, const struct tap_pair *weights, int pairs) {
    static const int8_t TWO_PIXELS[16] = {0, -1, 1, -1, 2, -1, -1, -1, 3, -1, 4, -1, 5, -1, -1, -1};
    struct sums sums = start_sums();
    for (int pair = 0; pair < pairs; pair++, source += 6) {
        int16x8_t levels = load_levels(source, TWO_PIXELS);
        add_pair(&sums, vget_low_s16(levels), vget_high_s16(levels), load_pair(weights + pair));
    }
    return finish(sums);
}

INLINE void across_with(const struct taps *x, const uint8_t *source, uint8_t *out, int pairs) {
    static const uint8_t ONLY_RGB[16] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
    const struct tap_pair *weights = x->weights;
    const int *first = x->first, size = x->size, low = x->low;
    for (int i = 0; i < size; i += 4, out += 12) {
        uint16x4_t pixels[4];
        for (int k = 0; k < 4; k++, weights += pairs)
            pixels[k] = across_pixel(source + 3 * (size_t)(first[i + k] - low), weights, pairs);
        uint8x16_t rgbx = vcombine_u8(to_levels(pixels[0], pixels[1]), to_levels(pixels[2], pixels[3]));
        vst1q_u8(out, vqtbl1q_u8(rgbx, vld1q_u8(ONLY_RGB)));
    }
}

static void across_one(const struct taps *x, const uint8_t *source, uint8_t *out) {
    switch (x->pairs) { /* constants, so that the usual cases are unrolled */
    case 1: across_with(x, source, out, 1); break;
    case 2: across_with(x, source, out, 2); break;
    case 3: across_with(x, source, out, 3); break;
    case 4: across_with(x, source, out, 4); break;
    default: across_with(x, source, out, x->pairs);
    }
}

static void across(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                   uint8_t *out0, uint8_t *out1) {
    across_one(x, source0, out0);
    across_one(x, source1, out1);
}

/* One grey output pixel, as two lanes of its high sum and two of its low sum. */
INLINE int32x4_t across_grey_pixel(const uint8_t *source, const struct tap_pair *weights, int pairs) {
    static const int8_t TWICE[16] = {0, -1, 1, -1, 0, -1, 1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
    int32x4_t sums = vdupq_n_s32(0);
    for (int pair = 0; pair < pairs; pair++, source += 2)
        sums = vmlal_s16(sums, vget_low_s16(load_levels(source, TWICE)), load_pair(weights + pair));
    return sums;
}

static void across_grey_one(const struct taps *x, const uint8_t *source, uint8_t *out) {
    const struct tap_pair *weights = x->weights;
    const int *first = x->first, size = x->size, low = x->low, pairs = x->pairs;
    if (x->picks) { /* as for a mask */
        for (int i = 0; i < size; i++) out[i] = source[first[i] - low];
        return;
    }
    for (int i = 0; i < size; i += 4) {
        int32x4_t parts[4];
        for (int k = 0; k < 4; k++, weights += pairs)
            parts[k] = across_grey_pixel(source + (first[i + k] - low), weights, pairs);
        int32x4x2_t both = vuzpq_s32(vpaddq_s32(parts[0], parts[1]), vpaddq_s32(parts[2], parts[3]));
        uint16x4_t four = finish((struct sums){both.val[0], vaddq_s32(both.val[1], start_sums().low)});
        vst1_u8(out + i, to_levels(four, four));
    }
}

static void across_grey(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                        uint8_t *out0, uint8_t *out1) {
    across_grey_one(x, source0, out0);
    across_grey_one(x, source1, out1);
}

/* Eight bytes from each of two rows go to two sets of sums. */
INLINE void add_rows(struct sums *left, struct sums *right, uint8x8_t upper, uint8x8_t lower, int16x4_t pair) {
    int16x8_t first = vreinterpretq_s16_u16(vmovl_u8(upper)), second = vreinterpretq_s16_u16(vmovl_u8(lower));
    add_pair(left, vget_low_s16(first), vget_low_s16(second), pair);
    add_pair(right, vget_high_s16(first), vget_high_s16(second), pair);
}

static void down(const struct tap_pair *weights, int count, const uint8_t *source, size_t stride,
                 uint8_t *out, size_t bytes) {
    if (bytes < 16) {
        PLAIN_ROWS.down(weights, count, source, stride, out, bytes);
        return;
    }
    for (size_t at = 0; at < bytes; at += 16) {
        if (at + 16 > bytes) at = bytes - 16; /* the last block overlaps the one before */
        struct sums a = start_sums(), b = a, c = a, d = a;
        for (int tap = 0; tap < count; tap += 2) {
            const uint8_t *row = source + tap * stride + at;
            uint8x16_t upper = vld1q_u8(row), lower = vld1q_u8(tap + 1 < count ? row + stride : row);
            int16x4_t pair = load_pair(weights + tap / 2);
            add_rows(&a, &b, vget_low_u8(upper), vget_low_u8(lower), pair);
            add_rows(&c, &d, vget_high_u8(upper), vget_high_u8(lower), pair);
        }
        vst1q_u8(out + at, vcombine_u8(to_levels(finish(a), finish(b)), to_levels(finish(c), finish(d))));
    }
}

static void to_planes(const uint8_t *row, int width, uint8_t *out, size_t plane) {
    int i = 0;
    for (; i + 16 <= width; i += 16, row += 48) {
        uint8x16x3_t pixels = vld3q_u8(row);
        for (int channel = 0; channel < 3; channel++) vst1q_u8(out + channel * plane + i, pixels.val[channel]);
    }
    PLAIN_ROWS.to_planes(row, width - i, out + i, plane);
}

/* `unit` is exactly level / 255 for all 256 levels. The first product is exact, and the second is small. */
INLINE float32x4_t normalise(uint16x4_t levels, float mean, float std) {
    const double most = 257.0 / 65536, rest = 1.0 / 255 - most;
    float32x4_t floats = vcvtq_f32_u32(vmovl_u16(levels));
    float32x4_t unit = vaddq_f32(vmulq_n_f32(floats, most), vmulq_n_f32(floats, rest));
    return vdivq_f32(vsubq_f32(unit, vdupq_n_f32(mean)), vdupq_n_f32(std));
}

static void to_floats(const uint8_t *row, int width, float *restrict out, size_t plane,
                      const float *mean, const float *std) {
    int i = 0;
    for (; i + 8 <= width; i += 8, row += 24) {
        uint8x8x3_t pixels = vld3_u8(row);
        for (int channel = 0; channel < 3; channel++) {
            uint16x8_t levels = vmovl_u8(pixels.val[channel]);
            float *floats = out + channel * plane + i;
            vst1q_f32(floats, normalise(vget_low_u16(levels), mean[channel], std[channel]));
            vst1q_f32(floats + 4, normalise(vget_high_u16(levels), mean[channel], std[channel]));
        }
    }
    PLAIN_ROWS.to_floats(row, width - i, out + i, plane, mean, std);
}

const struct row_kernels NEON_ROWS = {across, across_grey, down, to_planes, to_floats};
#endif
