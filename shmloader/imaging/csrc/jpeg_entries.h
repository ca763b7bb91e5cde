/* The entry points of a JPEG: places at which Huffman decoding can start, in the middle of a scan. */
#pragma once

#include "simd.h"

#define MOST_ENTRY_POINTS 490 /* with a cache's own bytes, a record stays under 4 kB */

struct bytes {
    const uint8_t *start;
    size_t length;
};

struct entry_point {
    size_t bit;     /* in the scan, without its stuffed zeros and restart markers */
    uint16_t dc[3]; /* the predictors */
};

/* A record is the first entry_points_size() bytes of this. The points are evenly spaced. */
struct entry_points {
    uint64_t digest; /* of the file, and of the rest of the record */
    uint32_t file_length, count;
    uint64_t packed[MOST_ENTRY_POINTS];
};

/* It is 0 if there are no points. */
static inline size_t entry_points_size(const struct entry_points *points) {
    return points->count ? offsetof(struct entry_points, packed) + 8 * points->count : 0;
}

/* False if the point's numbers are too large, as they are in no sound file under 32 MB. */
bool pack_entry_point(struct entry_point point, uint64_t *packed);

struct entry_point unpack_entry_point(uint64_t packed);

/* Completes a record whose first `count` points are set, and binds it to the file. */
void seal_entry_points(struct entry_points *points, size_t count, struct bytes file);

/* Copies a record into `points`. False unless it is whole, has `count` points, and is this file's. */
bool load_entry_points(struct entry_points *points, size_t count, struct bytes file, struct bytes record);
