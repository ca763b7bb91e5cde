/* The Mersenne Twister, seeded and read as Python's random.Random does. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { TWISTER_WORDS = 624 };

struct twister {
    uint32_t words[TWISTER_WORDS];
    int next;
};

/* The generator's standard seeding from an array, for a key of one or two words. */
void seed_words(uint32_t *words, const uint32_t *key, int length);

/* random.Random(seed) */
void seed_twister(struct twister *twister, uint64_t seed);

/* Random.random() */
double draw(struct twister *twister);
