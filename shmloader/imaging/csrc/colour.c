/* The kernels that treat each pixel alone. The loops have no branches, so that they vectorise. */
#include <string.h>

#include "augment.h"

enum { BLOCK = 256 }; /* pixels that are converted at once, as planes on the stack */

INLINE void to_planes(const uint8_t *restrict in, uint8_t *restrict first, uint8_t *restrict second,
                      uint8_t *restrict third, size_t count) {
    for (size_t i = 0; i < count; i++)
        first[i] = in[3 * i], second[i] = in[3 * i + 1], third[i] = in[3 * i + 2];
}

INLINE void from_planes(const uint8_t *first, const uint8_t *second, const uint8_t *third,
                        uint8_t *restrict out, size_t count) {
    for (size_t i = 0; i < count; i++)
        out[3 * i] = first[i], out[3 * i + 1] = second[i], out[3 * i + 2] = third[i];
}

INLINE void grey_of(uint8_t (*restrict rgb)[BLOCK], uint8_t *restrict grey, size_t count) {
    for (size_t i = 0; i < count; i++)
        grey[i] = (19595u * rgb[0][i] + 38470u * rgb[1][i] + 7471u * rgb[2][i] + 32768) >> 16;
}

/* The hue, in sixths of a turn, is a whole number plus or minus (top - middle) / (top - bottom).
   Which level a hue on a boundary gets depends on each rounding. The tests try all colours. */
INLINE void hsv_of(uint8_t (*restrict rgb)[BLOCK], uint8_t (*restrict hsv)[BLOCK], size_t count) {
    uint8_t spreads[BLOCK];
    int8_t wholes[BLOCK];
    int16_t gaps[BLOCK];
    for (size_t i = 0; i < count; i++) {
        uint8_t red = rgb[0][i], green = rgb[1][i], blue = rgb[2][i];
        uint8_t higher = red > green ? red : green, top = higher > blue ? higher : blue;
        uint8_t after = red == top ? green : green == top ? blue : red; /* around the wheel */
        uint8_t before = red == top ? blue : green == top ? red : green;
        int8_t centre = red == top ? 0 : green == top ? 2 : 4;
        bool rises = after >= before;
        spreads[i] = top - (rises ? before : after);
        gaps[i] = rises ? after - top : top - before;
        wholes[i] = spreads[i] ? centre + (rises ? 1 : -1) : 0;
        hsv[2][i] = top;
    }
    for (size_t i = 0; i < count; i++) {
        float sixths = wholes[i] + (float)gaps[i] / (spreads[i] | !spreads[i]);
        float turns = sixths * (1 / 6.0) + (wholes[i] < 0);
        hsv[0][i] = (int32_t)(turns * 255.0);
        hsv[1][i] = (int32_t)((float)spreads[i] / (hsv[2][i] | !hsv[2][i]) * 255.0);
    }
}

/* Masks, because GCC turns this many conditions into jumps. */
INLINE uint8_t is_one_of(uint8_t value, uint8_t a, uint8_t b) { return -(value == a) | -(value == b); }
INLINE uint8_t choose(uint8_t mask, uint8_t yes, uint8_t no) { return (yes & mask) | (no & ~mask); }

INLINE void rgb_of(uint8_t (*restrict hsv)[BLOCK], uint8_t (*restrict rgb)[BLOCK], size_t count) {
    uint8_t sixths[BLOCK], bottoms[BLOCK], middles[BLOCK];
    uint16_t shares[BLOCK]; /* the middle level's share of the top one, in 255^2 parts */
    for (size_t i = 0; i < count; i++) {
        uint16_t scaled = 6 * hsv[0][i], kept = hsv[2][i] * (uint8_t)~hsv[1][i] + 127;
        uint8_t sixth = sixths[i] = scaled / 255, rest = scaled - sixth * 255;
        shares[i] = 65025 - hsv[1][i] * (uint8_t)(sixth & 1 ? rest : ~rest);
        bottoms[i] = kept / 255;
    }
    for (size_t i = 0; i < count; i++)
        middles[i] = (int32_t)(((float)hsv[2][i] * shares[i] + 32512) / 65025);
    for (size_t i = 0; i < count; i++) {
        uint8_t at = sixths[i] == 6 ? 0 : sixths[i];
        uint8_t top = hsv[2][i], middle = middles[i], bottom = bottoms[i];
        rgb[0][i] = choose(is_one_of(at, 0, 5), top, choose(is_one_of(at, 1, 4), middle, bottom));
        rgb[1][i] = choose(is_one_of(at, 1, 2), top, choose(is_one_of(at, 0, 3), middle, bottom));
        rgb[2][i] = choose(is_one_of(at, 3, 4), top, choose(is_one_of(at, 2, 5), middle, bottom));
    }
}

INLINE bool convert_loops(const struct image *in, const struct image *out, enum conversion conversion) {
    uint8_t from[3][BLOCK], to[3][BLOCK];
    for (size_t start = 0, area = area_of(in); start < area; start += BLOCK) {
        size_t count = area - start < BLOCK ? area - start : BLOCK;
        to_planes(in->bytes + 3 * start, from[0], from[1], from[2], count);
        if (conversion == TO_GREY) {
            grey_of(from, out->bytes + start, count);
            continue;
        }
        if (conversion == TO_HSV) hsv_of(from, to, count);
        else rgb_of(from, to, count);
        from_planes(to[0], to[1], to[2], out->bytes + 3 * start, count);
    }
    return true;
}
COMPILE_TWICE(convert, (const struct image *in, const struct image *out, enum conversion conversion),
              (in, out, conversion))

/* `alpha` must be small enough for the result to fit an int32_t. */
INLINE bool blend_loops(const struct image *a, const struct image *b, const struct image *out, float alpha) {
    const uint8_t *from = a->bytes, *to = b->bytes;
    uint8_t *restrict result = out->bytes;
    for (size_t i = 0, count = area_of(a) * a->channels; i < count; i++)
        result[i] = clamp_level((int32_t)(from[i] + alpha * (to[i] - from[i])));
    return true;
}
COMPILE_TWICE(blend, (const struct image *a, const struct image *b, const struct image *out, float alpha),
              (a, b, out, alpha))

INLINE bool split_loops(const struct image *in, uint8_t *planes) {
    size_t area = area_of(in);
    to_planes(in->bytes, planes, planes + area, planes + 2 * area, area);
    return true;
}
COMPILE_TWICE(split, (const struct image *in, uint8_t *planes), (in, planes))

INLINE bool merge_loops(const struct image *planes, const struct image *out) {
    from_planes(planes[0].bytes, planes[1].bytes, planes[2].bytes, out->bytes, area_of(out));
    return true;
}
COMPILE_TWICE(merge, (const struct image *planes, const struct image *out), (planes, out))

/* Grey levels are counted in three tables too, so that equal neighbours do not wait for each other. */
void count_levels(const struct image *in, uint64_t counts[3][256]) {
    const uint8_t *level = in->bytes, *end = level + area_of(in) * in->channels;
    memset(counts, 0, 3 * sizeof *counts);
    for (; end - level >= 3; level += 3) {
        uint8_t first = level[0], second = level[1], third = level[2];
        counts[0][first]++, counts[1][second]++, counts[2][third]++;
    }
    while (level < end) counts[0][*level++]++;
    for (int i = 0; in->channels == 1 && i < 256; i++) counts[0][i] += counts[1][i] + counts[2][i];
}
