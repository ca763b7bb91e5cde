/* Rounding decides single levels, so the floating-point steps here have to give Pillow's exact
   weights. Regrouping one, or letting the compiler fuse a multiply and an add, changes pixels. */
#include "taps.h"

#include <math.h>
#include <stdlib.h>

static const double PI = 3.14159265358979323846;
static const double SUPPORT[] = {
    [LANCZOS] = 3, [BILINEAR] = 1, [BICUBIC] = 2, [BOX] = 0.5, [HAMMING] = 1,
};

static double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

INLINE double response(enum filter filter, double x) {
    double d = fabs(x);
    switch (filter) {
    case BILINEAR:
        return d < 1 ? 1 - d : 0;
    case BICUBIC: /* Keys's cubic with a = -1/2 */
        if (d < 1) return (1.5 * d - 2.5) * d * d + 1;
        return d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
    case LANCZOS:
        return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    case HAMMING:
        if (d == 0) return 1;
        return d < 1 ? sinc(d) * (0.54f + 0.46f * cos(d * PI)) : 0;
    default:
        return -0.5 < x && x <= 0.5;
    }
}

/* Record the normalised weights of the `count` pixels from `first`, for resized pixel `position`.
   They are rounded to `bits` bits. */
INLINE void record(struct taps *taps, const struct axis *axis, int position, int first, int count,
                   const double *weights, int bits) {
    int index = position - axis->offset;
    if (axis->flip_after) index = axis->size - 1 - index;
    if (axis->flip_before) first = axis->length - first - count;
    first += axis->start;
    taps->first[index] = first;
    taps->count[index] = count;
    if (first < taps->low) taps->low = first;
    if (first + count > taps->high) taps->high = first + count;

    struct tap_pair *pairs = taps->weights + (size_t)index * taps->pairs;
    for (int tap = 0; tap < count; tap++) {
        double weight = weights[axis->flip_before ? count - 1 - tap : tap];
        int32_t fixed = (int32_t)(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5)) * (1 << (WEIGHT_BITS - bits));
        pairs[tap / 2].high[tap % 2] = (int16_t)(fixed >> LOW_BITS);
        pairs[tap / 2].low[tap % 2] = (int16_t)(fixed & ((1 << LOW_BITS) - 1));
    }
}

static void pick_nearest(struct taps *taps, const struct axis *axis, double scale) {
    const double whole = 1;
    double centre = scale * 0.5; /* summed rather than multiplied: that decides ties */
    for (int position = 0; position < axis->offset + axis->size; position++, centre += scale) {
        int nearest = centre < axis->length ? (int)centre : axis->length - 1;
        if (position >= axis->offset) record(taps, axis, position, nearest, 1, &whole, WEIGHT_BITS);
    }
}

struct span {
    double centre;
    int first, count;
};

INLINE struct span span_of(const struct axis *axis, int position, double scale, double reach) {
    double centre = (position + 0.5) * scale, low = centre - reach + 0.5, high = centre + reach + 0.5;
    int first = low < 0 ? 0 : (int)low;
    return (struct span){centre, first, (high > axis->length ? axis->length : (int)high) - first};
}

static bool allocate(struct taps *taps, int most) {
    size_t entries = ((size_t)taps->size + 3) / 4 * 4;
    taps->pairs = (most + 1) / 2;
    taps->first = calloc(entries, sizeof(int));
    taps->count = calloc(entries, sizeof(int));
    taps->weights = calloc(entries * taps->pairs, sizeof(struct tap_pair));
    return taps->first && taps->count && taps->weights;
}

INLINE void normalised_weights(double *weights, enum filter curve, struct span span, double shrink) {
    double total = 0;
    for (int tap = 0; tap < span.count; tap++)
        total += weights[tap] = response(curve, (span.first + tap - span.centre + 0.5) * shrink);
    for (int tap = 0; tap < span.count && total != 0; tap++) weights[tap] /= total;
}

/* torch keeps as many bits as let the largest weight of the whole axis fit an int16_t. */
static int torch_bits(double largest) {
    int bits = 0;
    while (bits < WEIGHT_BITS && (int)(0.5 + largest * (2 << bits)) < 1 << 15) bits++;
    return bits;
}

static bool weigh(struct taps *taps, const struct axis *axis, enum filter filter, double scale) {
    enum filter curve = curve_of(filter);
    double stretch = scale < 1 ? 1 : scale; /* a wider filter when shrinking is the antialiasing */
    double reach = SUPPORT[curve] * stretch, shrink = 1 / stretch, largest = 0;
    int end = axis->offset + axis->size, most = 1;
    for (int position = axis->offset; position < end; position++) {
        int count = span_of(axis, position, scale, reach).count;
        if (count > most) most = count;
    }
    size_t widest = (size_t)fmin(axis->length, 2 * reach + 2);
    double *weights = allocate(taps, most) ? malloc(widest * sizeof(double)) : NULL;
    if (!weights) return false;
    for (int position = 0; curve != filter && position < axis->scaled; position++) {
        struct span span = span_of(axis, position, scale, reach);
        normalised_weights(weights, curve, span, shrink);
        for (int tap = 0; tap < span.count; tap++) largest = weights[tap] > largest ? weights[tap] : largest;
    }
    int bits = curve == filter ? WEIGHT_BITS : torch_bits(largest);
    for (int position = axis->offset; position < end; position++) {
        struct span span = span_of(axis, position, scale, reach);
        normalised_weights(weights, curve, span, shrink);
        record(taps, axis, position, span.first, span.count, weights, bits);
    }
    free(weights);
    return true;
}

bool make_taps(struct taps *taps, const struct axis *axis, enum filter filter) {
    bool resizes = axis->scaled != axis->length;
    *taps = (struct taps){.size = axis->size, .low = INT32_MAX};
    taps->copies = !resizes && axis->flip_before == axis->flip_after;
    double scale = resizes ? (double)(float)axis->length / axis->scaled : 1;
    taps->picks = !resizes || filter == NEAREST;
    if (!taps->picks) {
        if (!weigh(taps, axis, filter, scale)) return false;
    } else {
        if (!allocate(taps, 1)) return false;
        pick_nearest(taps, axis, scale);
    }
    for (int spare = taps->size; spare % 4; spare++) taps->first[spare] = taps->low;
    return true;
}

void free_taps(struct taps *taps) {
    free(taps->first);
    free(taps->count);
    free(taps->weights);
}
