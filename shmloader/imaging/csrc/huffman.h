/* Reads the Huffman-coded blocks of a sequential JPEG, up to two symbols for each look-up. */
#pragma once

#include <string.h>

#include "simd.h"

#define WINDOW 10 /* bits that one table look-up sees */

enum {
    END_OF_BLOCK = 64, /* as an advance: past the last coefficient from anywhere */
    TOO_LONG = 255,    /* as an advance: the window does not settle this symbol */
    MOST_BITS = 22,    /* in one table entry, so that a refill lasts for two and a look-up */
    SHORTEST_LONG_CODE = MOST_BITS - 14, /* with a value of 15 bits, it is too long for an entry */
};

/* One symbol: a code, and the bits of a value after it. */
struct symbol {
    uint8_t bits, advance; /* both parts' length; the zeros before the coefficient, plus one */
    uint16_t offset;       /* added to those bits, this gives the coefficient */
};

/* For each window: a symbol that lies within it, and one that starts there. If the window settles
   only one symbol, that is the second, and the first is a zero that changes nothing. An array for
   each field lets a look-up be one instruction. */
struct pairs {
    uint16_t next_window[1 << WINDOW]; /* the lowest bit of the window after the pair, plus 256 times WINDOW */
    uint8_t bits[1 << WINDOW], advance[1 << WINDOW]; /* of both */
    uint16_t offset[1 << WINDOW];                    /* for the second's value */
    uint8_t first_advance[1 << WINDOW];
    int8_t first_value[1 << WINDOW];
};

struct huffman {
    struct pairs pairs; /* not for DC */
    struct symbol symbols[1 << WINDOW];
    /* For each length: the first 16 bits that are past its codes, and a code's place in `values`. */
    uint32_t limits[17], index_less_code[17];
    const uint8_t *values;
    bool is_dc;
};

/* The table must be one that libjpeg has accepted. As in the file, counts[n] codes have n bits. */
void build_huffman(struct huffman *table, const uint8_t *counts, const uint8_t *values, bool is_dc);

/* A value's first bit is 1 if it is positive. A negative one is stored as its complement. */
INLINE struct symbol make_symbol(const struct huffman *table, unsigned code, unsigned length, bool positive) {
    unsigned meaning = table->values[table->index_less_code[length] + code];
    unsigned size = meaning & 15, zeros = meaning >> 4;
    bool ends = !table->is_dc & (size == 0) & (zeros != 15);
    unsigned offset = -(code << size) - (((1u << size) - 1) & (positive - 1u));
    return (struct symbol){length + size, ends ? END_OF_BLOCK : zeros + 1, (uint16_t)offset};
}

#define NO_SYMBOL ((struct symbol){0, TOO_LONG, 0})

/* The symbol at the top of `bits`, if the window does not settle it. There may be none. */
INLINE struct symbol long_symbol(const struct huffman *table, uint64_t bits) {
    unsigned length = SHORTEST_LONG_CODE;
    for (unsigned n = SHORTEST_LONG_CODE; n <= 16; n++) length += bits >> 48 >= table->limits[n];
    if (length > 16) return NO_SYMBOL;
    return make_symbol(table, bits >> (64 - length), length, bits << length >> 63);
}

/* Over bytes with the stuffing removed, and enough padding after them. */
struct bit_reader {
    const uint8_t *next;
    uint64_t bits; /* from the top */
    unsigned count;
};

/* Brings the count to at least 56, without a branch. */
INLINE void refill(struct bit_reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

INLINE size_t window(const struct bit_reader *reader) { return reader->bits >> (64 - WINDOW); }

/* Each look-up waits for this, so it matters that BEXTR does it in one step. */
INLINE size_t window_after(const struct bit_reader *reader, uint64_t next_window, bool has_bmi) {
#ifdef BUILD_AVX2
    if (has_bmi) { /* the intrinsic is not allowed in a function that is also built without BMI */
        size_t result;
        __asm__("bextr %2, %1, %0" : "=r"(result) : "r"(reader->bits), "r"(next_window) : "cc");
        return result;
    }
#endif
    (void)has_bmi;
    return reader->bits >> (next_window & 63) & ((1 << WINDOW) - 1);
}

INLINE void drop(struct bit_reader *reader, unsigned bits) {
    reader->bits <<= bits & 63;
    reader->count -= bits;
}

INLINE struct bit_reader reader_at(const uint8_t *start, size_t bit) {
    struct bit_reader reader = {start + bit / 8, 0, 0};
    refill(&reader);
    drop(&reader, bit % 8);
    return reader;
}

INLINE int16_t take(struct bit_reader *reader, const struct symbol *symbol) {
    uint64_t raw = reader->bits >> (-symbol->bits & 63);
    drop(reader, symbol->bits);
    return (int16_t)(raw + symbol->offset);
}

INLINE struct symbol next_symbol(struct bit_reader *reader, const struct huffman *table) {
    struct symbol symbol = table->symbols[window(reader)];
    refill(reader); /* after the look-up, which need not wait for it */
    return __builtin_expect(symbol.advance == TOO_LONG, 0) ? long_symbol(table, reader->bits) : symbol;
}

/* These return false for damaged data. Each needs a window's worth of bits, and leaves one. */

INLINE bool read_dc(struct bit_reader *reader, const struct huffman *table, uint16_t *dc) {
    struct symbol symbol = next_symbol(reader, table);
    *dc += take(reader, &symbol);
    return symbol.advance != TOO_LONG;
}

/* A block's other coefficients, to their `places` in a zeroed block or, if that is NULL, nowhere. */
INLINE bool read_ac(struct bit_reader *reader, const struct huffman *table, const uint8_t *places,
                    int16_t *block, bool has_bmi) {
    const struct pairs *pairs = &table->pairs;
    for (size_t k = 0, at = window(reader);;) {
        for (int turn = 0; turn < 2; turn++) {
            uint64_t next_window = pairs->next_window[at];
            if (turn == 0) refill(reader);
            if (k + pairs->advance[at] >= 63) goto unusual; /* the loop's only branch on the data */
            size_t next = window_after(reader, next_window, has_bmi), first = k + pairs->first_advance[at];
            k += pairs->advance[at];
            int16_t value = (int16_t)((reader->bits >> ((next_window + WINDOW) & 63)) + pairs->offset[at]);
            drop(reader, pairs->bits[at]);
            if (block) block[places[first]] = pairs->first_value[at], block[places[k]] = value;
            at = next;
        }
        continue;
    unusual:
        /* A full block has no end mark, and what follows it is not for this table. */
        if (pairs->advance[at] == END_OF_BLOCK && k + pairs->first_advance[at] < 63) {
            if (block) block[places[k + pairs->first_advance[at]]] = pairs->first_value[at];
            drop(reader, pairs->bits[at]);
            return true;
        }
        struct symbol symbol = next_symbol(reader, table);
        int16_t value = take(reader, &symbol);
        k += symbol.advance;
        if (k > 63) return symbol.advance == END_OF_BLOCK;
        if (block) block[places[k]] = value;
        if (k == 63) return true;
        at = window(reader);
    }
}
