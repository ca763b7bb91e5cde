/* Reads the Huffman-coded blocks of a sequential JPEG, or passes over them faster still. */
#pragma once

#include <string.h>

#include "simd.h"

#define WINDOW 11 /* bits that one table look-up sees */

enum {
    END_OF_BLOCK = 64, /* as an advance: past the last coefficient from anywhere */
    TOO_LONG = 255,    /* as an advance: the window does not settle this symbol */
    MOST_BITS = 22,    /* in one table entry, so that a refill lasts for two and a look-up */
};

/* One symbol: a code, and the bits of a value after it. */
struct symbol {
    uint8_t bits, advance; /* both parts' length; the zeros before the coefficient, plus one */
    uint16_t offset;       /* added to those bits, this gives the coefficient */
};

/* As many symbols as start in the window, for when their values do not matter. */
struct leap {
    uint8_t bits, advance, advance_before_last, unused;
};

struct huffman {
    struct symbol symbols[1 << WINDOW];
    struct leap leaps[1 << WINDOW];
    const uint8_t *counts, *values; /* as in the file: counts[n] codes have n bits */
    bool is_dc;
};

/* The table must be one that libjpeg has accepted. Leaps are needed only by skip_ac. */
void build_huffman(struct huffman *table, const uint8_t *counts, const uint8_t *values, bool is_dc,
                   bool with_leaps);

/* The symbol at the top of `bits`, found the slow way. Its advance is TOO_LONG if there is none. */
struct symbol long_symbol(const struct huffman *table, uint64_t bits);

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

INLINE void drop(struct bit_reader *reader, unsigned bits) {
    reader->bits <<= bits & 63;
    reader->count -= bits;
}

INLINE int16_t take(struct bit_reader *reader, struct symbol symbol) {
    uint64_t raw = reader->bits >> (-symbol.bits & 63);
    drop(reader, symbol.bits);
    return (int16_t)(raw + symbol.offset);
}

extern const uint8_t ZIGZAG[64];

/* These return false for damaged data. Each needs a window's worth of bits, and leaves one. */

INLINE bool read_dc(struct bit_reader *reader, const struct huffman *table, uint16_t *dc) {
    struct symbol symbol = table->symbols[window(reader)];
    refill(reader);
    if (symbol.advance == TOO_LONG) symbol = long_symbol(table, reader->bits);
    *dc += take(reader, symbol);
    return symbol.advance != TOO_LONG;
}

/* The coefficients after number `k`, into a zeroed block or, if that is NULL, nowhere. */
INLINE bool read_ac(struct bit_reader *reader, const struct huffman *table, unsigned k,
                    int16_t *block) {
    for (;;) {
        struct symbol symbol;
        for (int turn = 0; turn < 2; turn++) {
            symbol = table->symbols[window(reader)];
            if (turn == 0) refill(reader); /* after the look-up, which need not wait for it */
            if (k + symbol.advance >= 63) goto unusual; /* the loop's only branch on the data */
            k += symbol.advance;
            int16_t value = take(reader, symbol);
            if (block) block[ZIGZAG[k]] = value;
        }
        continue;
    unusual:
        if (symbol.advance == TOO_LONG) {
            refill(reader);
            symbol = long_symbol(table, reader->bits);
        }
        int16_t value = take(reader, symbol);
        k += symbol.advance;
        if (k > 63) return symbol.advance == END_OF_BLOCK;
        if (block) block[ZIGZAG[k]] = value;
        if (k == 63) return true;
    }
}

INLINE bool skip_ac(struct bit_reader *reader, const struct huffman *table) {
    for (unsigned k = 0;;)
        for (int turn = 0; turn < 2; turn++) {
            struct leap leap = table->leaps[window(reader)];
            if (turn == 0) refill(reader);
            if (k + leap.advance >= 63) {
                /* A full block has no end mark, and what follows it is not for this table. */
                if (leap.advance != END_OF_BLOCK || k + leap.advance_before_last >= 63)
                    return read_ac(reader, table, k, NULL);
                drop(reader, leap.bits);
                return true;
            }
            k += leap.advance;
            drop(reader, leap.bits);
        }
}
