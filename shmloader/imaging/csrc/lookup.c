#include "lookup.h"

#include <string.h>

/* All but `job` are constants in each caller, so the copies become single moves. */
INLINE void look_up_as(const struct lookup *job, size_t channels, size_t bytes, bool planes) {
    const uint8_t *restrict pixels = job->pixels, *restrict table = job->table;
    uint8_t *restrict out = job->out;
    const size_t area = job->area, plane = job->plane;
    for (size_t i = 0; i < area; i++)
        for (size_t channel = 0; channel < channels; channel++) {
            size_t at = planes ? channel * plane + i : i * channels + channel;
            size_t entry = 256 * channel + pixels[i * channels + channel];
            memcpy(out + at * bytes, table + entry * bytes, bytes);
        }
}

/* Three planes of 16-bit entries. The stores limit the speed, so each writes four entries. */
static void look_up_half_planes(const struct lookup *job) {
    const size_t area = job->area;
    for (size_t channel = 0; channel < 3; channel++) {
        const uint8_t *restrict pixels = job->pixels + channel;
        const uint8_t *restrict table = (const uint8_t *)job->table + 512 * channel;
        uint8_t *restrict out = (uint8_t *)job->out + 2 * channel * job->plane;
        size_t i = 0;
        for (; i + 4 <= area; i += 4) {
            uint16_t four[4];
            for (size_t k = 0; k < 4; k++) memcpy(four + k, table + 2 * (size_t)pixels[3 * (i + k)], 2);
            memcpy(out + 2 * i, four, sizeof four);
        }
        for (; i < area; i++) memcpy(out + 2 * i, table + 2 * (size_t)pixels[3 * i], 2);
    }
}

INLINE void look_up_entries(const struct lookup *job, size_t bytes) {
    if (job->channels == 1) look_up_as(job, 1, bytes, false);
    else if (job->plane && bytes == 2) look_up_half_planes(job);
    else if (job->plane) look_up_as(job, 3, bytes, true);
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
