/* Carries out a plan: from a region of RGB or grey pixels to the finished array. */
#pragma once

#include "taps.h"

enum form { INTERLEAVED, PLANES, FLOATS };

struct job {
    const uint8_t *pixels; /* the part of the source that has been decoded */
    size_t stride;
    int left, top, width, height;
    int channels; /* 3, or 1 with the INTERLEAVED form */
    struct axis x, y;
    enum filter filter;
    bool vertical_first, avx2;
    void *out;
    enum form form;
    float mean[3], std[3];
    const void *table; /* NULL, or 256 entries for each channel, to write in place of the levels */
    size_t entry_bytes;
};

enum outcome { RENDERED, NO_MEMORY, OUTSIDE_REGION };

enum outcome render(const struct job *job);
