/* The two ways from the coefficients of a region to its pixels. Both give libjpeg's pixels.

   Call them after jpeg_start_decompress. They return the image column at which the output starts,
   or -1 if Pillow must decode the file. */
#pragma once

#include "jpeg_scan.h"

#define NOT_SUITED -2

static inline uint8_t *output_row(const struct jpeg_region *region, int y) {
    return region->out + (y - region->top) % region->band * region->stride;
}

/* Call when row `y` is written. `first` is the image column at which it starts. */
static inline void row_is_done(const struct jpeg_region *region, int y, int first) {
    int height = (y - region->top) % region->band + 1;
    if (region->take_band && (height == region->band || y + 1 == region->bottom))
        region->take_band(region->taker, region->out + 3 * (region->left - first), y + 1 - height, height);
}

/* For any file. */
int pixels_from_libjpeg(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region);

#ifdef BUILD_AVX2
/* For single scans that are grey, 4:4:4, 4:2:2 or 4:2:0. For others it returns NOT_SUITED. */
int pixels_from_avx2(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region);
#endif
