/* Loads a run of JPEG samples: it plans, decodes and renders each one. */
#pragma once

#include "packet.h"
#include "render.h"
#include "steps.h"

/* Which rule the installed Pillow has for resizing vertically first, as in native.py. */
enum pass_order { HORIZONTAL_FIRST, VERTICAL_IF_VERY_HIGH, VERTICAL_IF_CHEAPER };

struct sample {
    struct bytes file;
    uint64_t seed;
    int64_t task_id;
    void *out;
    size_t room; /* the bytes of `out` */
    struct bytes entry_points; /* these two are as in jpeg_region */
    struct entry_points *new_entry_points;
    int width, height; /* a result: the file's size if the sample was loaded, or else 0 */
};

struct times {
    int64_t cpu, wall;
};

struct run {
    const struct step *steps;
    size_t step_count;
    struct job job; /* with the fields that all samples share */
    int width, height; /* of each output */
    bool writes_packets;
    int span; /* as in struct packing, or 0 if all packets are to hold pixels */
    enum pass_order pass_order;
    double most_pixels;
    bool exif_transpose, is_timed;
    volatile int64_t *status; /* the decoder's entry in WorkerStatusTable */
    struct times decoding, rendering; /* results, if `is_timed` */
};

/* A sample that is not loaded is left to the Python code, which also reports any error. */
void load_run(struct run *run, struct sample *samples, size_t count);
