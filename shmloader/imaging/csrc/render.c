#include "render.h"

#include <stdlib.h>
#include <string.h>

#include "lookup.h"

static void emit(const struct work *work, int row, const uint8_t *pixels) {
    const struct job *job = work->job;
    size_t width = work->x.size, start = row * width, plane = width * work->y.size;
    if (job->table) {
        bool planes = job->form == PLANES;
        uint8_t *out = (uint8_t *)job->out + (planes ? 1 : job->channels) * start * job->entry_bytes;
        look_up(&(struct lookup){pixels, job->table, out, width, job->channels, job->entry_bytes,
                                 planes ? plane : 0});
    } else if (job->form == INTERLEAVED)
        memcpy((uint8_t *)job->out + job->channels * start, pixels, work->out_bytes);
    else if (job->form == PLANES)
        work->kernels->to_planes(pixels, width, (uint8_t *)job->out + start, plane);
    else
        work->kernels->to_floats(pixels, width, (float *)job->out + start, plane, job->mean, job->std);
}

/* Output row `row` of the vertical pass over `rows`, which start at y.low. */
static const uint8_t *blend(const struct work *work, int row, const uint8_t *rows, size_t stride,
                            size_t bytes, uint8_t *scratch) {
    const struct taps *y = &work->y;
    const struct tap_pair *weights = y->weights + (size_t)row * y->pairs;
    rows += (y->first[row] - y->low) * stride;
    if (y->count[row] == 1 && tap_weight(weights, 0) == 1 << WEIGHT_BITS) return rows;
    work->kernels->down(weights, y->count[row], rows, stride, scratch, bytes);
    return scratch;
}

/* The row itself, or a copy in `scratch` if across would read past the end of the band. */
static const uint8_t *safe_to_overread(const struct work *work, const uint8_t *row, uint8_t *scratch) {
    if (row == scratch) return row;
    if ((size_t)(work->end - row) >= work->source_bytes + across_overread(&work->x)) return row;
    return memcpy(scratch, row, work->source_bytes);
}

static void resize_two(const struct work *work, const uint8_t *row0, const uint8_t *row1,
                       uint8_t *out0, uint8_t *out1) {
    across_kernel *across = work->job->channels == 1 ? work->kernels->across_grey : work->kernels->across;
    across(&work->x, safe_to_overread(work, row0, work->wide[0]),
           safe_to_overread(work, row1, work->wide[1]), out0, out1);
}

/* `source` is the row y.low. */
static void vertical_then_horizontal(const struct work *work, const uint8_t *source) {
    int height = work->y.size;
    for (int row = 0; row < height; row += 2) {
        const uint8_t *rows[2];
        for (int k = 0; k < 2; k++)
            rows[k] = blend(work, row + k < height ? row + k : row, source, work->job->stride,
                            work->source_bytes, work->wide[k]);
        if (!work->x.copies) resize_two(work, rows[0], rows[1], work->narrow[0], work->narrow[1]);
        for (int k = 0; k < 2 && row + k < height; k++)
            emit(work, row + k, work->x.copies ? rows[k] : work->narrow[k]);
    }
}

static void horizontal_then_vertical(const struct work *work, int top, int bottom) {
    const struct taps *y = &work->y;
    size_t stride = work->resized_stride;
    int end = bottom < y->high ? bottom : y->high;
    for (int row = top > y->low ? top : y->low; row < end; row += 2) {
        const uint8_t *upper = work->source + (row - top) * work->job->stride;
        const uint8_t *lower = row + 1 < end ? upper + work->job->stride : upper;
        uint8_t *out = work->resized + (row - y->low) * stride;
        resize_two(work, upper, lower, out, out + stride);
    }
    if (bottom < work->job->top + work->job->height) return;
    for (int row = 0; row < y->size; row++)
        emit(work, row, blend(work, row, work->resized, stride, work->out_bytes, work->narrow[0]));
}

void render_band(struct work *work, const uint8_t *pixels, int top, int height) {
    const struct job *job = work->job;
    work->source = pixels + job->channels * (size_t)(work->x.low - job->left);
    work->end = pixels + (height - 1) * job->stride + job->channels * (size_t)job->width;
    if (work->resized) horizontal_then_vertical(work, top, top + height);
    else vertical_then_horizontal(work, work->source + (work->y.low - top) * job->stride);
}

enum outcome start_render(struct work *work, const struct job *job) {
    *work = (struct work){.job = job, .kernels = &PLAIN_ROWS};
#ifdef BUILD_AVX2
    if (job->simd) work->kernels = &AVX2_ROWS;
#elif defined(BUILD_NEON)
    if (job->simd) work->kernels = &NEON_ROWS;
#endif
    struct taps *x = &work->x, *y = &work->y;
    if (!make_taps(x, &job->x, job->filter) || !make_taps(y, &job->y, job->filter)) return NO_MEMORY;
    if (x->low < job->left || x->high - job->left > job->width || y->low < job->top ||
        y->high - job->top > job->height)
        return OUTSIDE_REGION;
    work->source_bytes = (size_t)job->channels * (x->high - x->low);
    work->out_bytes = (size_t)job->channels * x->size;

    size_t wide = work->source_bytes + across_overread(x), narrow = work->out_bytes + ROW_SLACK;
    for (int k = 0; k < 2; k++) {
        work->wide[k] = calloc(wide, 1);
        work->narrow[k] = malloc(narrow);
        if (!work->wide[k] || !work->narrow[k]) return NO_MEMORY;
    }
    /* Each pass rounds, so their order matters, unless one of them only picks pixels. */
    bool one_pass = job->filter == NEAREST || job->x.scaled == job->x.length ||
                    job->y.scaled == job->y.length;
    if (job->vertical_first || one_pass) return RENDERED;
    work->resized_stride = (narrow + 31) / 32 * 32;
    work->resized = aligned_alloc(32, (y->high - y->low + 1) * work->resized_stride);
    return work->resized ? RENDERED : NO_MEMORY;
}

void end_render(struct work *work) {
    free_taps(&work->x);
    free_taps(&work->y);
    for (int k = 0; k < 2; k++) free(work->wide[k]), free(work->narrow[k]);
    free(work->resized);
}

enum outcome render(const struct job *job) {
    struct work work;
    enum outcome outcome = start_render(&work, job);
    if (outcome == RENDERED) render_band(&work, job->pixels, job->top, job->height);
    end_render(&work);
    return outcome;
}
