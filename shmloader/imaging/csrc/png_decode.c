#include "png_decode.h"

#include <stdlib.h>
#include <string.h>

/* All but the pointers and `width` are constants in each caller, so the compiler can use vectors. */
INLINE void copy_row_as(const uint8_t *restrict in, uint8_t *restrict out, size_t width, int from, int to,
                        bool is_bgr) {
    for (size_t x = 0; x < width; x++)
        for (int n = 0; n < to; n++) out[to * x + n] = in[from * x + (from == 1 ? 0 : is_bgr && n < 3 ? 2 - n : n)];
}

INLINE void copy_rows(const struct png_job *job, size_t first, size_t end) {
    size_t width = job->columns;
    int from = job->image.channels, to = job->out_channels;
    for (size_t y = first; y < end; y++) {
        const uint8_t *in = job->image.bytes + y * job->image.stride + 1;
        uint8_t *out = job->out + y * width * to;
        if (from == to && (from == 1 || !job->is_bgr)) memcpy(out, in, width * to);
        else if (from == 1) copy_row_as(in, out, width, 1, 3, false);
        else if (from == 3) copy_row_as(in, out, width, 3, 3, true);
        else if (to == 4) copy_row_as(in, out, width, 4, 4, true);
        else if (job->is_bgr) copy_row_as(in, out, width, 4, 3, true);
        else copy_row_as(in, out, width, 4, 3, false);
    }
}

#ifdef BUILD_AVX2
AVX2 static void copy_rows_avx2(const struct png_job *job, size_t first, size_t end) { copy_rows(job, first, end); }
#endif

static void write_out(const struct png_job *job, size_t first, size_t end) {
#ifdef BUILD_AVX2
    if (job->simd) {
        copy_rows_avx2(job, first, end);
        return;
    }
#endif
    copy_rows(job, first, end);
}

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
        if (job->out) write_out(job, done, wanted);
        done = ready;
    }
    return state == INFLATE_DONE && !(job->out && has_spare_input(inflater));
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
