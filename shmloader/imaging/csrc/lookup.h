/* Replaces each level by its entry in a table, which is how an image becomes a tensor. */
#pragma once

#include "simd.h"

struct lookup {
    const uint8_t *pixels; /* `area` pixels of `channels` levels */
    const void *table;     /* 256 entries for each channel */
    void *out;
    size_t area, channels, entry_bytes;
    size_t plane; /* the entries from one channel of `out` to the next, or 0 for (H, W, C) */
};

/* `channels` is 1 or 3, and `entry_bytes` is 1, 2, 4 or 8. */
void look_up(const struct lookup *job);
