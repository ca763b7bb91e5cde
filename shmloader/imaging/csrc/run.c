#include "run.h"

#include <stdlib.h>
#include <time.h>

/* The clock of Python's time.monotonic. */
#ifdef __APPLE__
#define MONOTONIC CLOCK_UPTIME_RAW
#else
#define MONOTONIC CLOCK_MONOTONIC
#endif

/* A decoder thread cannot be cancelled during the call. Files that take this long gain nothing by it. */
#define LONGEST_CALL 100000000

/* Rows that are resized as soon as they are decoded, so that a large image needs little memory. */
#define BAND 32

struct scratch {
    uint8_t *bytes;
    size_t length;
};

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Adds the time since `last` to `part`. */
static void add_time(const struct run *run, struct times *last, struct times *part) {
    if (!run->is_timed) return;
    struct times now = {nanoseconds(CLOCK_THREAD_CPUTIME_ID), nanoseconds(MONOTONIC)};
    if (part) part->cpu += now.cpu - last->cpu, part->wall += now.wall - last->wall;
    *last = now;
}

static bool is_vertical_first(const struct plan *plan, enum pass_order order) {
    int narrower = plan->x.length - plan->x.scaled, shorter = plan->y.length - plan->y.scaled;
    if (curve_of(plan->filter) != plan->filter) return false;
    if (order == VERTICAL_IF_CHEAPER) return shorter > 0 && shorter > 2 * narrower;
    return order == VERTICAL_IF_VERY_HIGH && shorter > 0 && plan->y.length > 100 * plan->x.length;
}

static bool reserve(struct scratch *scratch, size_t length) {
    if (length <= scratch->length) return true;
    free(scratch->bytes);
    scratch->bytes = malloc(length);
    scratch->length = scratch->bytes ? length : 0;
    return scratch->bytes;
}

struct taker {
    struct run *run;
    struct times *last;
    struct work work;
};

static void take_band(void *context, const uint8_t *pixels, int top, int height) {
    struct taker *taker = context;
    add_time(taker->run, taker->last, &taker->run->decoding);
    render_band(&taker->work, pixels, top, height);
    add_time(taker->run, taker->last, &taker->run->rendering);
}

static void load_sample(struct run *run, struct sample *sample, struct scratch *scratch, struct times *last) {
    struct jpeg_header header;
    struct plan plan;
    const uint8_t *start = sample->file.start;
    if (sample->file.length < 3 || start[0] != 0xFF || start[1] != 0xD8 || start[2] != 0xFF ||
        !read_jpeg_header(sample->file, &header) || (header.may_be_turned && run->exif_transpose) ||
        (double)header.width * header.height > run->most_pixels ||
        !make_plan(&plan, header.width, header.height, run->steps, run->step_count, sample->seed) ||
        plan.x.size != run->width || plan.y.size != run->height)
        return;

    uint8_t *out = sample->out;
    bool vertical_first = is_vertical_first(&plan, run->pass_order);
    struct packing packing = {plan.x, plan.y, plan.filter, vertical_first, run->span, out, sample->room};
    if (run->span && pack_jpeg(sample->file, &packing)) {
        sample->width = header.width, sample->height = header.height;
        add_time(run, last, &run->decoding);
        return;
    }
    if (run->writes_packets) {
        int32_t bytes = sizeof(struct packet_header) + 3 * run->width * run->height;
        *(struct packet_header *)out = (struct packet_header){false, bytes, run->width, run->height};
        out += sizeof(struct packet_header);
    }

    struct taker taker = {run, last};
    struct jpeg_region region = {.simd = run->job.simd, .take_band = take_band, .taker = &taker};
    region.entry_points = sample->entry_points, region.new_entry_points = sample->new_entry_points;
    needed_range(&plan.x, plan.filter, &region.left, &region.right);
    needed_range(&plan.y, plan.filter, &region.top, &region.bottom);
    region.stride = 3 * (size_t)(region.right - region.left + EXTRA_COLUMNS);

    struct job job = run->job;
    job.stride = region.stride;
    job.left = region.left, job.width = region.right - region.left;
    job.top = region.top, job.height = region.bottom - region.top;
    job.x = plan.x, job.y = plan.y, job.filter = plan.filter;
    job.vertical_first = vertical_first;
    job.out = out;
    add_time(run, last, &run->decoding);
    bool is_ready = start_render(&taker.work, &job) == RENDERED;
    add_time(run, last, &run->rendering);
    region.band = taker.work.resized ? BAND : job.height;
    if (is_ready && reserve(scratch, region.stride * region.band)) {
        region.out = scratch->bytes;
        if (decode_jpeg(sample->file, &region) >= 0) sample->width = header.width, sample->height = header.height;
        add_time(run, last, &run->decoding);
    }
    end_render(&taker.work);
}

void load_run(struct run *run, struct sample *samples, size_t count) {
    struct scratch scratch = {0};
    struct times last = {0};
    int64_t started = nanoseconds(MONOTONIC), now = started;
    for (size_t n = 0; n < count && now - started < LONGEST_CALL; n++, now = nanoseconds(MONOTONIC)) {
        /* In the order of WorkerStatusTable.begin, on which its reader relies. */
        run->status[0] = 0;
        __atomic_store_n(run->status + 1, samples[n].task_id, __ATOMIC_RELEASE);
        __atomic_store_n(run->status, now, __ATOMIC_RELEASE);
        add_time(run, &last, NULL);
        load_sample(run, samples + n, &scratch, &last);
    }
    free(scratch.bytes);
}
