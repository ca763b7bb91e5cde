/* The look-up tables for the Huffman codes of one DEFLATE block (RFC 1951). */
#pragma once

#include "simd.h"

enum { LITERAL_BITS = 12, DISTANCE_BITS = 8, LONGEST_CODE = 15 };
enum { END_OF_BLOCK = 256, LITERAL_SYMBOLS = 288, DISTANCE_SYMBOLS = 32, NO_SYMBOL = 999 };

/* A canonical Huffman code. */
struct prefix_code {
    uint16_t counts[LONGEST_CODE + 1]; /* of the codes of each length */
    uint16_t symbols[LITERAL_SYMBOLS]; /* in the order of their codes */
};

/* The low six bits of a step are the number of bits that it takes from the stream. */
enum { STEP_BITS = 63, STEP_MATCH = 64, STEP_SLOW = 128 };

/* A photograph is mostly literals of 3 to 6 bits, so one look-up decodes several symbols: up to
   three literals, or up to two literals and the length of a match. Each look-up must wait for the
   step before it, so the steps have a small array of their own, which stays in the L1 cache. */
struct inflate_tables {
    uint8_t steps[1 << LITERAL_BITS];
    /* From the low byte: the literals, a match's length - 3 in byte 2, the number of literals. */
    uint32_t outputs[1 << LITERAL_BITS];
    /* From the low byte: the step with the extra bits, the code's bits, 16 bits of base distance. */
    uint32_t distances[1 << DISTANCE_BITS];
    struct prefix_code literal_code, distance_code; /* for the entries with STEP_SLOW */
};

/* A length or a distance is `base` plus the number in the next `extra_bits` bits. */
struct range {
    unsigned base, extra_bits;
};

static inline bool is_length(unsigned symbol) { return symbol > END_OF_BLOCK && symbol < 286; }

static inline struct range length_range(unsigned symbol) {
    unsigned n = symbol - 257, extra_bits = n / 4 - 1;
    if (n < 4 || n == 28) return (struct range){n < 4 ? 3 + n : 258, 0};
    return (struct range){3 + ((4 + n % 4) << extra_bits), extra_bits};
}

/* An entry of `distances`. It is STEP_SLOW if the symbol is no distance. */
static inline uint32_t distance_entry(unsigned symbol, unsigned code_bits) {
    if (symbol >= 30) return STEP_SLOW;
    unsigned extra_bits = symbol < 2 ? 0 : symbol / 2 - 1;
    unsigned base = 1 + (symbol < 2 ? symbol : (2 + symbol % 2) << extra_bits);
    return base << 16 | code_bits << 8 | (code_bits + extra_bits);
}

/* Decodes the symbol at the low end of `bits`, one bit at a time. It may be NO_SYMBOL. */
static inline unsigned find_symbol(const struct prefix_code *code, uint64_t bits, unsigned *length) {
    unsigned rank = 0, shorter = 0; /* `rank` counts from the first code of this length */
    for (*length = 1; *length <= LONGEST_CODE; ++*length, bits >>= 1) {
        unsigned count = code->counts[*length];
        rank = 2 * rank + (bits & 1);
        if (rank < count) return code->symbols[shorter + rank];
        rank -= count, shorter += count;
    }
    return NO_SYMBOL;
}

/* These take each symbol's code length, and return false for the codes that zlib refuses. */
bool make_prefix_code(struct prefix_code *code, const uint8_t *lengths, unsigned symbols, bool may_be_short);
bool make_inflate_tables(struct inflate_tables *tables, const uint8_t *lengths, unsigned literals,
                         unsigned distances);
