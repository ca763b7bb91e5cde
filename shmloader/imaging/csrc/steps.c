#include "steps.h"

#include <math.h>

#include "../../rng/csrc/twister.h"

static void crop_axis(struct axis *axis, int offset, int size) {
    axis->offset += axis->flip_after ? axis->size - offset - size : offset;
    axis->size = size;
}

static bool crop(struct plan *plan, int left, int top, int width, int height) {
    if (width > plan->x.size || height > plan->y.size) return false; /* it needs padding */
    crop_axis(&plan->x, left, width);
    crop_axis(&plan->y, top, height);
    return true;
}

static bool crop_anywhere(struct plan *plan, int width, int height, struct twister *twister) {
    int top = draw(twister) * (plan->y.size - height + 1);
    int left = draw(twister) * (plan->x.size - width + 1);
    return crop(plan, left, top, width, height);
}

static struct axis resized(struct axis axis, int size) {
    return (struct axis){axis.start + axis.offset, axis.size, axis.flip_after, size, 0, size, false};
}

static bool resize(struct plan *plan, int width, int height, enum filter filter) {
    if (width == plan->x.size && height == plan->y.size) return true;
    if (plan->resizes) return false;
    *plan = (struct plan){resized(plan->x, width), resized(plan->y, height), true, filter};
    return true;
}

/* The step's width is the shorter side, and its height is the limit for the longer one, or 0. */
static bool resize_shorter(struct plan *plan, const struct step *step) {
    double width = plan->x.size, height = plan->y.size, shorter = step->width;
    double longer = floor(shorter * fmax(width, height) / fmin(width, height));
    if (step->height && longer > step->height) {
        shorter = fmax(1, floor(step->height * shorter / longer));
        longer = step->height;
    }
    if (longer > LARGEST_SIDE) return false;
    return width <= height ? resize(plan, shorter, longer, step->filter)
                           : resize(plan, longer, shorter, step->filter);
}

/* rint rounds a half to the even number, as Python's round does. */
static bool crop_at_random(struct plan *plan, const struct step *step, struct twister *twister) {
    int full_width = plan->x.size, full_height = plan->y.size;
    const double *scale = step->scale, *ratios = step->ratio;
    for (int attempt = 0; attempt < 10; attempt++) {
        double area = (double)full_width * full_height * (scale[0] + (scale[1] - scale[0]) * draw(twister));
        double ratio = ratios[0] * pow(ratios[1] / ratios[0], draw(twister));
        double width = rint(sqrt(area * ratio)), height = rint(sqrt(area / ratio));
        if (!isfinite(width + height)) return false;
        if (0 < width && width <= full_width && 0 < height && height <= full_height)
            return crop_anywhere(plan, width, height, twister);
    }
    double widest = rint(full_height * ratios[1]), highest = rint(full_width / ratios[0]);
    if (!isfinite(widest + highest)) return false;
    int width = fmax(1, fmin(full_width, widest)), height = fmax(1, fmin(full_height, highest));
    return crop(plan, (full_width - width) / 2, (full_height - height) / 2, width, height);
}

static bool apply(struct plan *plan, const struct step *step, struct twister *twister) {
    int width = step->width, height = step->height;
    switch (step->kind) {
    case RESIZE: return resize(plan, width, height, step->filter);
    case RESIZE_SHORTER: return resize_shorter(plan, step);
    case CENTER_CROP:
        return crop(plan, rint((plan->x.size - width) / 2.0), rint((plan->y.size - height) / 2.0), width, height);
    case RANDOM_CROP: return crop_anywhere(plan, width, height, twister);
    case RANDOM_RESIZED_CROP:
        return crop_at_random(plan, step, twister) && resize(plan, width, height, step->filter);
    case FLIP_X: plan->x.flip_after ^= draw(twister) < step->p; return true;
    case FLIP_Y: plan->y.flip_after ^= draw(twister) < step->p; return true;
    }
    return false;
}

bool make_plan(struct plan *plan, int width, int height, const struct step *steps, size_t count,
               uint64_t seed) {
    struct twister twister;
    seed_twister(&twister, seed);
    *plan = (struct plan){{0, width, false, width, 0, width, false},
                          {0, height, false, height, 0, height, false}, false, NEAREST};
    for (size_t n = 0; n < count; n++)
        if (!apply(plan, steps + n, &twister)) return false;
    return true;
}

void needed_range(const struct axis *axis, enum filter filter, int *low, int *high) {
    static const double SUPPORT[] = {[NEAREST] = 0.5, [BOX] = 0.5,     [BILINEAR] = 1,
                                     [HAMMING] = 1,   [BICUBIC] = 2, [LANCZOS] = 3};
    int from = axis->offset, to = axis->offset + axis->size;
    if (axis->scaled != axis->length) {
        double scale = (double)axis->length / axis->scaled, reach = SUPPORT[curve_of(filter)] * fmax(scale, 1) + 1;
        from = fmax(0, floor(from * scale - reach));
        to = fmin(axis->length, ceil(to * scale + reach));
    }
    *low = axis->start + (axis->flip_before ? axis->length - to : from);
    *high = axis->start + (axis->flip_before ? axis->length - from : to);
}
