#include "unfilter.h"

#include <stdlib.h>

INLINE int paeth(int left, int up, int corner) {
    int to_left = abs(up - corner), to_up = abs(left - corner);
    int to_corner = abs(left + up - 2 * corner);
    int other = to_up <= to_corner ? up : corner, to_other = to_up <= to_corner ? to_up : to_corner;
    return to_left <= to_other ? left : other;
}

/* The row's filter is the byte before it. */
static void unfilter_row(uint8_t *row, const uint8_t *above, size_t step, size_t columns) {
    int filter = row[-1];
    size_t i = 0, end = columns * step;
    for (; i < step; i++) /* nothing to the left counts as zero */
        row[i] += filter == FILTER_AVERAGE ? above[i] / 2 : filter >= FILTER_UP ? above[i] : 0;
    switch (filter) {
    case FILTER_SUB:
        for (; i < end; i++) row[i] += row[i - step];
        break;
    case FILTER_UP:
        for (; i < end; i++) row[i] += above[i];
        break;
    case FILTER_AVERAGE:
        for (; i < end; i++) row[i] += (row[i - step] + above[i]) / 2;
        break;
    case FILTER_PAETH:
        for (; i < end; i++) row[i] += paeth(row[i - step], above[i], above[i - step]);
    }
}

bool unfilter(struct scanlines image, size_t first, size_t rows, size_t columns, enum simd simd) {
    uint8_t *zeros = first ? NULL : calloc(image.stride, 1);
    if (!first && !zeros) return false;
    for (size_t y = first; y < rows;) {
        uint8_t *row = image.bytes + y * image.stride + 1;
        const uint8_t *above = y ? row - image.stride : zeros;
#if defined(BUILD_AVX2) || defined(BUILD_NEON)
        if (simd && image.channels != 2 && rows - y > 2) {
            int count = rows - y < STRIP_ROWS ? rows - y : STRIP_ROWS;
            unfilter_strip(row, above, image.stride, count, columns, image.channels);
            y += count;
            continue;
        }
#endif
        unfilter_row(row, above, image.channels, columns);
        y++;
    }
    free(zeros);
    return true;
}
