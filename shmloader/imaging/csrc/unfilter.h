/* Undoes PNG's row filters, in place. */
#pragma once

#include "simd.h"

enum png_filter { FILTER_NONE, FILTER_SUB, FILTER_UP, FILTER_AVERAGE, FILTER_PAETH };

/* Inflated image data: each row is a filter byte, then its pixels. */
struct scanlines {
    uint8_t *bytes;
    size_t stride, height;
    int channels;
};

enum { STRIP_ROWS = 32 }; /* `unfilter` is fastest on a multiple of this many rows */

/* The vector code of `unfilter`, for up to STRIP_ROWS rows whose pixels have 1, 3 or 4 bytes. */
void unfilter_strip(uint8_t *top, const uint8_t *above, size_t stride, int rows, size_t columns, int step);

/* Restores the first `columns` pixels of the first `rows` rows, of which those above row `first` are
   restored already. A row with an unknown filter gets wrong pixels. False if memory ran out. */
bool unfilter(struct scanlines image, size_t first, size_t rows, size_t columns, enum simd simd);
