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

/* Restores the first `columns` pixels of the first `rows` rows. Without `keep_alpha`, RGBA is then
   packed as RGB. False if any row of the image has an unknown filter, or memory ran out. */
bool unfilter(struct scanlines image, size_t rows, size_t columns, bool keep_alpha, bool avx2);
