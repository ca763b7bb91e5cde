/* The inner loops of a resize, over rows of packed RGB or grey: in plain C, AVX2 and NEON. */
#pragma once

#include "taps.h"

/* `across` may write this many bytes past the end of an output row. */
#define ROW_SLACK 32

/* And read this many past the last source pixel that it needs. */
static inline size_t across_overread(const struct taps *x) { return 6 * (size_t)x->pairs + 16; }

/* Resizes two rows. The sources point at pixel x->low. */
typedef void across_kernel(const struct taps *x, const uint8_t *source0, const uint8_t *source1,
                           uint8_t *out0, uint8_t *out1);

struct row_kernels {
    across_kernel *across, *across_grey;
    /* Blend `count` rows, `stride` apart, into one of `bytes` bytes. */
    void (*down)(const struct tap_pair *weights, int count, const uint8_t *source, size_t stride,
                 uint8_t *out, size_t bytes);
    /* Split a row into planes that are `plane` elements apart. */
    void (*to_planes)(const uint8_t *row, int width, uint8_t *out, size_t plane);
    /* The same, as (level / 255 - mean) / std. Each step must round as in torchvision. */
    void (*to_floats)(const uint8_t *row, int width, float *out, size_t plane, const float *mean,
                      const float *std);
};

extern const struct row_kernels PLAIN_ROWS, AVX2_ROWS, NEON_ROWS;
