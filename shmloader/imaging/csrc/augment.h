/* The kernels for augmentation. Each gives the bytes that Pillow's operation of that name gives, so
   no floating-point step may be regrouped. `out` never overlaps an input. */
#pragma once

#include "simd.h"

/* Packed rows of 1 or 3 channels. */
struct image {
    uint8_t *bytes;
    size_t height, width, channels;
};

INLINE size_t area_of(const struct image *image) { return image->height * image->width; }
INLINE size_t row_bytes(const struct image *image) { return image->width * image->channels; }
INLINE int32_t clamp_level(int32_t value) { return value < 0 ? 0 : value > 255 ? 255 : value; }

/* Defines `name(simd, ...)`, which runs the loops of `name_loops(...)`. The compiler vectorises
   them once for every CPU and once for AVX2. */
#define LIST(...) __VA_ARGS__
#ifdef BUILD_AVX2
#define COMPILE_TWICE(name, parameters, arguments)                      \
    AVX2 static bool name##_avx2 parameters { return name##_loops arguments; } \
    bool name(bool simd, LIST parameters) { return simd ? name##_avx2 arguments : name##_loops arguments; }
#else
#define COMPILE_TWICE(name, parameters, arguments) \
    bool name(bool simd, LIST parameters) { return (void)simd, name##_loops arguments; }
#endif

/* All return false only if memory ran out. */

/* colour.c */
enum conversion { TO_GREY, TO_HSV, FROM_HSV };
bool convert(bool simd, const struct image *in, const struct image *out, enum conversion conversion);
bool blend(bool simd, const struct image *a, const struct image *b, const struct image *out, float alpha);
bool split(bool simd, const struct image *in, uint8_t *planes);
bool merge(bool simd, const struct image *planes, const struct image *out);
void count_levels(const struct image *in, uint64_t counts[3][256]);

/* filters.c */
#define LARGEST_BLUR 32 /* the radius up to which a blur is quicker here than in Pillow */
bool filter_3x3(bool simd, const struct image *in, const struct image *out, const float *weights, float offset);
bool box_blurs(bool simd, const struct image *in, const struct image *out, float sigma_x, float sigma_y);

/* Weights from the centre outwards. The image is mirrored at its edges, so `radius` must be less
   than its size. This kernel has no counterpart in Pillow. */
struct half_kernel {
    const float *weights;
    size_t radius;
};
/* Unless `ties` is NULL, it gets a byte for each of `out`: 1 if the sum was within `margin` of the
   middle between two levels, or else 0. */
bool convolve(bool simd, const struct image *in, const struct image *out, struct half_kernel x, struct half_kernel y,
              uint8_t *ties, float margin);

/* Rows of weights. Both sizes are odd, and less than twice the image's. */
struct full_kernel {
    const float *weights;
    size_t height, width;
};
/* Computes the bytes of `out` whose byte in `ties` is 1, as torch does: with one fused multiply-add
   for each weight, row by row, and a tie rounded to the even level. */
bool convolve_ties(bool simd, const struct image *in, const struct image *out, struct full_kernel kernel,
                   const uint8_t *ties);

/* affine.c: `filter` is NEAREST, BILINEAR or BICUBIC. Pixels from outside `in` are left as they are. */
bool affine(bool simd, const struct image *in, const struct image *out, const double *matrix, int filter);
