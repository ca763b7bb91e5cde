#include "huffman.h"

const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

static const struct symbol NO_SYMBOL = {0, TOO_LONG, 0};

/* A value's first bit is 1 if it is positive. A negative one is stored as its complement. */
static struct symbol make_symbol(const struct huffman *table, unsigned code, unsigned length,
                                 unsigned meaning, bool positive) {
    unsigned size = meaning & 15, zeros = meaning >> 4;
    bool ends = !table->is_dc && size == 0 && zeros != 15;
    unsigned offset = -(code << size) - (positive ? 0 : (1u << size) - 1);
    return (struct symbol){length + size, ends ? END_OF_BLOCK : zeros + 1, (uint16_t)offset};
}

struct symbol long_symbol(const struct huffman *table, uint64_t bits) {
    unsigned first = 0, index = 0;
    for (unsigned length = 1; length <= 16; length++) {
        unsigned code = bits >> (64 - length), count = table->counts[length];
        if (code - first < count) {
            bool positive = bits << length >> 63;
            return make_symbol(table, code, length, table->values[index + code - first], positive);
        }
        index += count;
        first = (first + count) << 1;
    }
    return NO_SYMBOL;
}

INLINE struct leap join(struct symbol first, struct leap rest) {
    struct leap alone = {first.bits, first.advance, 0, 0};
    bool ends = rest.advance == END_OF_BLOCK;
    unsigned bits = first.bits + rest.bits, before_last = first.advance + rest.advance_before_last;
    unsigned advance = ends ? END_OF_BLOCK : first.advance + rest.advance;
    bool fits = bits <= MOST_BITS && (ends ? before_last : advance) < 63;
    return fits ? (struct leap){bits, advance, before_last, 0} : alone;
}

/* A leap is one symbol and then a leap in the narrower window that is left, so the tables for
   all widths are built in turn. That for width w is kept from entry 2^w of `narrower`. */
static void build_leaps(struct huffman *table, const uint8_t *code_lengths) {
    struct leap narrower[1 << WINDOW];
    for (unsigned width = 0; width <= WINDOW; width++) {
        struct leap *leaps = width == WINDOW ? table->leaps : narrower + (1 << width);
        for (unsigned at = 0; at < 1u << width;) {
            unsigned entry = at << (WINDOW - width);
            struct symbol first = table->symbols[entry];
            if (first.advance == TOO_LONG || code_lengths[entry] > width) {
                leaps[at++] = (struct leap){0, TOO_LONG, 0, 0};
                continue;
            }
            unsigned count = first.bits < width ? 1 << (width - first.bits) : 1;
            const struct leap *rest = narrower + count;
            for (unsigned n = 0; n < count; n++) leaps[at++] = join(first, rest[n]);
        }
    }
}

void build_huffman(struct huffman *table, const uint8_t *counts, const uint8_t *values, bool is_dc,
                   bool with_leaps) {
    uint8_t code_lengths[1 << WINDOW];
    table->counts = counts, table->values = values, table->is_dc = is_dc;
    unsigned at = 0; /* codes count upwards, so their windows follow one another */
    for (unsigned length = 1; length < WINDOW; length++)
        for (unsigned n = 0; n < counts[length] && at < 1 << WINDOW; n++, values++) {
            unsigned code = at >> (WINDOW - length), half = 1 << (WINDOW - length - 1);
            memset(code_lengths + at, length, 2 * half);
            for (int positive = 0; positive < 2; positive++) {
                struct symbol symbol = make_symbol(table, code, length, *values, positive);
                if (symbol.bits > MOST_BITS) symbol = NO_SYMBOL;
                for (unsigned end = at + half; at < end; at++) table->symbols[at] = symbol;
            }
        }
    for (; at < 1 << WINDOW; at++) table->symbols[at] = NO_SYMBOL;
    if (with_leaps) build_leaps(table, code_lengths);
}
