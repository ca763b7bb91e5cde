#include "lookup.h"

#include <string.h>

/* All but `job` are constants in each caller, so the copies become single moves. */
INLINE void look_up_as(const struct lookup *job, size_t channels, size_t bytes, bool planes) {
    const uint8_t *restrict pixels = job->pixels, *restrict table = job->table;
    uint8_t *restrict out = job->out;
    const size_t area = job->area;
    for (size_t i = 0; i < area; i++)
        for (size_t channel = 0; channel < channels; channel++) {
            size_t at = planes ? channel * area + i : i * channels + channel;
            size_t entry = 256 * channel + pixels[i * channels + channel];
            memcpy(out + at * bytes, table + entry * bytes, bytes);
        }
}

INLINE void look_up_entries(const struct lookup *job, size_t bytes) {
    if (job->channels == 1) look_up_as(job, 1, bytes, false);
    else if (job->planes) look_up_as(job, 3, bytes, true);
    else look_up_as(job, 3, bytes, false);
}

void look_up(const struct lookup *job) {
    switch (job->entry_bytes) {
    case 1: look_up_entries(job, 1); break;
    case 2: look_up_entries(job, 2); break;
    case 4: look_up_entries(job, 4); break;
    default: look_up_entries(job, 8);
    }
}
