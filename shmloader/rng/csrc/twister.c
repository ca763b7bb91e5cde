#include "twister.h"

static uint32_t folded(uint32_t word) { return word ^ word >> 30; }

void seed_words(uint32_t *words, const uint32_t *given, int length) {
    uint32_t key[2] = {given[0], length == 2 ? given[1] + 1 : given[0]}; /* each plus its place */
    uint32_t initial = 19650218, last = initial;
    for (int n = 1; n < TWISTER_WORDS; n++) {
        initial = 1812433253 * folded(initial) + n;
        words[n] = last = (initial ^ folded(last) * 1664525) + key[(n - 1) % 2];
    }
    words[1] = last = (words[1] ^ folded(last) * 1664525) + key[(TWISTER_WORDS - 1) % 2];
    for (int n = 2; n < TWISTER_WORDS; n++) words[n] = last = (words[n] ^ folded(last) * 1566083941) - n;
    words[1] = (words[1] ^ folded(last) * 1566083941) - 1;
    words[0] = 0x80000000;
}

/* Python's key is the seed's 32-bit words, from the lowest, without leading zeros. */
void seed_twister(struct twister *twister, uint64_t seed) {
    seed_words(twister->words, (uint32_t[]){seed, seed >> 32}, seed >> 32 ? 2 : 1);
    twister->next = 0;
}

/* Each word is renewed only when it is needed, because a sample draws few numbers. */
static uint32_t next_word(struct twister *twister) {
    uint32_t *words = twister->words;
    int n = twister->next;
    twister->next = (n + 1) % TWISTER_WORDS;
    uint32_t pair = (words[n] & 0x80000000) | (words[twister->next] & 0x7FFFFFFF);
    uint32_t word = words[n] = words[(n + 397) % TWISTER_WORDS] ^ pair >> 1 ^ (pair & 1 ? 0x9908B0DF : 0);
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C5680;
    word ^= word << 15 & 0xEFC60000;
    return word ^ word >> 18;
}

double draw(struct twister *twister) {
    uint64_t high = next_word(twister) >> 5, low = next_word(twister) >> 6;
    return (double)(high << 26 | low) / (double)(1ull << 53);
}
