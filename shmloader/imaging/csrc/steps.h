/* The built-in crops, resizes and flips. They make the same plans as transforms/operations.py. */
#pragma once

#include "taps.h"

/* program.Kind */
enum step_kind { RESIZE, RESIZE_SHORTER, CENTER_CROP, RANDOM_CROP, RANDOM_RESIZED_CROP, FLIP_X, FLIP_Y };

/* The fields of program.Operation. */
struct step {
    int kind, width, height, filter;
    double p, scale[2], ratio[2];
};

struct plan {
    struct axis x, y;
    bool resizes;
    enum filter filter;
};

/* False if the steps need more than one plan, or would fail. The sizes are at most LARGEST_SIDE. */
bool make_plan(struct plan *plan, int width, int height, const struct step *steps, size_t count,
               uint64_t seed);

#define LARGEST_SIDE (1 << 20)

/* plan.Axis.needed */
void needed_range(const struct axis *axis, enum filter filter, int *low, int *high);
