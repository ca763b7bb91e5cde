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

static void build_leaps(struct huffman *table, const uint8_t *code_lengths) {
    for (unsigned start = 0; start < 1 << WINDOW; start++) {
        struct leap leap = {0, 0, 0, 0};
        while (leap.bits < WINDOW && leap.advance != END_OF_BLOCK) {
            unsigned at = (start << leap.bits) & ((1 << WINDOW) - 1);
            struct symbol next = table->symbols[at];
            if (next.advance == TOO_LONG || leap.bits + code_lengths[at] > WINDOW ||
                leap.bits + next.bits > MOST_BITS || leap.advance >= 40)
                break;
            leap.bits += next.bits;
            leap.advance_before_last = leap.advance;
            leap.advance = next.advance == END_OF_BLOCK ? END_OF_BLOCK : leap.advance + next.advance;
        }
        if (!leap.bits) leap.advance = TOO_LONG;
        table->leaps[start] = leap;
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
