/* Which source pixels make each output pixel along one axis, and with which weights. */
#pragma once

#include "simd.h"

/* Pillow's numbers for its filters, and then plan.TorchFilter. */
enum filter { NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING, TORCH_LANCZOS, TORCH_BILINEAR, TORCH_BICUBIC, FILTERS };

/* Pillow's filter with the same curve. */
static inline enum filter curve_of(enum filter filter) { return filter > HAMMING ? filter - HAMMING : filter; }

/* The fields of plan.Axis. */
struct axis {
    int start, length, flip_before, scaled, offset, size, flip_after;
};

/* Weights are Pillow's 22-bit fixed point, which is what makes the pixels equal to Pillow's.
   For 16-bit multiplies each is split as high * 2^LOW_BITS + low, with nothing lost. */
#define WEIGHT_BITS 22
#define LOW_BITS 11

struct tap_pair {
    int16_t high[2], low[2];
};

struct taps {
    int size;      /* output pixels; the arrays have spare entries up to a multiple of 4 */
    int pairs;     /* per output pixel; the unused taps weigh zero */
    int *first;    /* source position of each output pixel's first tap */
    int *count;    /* its taps in use */
    struct tap_pair *weights;
    int low, high; /* the span of the source that is used */
    bool picks;    /* each output pixel is one source pixel */
    bool copies;   /* output pixel i is source pixel low + i */
};

static inline int32_t tap_weight(const struct tap_pair *pairs, int tap) {
    return pairs[tap / 2].high[tap % 2] * (1 << LOW_BITS) + pairs[tap / 2].low[tap % 2];
}

/* False if memory ran out. Call free_taps either way. */
bool make_taps(struct taps *taps, const struct axis *axis, enum filter filter);
void free_taps(struct taps *taps);
