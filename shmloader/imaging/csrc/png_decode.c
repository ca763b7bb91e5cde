#include "png_decode.h"

#include <stdlib.h>
#include <string.h>

/* Rows are unfiltered as soon as the inflater has no more use for them, while they are in the cache. */
static bool inflate_and_unfilter(const struct png_job *job, struct inflater *inflater) {
    struct scanlines image = job->image;
    enum inflated state = start_inflating(inflater, job->chunks, job->chunk_count, image.bytes,
                                          image.height * image.stride, job->simd);
    for (size_t done = 0; state == INFLATE_MORE;) {
        if ((state = inflate_block(inflater)) == INFLATE_FAILED) return false;
        size_t inflated = inflater->out - image.bytes;
        size_t settled = inflated < INFLATE_WINDOW ? 0 : inflated - INFLATE_WINDOW;
        size_t ready = settled / image.stride / STRIP_ROWS * STRIP_ROWS;
        if (state == INFLATE_DONE) ready = image.height;
        for (size_t y = done; y < ready; y++)
            if (image.bytes[y * image.stride] > FILTER_PAETH) return false;
        size_t wanted = ready < job->rows ? ready : job->rows;
        if (done < wanted && !unfilter(image, done, wanted, job->columns, job->simd)) return false;
        done = ready;
    }
    return state == INFLATE_DONE;
}

static void drop_alpha(uint8_t *row, size_t columns) {
    for (size_t x = 1; x < columns; x++) memmove(row + 3 * x, row + 4 * x, 4);
}

bool decode_png(const struct png_job *job) {
    struct inflater *inflater = malloc(sizeof *inflater);
    bool valid = inflater && inflate_and_unfilter(job, inflater);
    free(inflater);
    for (size_t y = 0; valid && job->image.channels == 4 && !job->keep_alpha && y < job->rows; y++)
        drop_alpha(job->image.bytes + y * job->image.stride + 1, job->columns);
    return valid;
}
