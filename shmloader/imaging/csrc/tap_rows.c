#include "tap_rows.h"

#include <stdlib.h>
#include <string.h>

enum { PLACES = 2048, MOST_KEPT_WORDS = 2048 };

/* A place is filled once and never changed, so threads and forks need no lock. */
static struct tap_rows *kept[PLACES];

static struct tap_rows *make_rows(const struct axis *axis, enum filter filter) {
    struct taps taps;
    struct tap_rows *rows = NULL;
    if (make_taps(&taps, axis, filter)) {
        size_t size = taps.size;
        int count = 0;
        for (size_t n = 0; n < size; n++) count = taps.count[n] > count ? taps.count[n] : count;
        if ((rows = malloc(sizeof *rows + (count + 1) * size * sizeof(int32_t)))) {
            *rows = (struct tap_rows){*axis, filter, false, taps.low, taps.high, count};
            for (size_t n = 0; n < size; n++) rows->words[n] = taps.first[n] - taps.low;
            for (int tap = 0; tap < count; tap++)
                for (size_t n = 0; n < size; n++)
                    rows->words[(tap + 1) * size + n] = tap_weight(taps.weights + n * taps.pairs, tap);
        }
    }
    free_taps(&taps);
    return rows;
}

struct tap_rows *get_tap_rows(struct axis axis, enum filter filter) {
    axis.start = 0;
    size_t hash = 2 * ((size_t)axis.length + 521 * (size_t)axis.scaled) + (axis.flip_before != axis.flip_after);
    struct tap_rows **place = kept + hash % PLACES, *found = __atomic_load_n(place, __ATOMIC_ACQUIRE);
    if (found && found->filter == filter && !memcmp(&found->axis, &axis, sizeof axis)) return found;
    struct tap_rows *rows = make_rows(&axis, filter);
    if (rows && !found && words_in(rows) <= MOST_KEPT_WORDS) {
        rows->is_kept = true;
        if (!__atomic_compare_exchange_n(place, &found, rows, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            rows->is_kept = false;
    }
    return rows;
}

void release_tap_rows(struct tap_rows *rows) {
    if (rows && !rows->is_kept) free(rows);
}
