/* The kernels that mix neighbouring pixels. A row is treated as bytes, with neighbours one pixel's
   bytes apart, so that RGB and grey share each loop. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "augment.h"

/* GCC would merge two turns of an outer loop, and then fail to vectorise the inner one. */
#define KEEP_LOOPS_APART __asm__ volatile("" ::: "memory")

INLINE void to_floats(const uint8_t *restrict row, float *restrict out, size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = row[i];
}

/* The first three weights are for the row below. The outermost pixels are copied. The sum must fit
   an int32_t. */
INLINE bool filter_3x3_loops(const struct image *in, const struct image *out, const float *weights,
                             float offset) {
    size_t count = row_bytes(in), step = in->channels;
    memcpy(out->bytes, in->bytes, in->height * count);
    float *floats = malloc(3 * count * sizeof(float)), w[9], start = offset + 0.5;
    if (!floats) return false;
    memcpy(w, weights, sizeof w);
    for (size_t y = 0; y < in->height; y++) {
        to_floats(in->bytes + y * count, floats + y % 3 * count, count);
        if (y < 2) continue;
        const float *below = floats + y % 3 * count, *level = floats + (y - 1) % 3 * count;
        const float *above = floats + (y - 2) % 3 * count;
        uint8_t *restrict row = out->bytes + (y - 1) * count;
        for (size_t i = step; i + step < count; i++) {
            float sum = start + (below[i - step] * w[0] + below[i] * w[1] + below[i + step] * w[2]);
            sum += level[i - step] * w[3] + level[i] * w[4] + level[i + step] * w[5];
            sum += above[i - step] * w[6] + above[i] * w[7] + above[i + step] * w[8];
            row[i] = clamp_level((int32_t)sum);
        }
    }
    free(floats);
    return true;
}
COMPILE_TWICE(filter_3x3, (const struct image *in, const struct image *out, const float *weights, float offset),
              (in, out, weights, offset))

/* A box whose two outermost pixels count only in part. Three passes of it come close to a Gaussian
   (Gwosdek et al., "Theoretical foundations of Gaussian convolution by extended box filtering"). */
struct box {
    size_t reach;          /* to an outermost pixel */
    uint32_t inner, outer; /* weights, of 2^24 in all */
};

enum { PASSES = 3 };

static struct box box_for(float sigma) {
    float variance = sigma * sigma / PASSES, length = sqrt(12.0 * variance + 1);
    float whole = floor((length - 1.0) / 2), next = whole + 1;
    float radius = whole + (2 * whole + 1) * (whole * next - 3 * variance) / (6 * (variance - next * next));
    uint32_t pixels = (uint32_t)(int)radius, inner = (1 << 24) / (2 * radius + 1);
    return (struct box){pixels + 1, inner, ((1 << 24) - (2 * pixels + 1) * inner) / 2};
}

/* One row of a pass. `taps` has the 2 * reach + 1 rows, or shifts of a row, that are mixed. */
INLINE void box_row(const uint8_t **taps, struct box box, uint16_t *restrict sums, uint8_t *restrict out,
                    size_t count) {
    const uint8_t *first = taps[0], *centre = taps[box.reach], *last = taps[2 * box.reach];
    if (box.reach == 1) { /* as for any sigma below 1.41 */
        for (size_t i = 0; i < count; i++)
            out[i] = (centre[i] * box.inner + (first[i] + last[i]) * box.outer + (1 << 23)) >> 24;
        return;
    }
    for (size_t i = 0; i < count; i++) sums[i] = centre[i];
    for (size_t tap = 1; tap < box.reach; tap++) {
        const uint8_t *one = taps[box.reach - tap], *other = taps[box.reach + tap];
        for (size_t i = 0; i < count; i++) sums[i] += one[i] + other[i];
        KEEP_LOOPS_APART;
    }
    for (size_t i = 0; i < count; i++)
        out[i] = (sums[i] * box.inner + (first[i] + last[i]) * box.outer + (1 << 23)) >> 24;
}

