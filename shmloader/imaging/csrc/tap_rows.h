/* The weights of one axis, in the form that the GPU's kernels read. */
#pragma once

#include "taps.h"

struct tap_rows {
    struct axis axis; /* with a start of 0 */
    enum filter filter;
    bool is_kept;
    int low, high; /* the span of the source that is used, from the axis's start */
    int count;     /* the most taps of an output pixel */
    /* A row of each output pixel's first tap, counted from `low`, and then a row for each tap. */
    int32_t words[];
};

static inline size_t words_in(const struct tap_rows *rows) { return ((size_t)rows->count + 1) * rows->axis.size; }

/* NULL if memory ran out. Random crops repeat their lengths, so up to 16 MiB of results are kept. */
struct tap_rows *get_tap_rows(struct axis axis, enum filter filter);
void release_tap_rows(struct tap_rows *rows);
