#include "jpeg_entries.h"

#include <string.h>

enum { DC_BITS = 12, POSITION_BITS = 64 - 3 * DC_BITS, DC_BIAS = 1 << (DC_BITS - 1) };

bool pack_entry_point(struct entry_point point, uint64_t *packed) {
    bool fits = point.bit < (size_t)1 << POSITION_BITS;
    *packed = point.bit;
    for (int n = 0; n < 3; n++) {
        uint16_t biased = point.dc[n] + DC_BIAS;
        fits &= biased < 1 << DC_BITS;
        *packed = *packed << DC_BITS | biased;
    }
    return fits;
}

struct entry_point unpack_entry_point(uint64_t packed) {
    struct entry_point point = {.bit = packed >> 3 * DC_BITS};
    for (int n = 3; n--; packed >>= DC_BITS) point.dc[n] = packed % (1 << DC_BITS) - DC_BIAS;
    return point;
}

/* Both halves of a product, so that each bit of a factor reaches every bit. */
INLINE uint64_t mix(uint64_t a, uint64_t b) {
#ifdef __SIZEOF_INT128__
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
#else
    return a * b ^ ((a >> 32) * (b >> 32) + ((a >> 32) * (uint32_t)b >> 32) + ((b >> 32) * (uint32_t)a >> 32));
#endif
}

enum { LANES = 4, STRIPE = 16 * LANES };

/* The fractions of the square roots of the first primes. */
static const uint64_t KEYS[LANES] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B,
                                     0xA54FF53A5F1D36F1};

INLINE void absorb(uint64_t *lanes, const uint8_t *stripe) {
    for (int n = 0; n < LANES; n++) {
        uint64_t a, b;
        memcpy(&a, stripe + 16 * n, 8), memcpy(&b, stripe + 16 * n + 8, 8);
        b ^= lanes[n];
        lanes[n] = mix(a ^ KEYS[n], b) + b; /* a factor of zero must not erase what came before */
    }
}

/* It guards against accidents. It is not cryptographic. */
static uint64_t hash(const uint8_t *data, size_t length, uint64_t seed) {
    uint64_t lanes[LANES], result = length;
    for (int n = 0; n < LANES; n++) lanes[n] = seed ^ KEYS[(n + 1) % LANES];
    for (; length >= STRIPE; data += STRIPE, length -= STRIPE) absorb(lanes, data);
    uint8_t last[STRIPE] = {0};
    absorb(lanes, memcpy(last, data, length));
    for (int n = 0; n < LANES; n++) result = mix(result ^ lanes[n], KEYS[1]);
    return result;
}

static uint64_t digest(const struct entry_points *points, struct bytes file) {
    return hash(file.start, file.length, hash((const uint8_t *)points->packed, 8 * points->count, 0));
}

void seal_entry_points(struct entry_points *points, size_t count, struct bytes file) {
    points->file_length = file.length, points->count = count;
    points->digest = digest(points, file);
}

bool load_entry_points(struct entry_points *points, size_t count, struct bytes file, struct bytes record) {
    points->count = count;
    if (record.length != entry_points_size(points)) return false;
    memcpy(points, record.start, record.length);
    return points->count == count && points->file_length == file.length &&
           points->digest == digest(points, file);
}