/* Pixels beyond an edge equal the edge's. Each sigma must be from 0 to LARGEST_BLUR. */
INLINE bool box_blurs_loops(const struct image *in, const struct image *out, float sigma_x, float sigma_y) {
    struct box across = box_for(sigma_x), down = box_for(sigma_y);
    size_t count = row_bytes(in), step = in->channels, margin = across.reach * step;
    uint16_t *sums = malloc(count * sizeof *sums + count + 2 * margin + in->height * count);
    if (!sums) return false;
    uint8_t *padded = (uint8_t *)(sums + count), *other = padded + count + 2 * margin;
    const uint8_t *taps[2 * LARGEST_BLUR + 3];
    for (size_t tap = 0; tap <= 2 * across.reach; tap++) taps[tap] = padded + tap * step;
    for (size_t y = 0; y < in->height; y++)
        for (int pass = 0; pass < PASSES; pass++) {
            const uint8_t *row = (pass ? other : in->bytes) + y * count;
            memcpy(padded + margin, row, count);
            for (size_t at = 0; at < margin; at += step)
                for (size_t i = 0; i < step; i++)
                    padded[at + i] = row[i], padded[margin + count + at + i] = row[count - step + i];
            box_row(taps, across, sums, other + y * count, count);
        }
    for (int pass = 0; pass < PASSES; pass++) {
        const uint8_t *from = pass % 2 ? out->bytes : other;
        for (size_t y = 0; y < in->height; y++) {
            for (size_t tap = 0; tap <= 2 * down.reach; tap++) {
                size_t row = y + tap < down.reach ? 0 : y + tap - down.reach;
                taps[tap] = from + (row < in->height ? row : in->height - 1) * count;
            }
            box_row(taps, down, sums, (pass % 2 ? other : out->bytes) + y * count, count);
        }
    }
    free(sums);
    return true;
}
COMPILE_TWICE(box_blurs, (const struct image *in, const struct image *out, float sigma_x, float sigma_y),
              (in, out, sigma_x, sigma_y))

INLINE void mark_ties(const float *restrict sums, float margin, uint8_t *restrict ties, size_t count) {
    for (size_t i = 0; i < count; i++) ties[i] = fabsf(sums[i] - (int32_t)sums[i] - 0.5f) <= margin;
}

/* `imaging/photometric.py` does the same operations in the same order, for when this is not built. */
INLINE bool convolve_loops(const struct image *in, const struct image *out, struct half_kernel x,
                           struct half_kernel y, uint8_t *ties, float margin) {
    size_t count = row_bytes(in), step = in->channels, border = x.radius * step, last = in->height - 1;
    float *floats = malloc((2 * count + 2 * border) * sizeof(float));
    if (!floats) return false;
    float *restrict sums = floats, *restrict column = floats + count + border;
    for (size_t row = 0; row <= last; row++) {
        const uint8_t *restrict centre = in->bytes + row * count;
        for (size_t i = 0; i < count; i++) column[i] = y.weights[0] * centre[i];
        for (size_t tap = 1; tap <= y.radius; tap++) {
            const uint8_t *restrict above = in->bytes + (row < tap ? tap - row : row - tap) * count;
            const uint8_t *restrict below = in->bytes + (row + tap > last ? 2 * last - row - tap : row + tap) * count;
            float weight = y.weights[tap];
            for (size_t i = 0; i < count; i++) column[i] += weight * (above[i] + below[i]);
            KEEP_LOOPS_APART;
        }
        for (size_t at = step; at <= border; at += step)
            for (size_t i = 0; i < step; i++) {
                (column - at)[i] = column[at + i];
                column[count - step + at + i] = column[count - step - at + i];
            }
        for (size_t i = 0; i < count; i++) sums[i] = x.weights[0] * column[i];
        for (size_t tap = 1; tap <= x.radius; tap++) {
            const float *left = column - tap * step, *right = column + tap * step;
            float weight = x.weights[tap];
            for (size_t i = 0; i < count; i++) sums[i] += weight * (left[i] + right[i]);
            KEEP_LOOPS_APART;
        }
        uint8_t *restrict result = out->bytes + row * count;
        for (size_t i = 0; i < count; i++) result[i] = clamp_level((int32_t)(sums[i] + 0.5f));
        if (ties) mark_ties(sums, margin, ties + row * count, count);
    }
    free(floats);
    return true;
}
COMPILE_TWICE(convolve,
              (const struct image *in, const struct image *out, struct half_kernel x, struct half_kernel y,
               uint8_t *ties, float margin),
              (in, out, x, y, ties, margin))

