/* Carries out a plan: from a region of RGB or grey pixels to the finished array. */
#pragma once

#include "rows.h"

enum form { INTERLEAVED, PLANES, FLOATS };

struct job {
    const uint8_t *pixels; /* the part of the source that has been decoded */
    size_t stride;
    int left, top, width, height;
    int channels; /* 3, or 1 with the INTERLEAVED form */
    struct axis x, y;
    enum filter filter;
    bool vertical_first;
    enum simd simd;
    void *out;
    enum form form;
    float mean[3], std[3];
    const void *table; /* NULL, or 256 entries for each channel, to write in place of the levels */
    size_t entry_bytes;
};

enum outcome { RENDERED, NO_MEMORY, OUTSIDE_REGION };

enum outcome render(const struct job *job);

/* The same in steps, for a region that is decoded a band of rows at a time. */
struct work {
    const struct job *job;
    const struct row_kernels *kernels;
    struct taps x, y;
    const uint8_t *source; /* in the band, at column x.low of its first row */
    const uint8_t *end;    /* of the band */
    size_t source_bytes;   /* used of each source row */
    size_t out_bytes;      /* of each resized row */
    uint8_t *wide[2];      /* scratch: source rows, with room for across to read on */
    uint8_t *narrow[2];    /* scratch: resized rows, with room for across to write on */
    uint8_t *resized;      /* the horizontal pass's rows; if NULL, the region must be one band */
    size_t resized_stride;
};

/* It does not use job->pixels. Call end_render whatever the outcome. */
enum outcome start_render(struct work *work, const struct job *job);

/* The bands come from the top down. The one with the region's last row completes the output. */
void render_band(struct work *work, const uint8_t *pixels, int top, int height);

void end_render(struct work *work);