/* The index that `padded` mirrors, in a line of `size` with `radius` more at each end. */
INLINE size_t mirrored(size_t padded, size_t radius, size_t size) {
    size_t at = padded < radius ? radius - padded : padded - radius;
    return at < size ? at : 2 * (size - 1) - at;
}

/* Returns a copy with a mirrored border, whose rows are `stride` bytes long, or NULL. */
static uint8_t *with_border(const struct image *in, size_t radius_x, size_t radius_y, size_t stride) {
    size_t step = in->channels, height = in->height + 2 * radius_y;
    uint8_t *padded = malloc(height * stride);
    for (size_t y = 0; padded && y < height; y++) {
        const uint8_t *row = in->bytes + mirrored(y, radius_y, in->height) * row_bytes(in);
        uint8_t *first = padded + y * stride + radius_x * step, *last = first + row_bytes(in) - step;
        memcpy(first, row, row_bytes(in));
        for (size_t at = step; at <= radius_x * step; at += step)
            for (size_t i = 0; i < step; i++) {
                (first - at)[i] = (first + at)[i];
                (last + at)[i] = (last - at)[i];
            }
    }
    return padded;
}

/* Each step of a sum waits for the one before, so several sums run side by side. */
enum { SUMS = 8 };

INLINE bool convolve_ties_loops(const struct image *in, const struct image *out, struct full_kernel kernel,
                                const uint8_t *ties) {
    size_t count = row_bytes(in), step = in->channels, stride = count + (kernel.width - 1) * step;
    uint8_t *padded = with_border(in, kernel.width / 2, kernel.height / 2, stride);
    if (!padded) return false;
    const uint8_t *end = ties + in->height * count, *tie = memchr(ties, 1, end - ties);
    while (tie) {
        size_t places[SUMS];
        const uint8_t *corners[SUMS];
        for (size_t i = 0; i < SUMS; i++) { /* the last tie is repeated, to fill its group */
            places[i] = tie ? (size_t)(tie - ties) : places[i - 1];
            corners[i] = padded + places[i] / count * stride + places[i] % count;
            if (tie) tie = memchr(tie + 1, 1, end - tie - 1);
        }
        float sums[SUMS] = {0};
        for (size_t y = 0; y < kernel.height; y++)
            for (size_t x = 0; x < kernel.width; x++) {
                float weight = kernel.weights[y * kernel.width + x];
                if (weight == 0) continue;
                for (size_t i = 0; i < SUMS; i++) sums[i] = fmaf(corners[i][y * stride + x * step], weight, sums[i]);
            }
        for (size_t i = 0; i < SUMS; i++) out->bytes[places[i]] = clamp_level((int32_t)rintf(sums[i]));
    }
    free(padded);
    return true;
}

#ifdef BUILD_AVX2
__attribute__((target("avx2,fma"))) static bool convolve_ties_fma(const struct image *in, const struct image *out,
                                                                  struct full_kernel kernel, const uint8_t *ties) {
    return convolve_ties_loops(in, out, kernel, ties);
}
#endif

/* Without the instruction, `fmaf` is a slow function with the same result. */
bool convolve_ties(bool simd, const struct image *in, const struct image *out, struct full_kernel kernel,
                   const uint8_t *ties) {
#ifdef BUILD_AVX2
    if (simd && __builtin_cpu_supports("fma")) return convolve_ties_fma(in, out, kernel, ties);
#endif
    return (void)simd, convolve_ties_loops(in, out, kernel, ties);
}
