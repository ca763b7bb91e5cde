#include "huffman.h"

INLINE void set_pair(struct pairs *pairs, unsigned at, struct symbol both, unsigned first_advance, int8_t first_value) {
    pairs->next_window[at] = WINDOW << 8 | (64 - WINDOW - both.bits);
    pairs->bits[at] = both.bits, pairs->advance[at] = both.advance, pairs->offset[at] = both.offset;
    pairs->first_advance[at] = first_advance, pairs->first_value[at] = first_value;
}

/* `widths` has the number of a window's bits that settle its symbol. */
static void build_pairs(struct huffman *table, const uint8_t *widths) {
    for (unsigned at = 0; at < 1 << WINDOW;) {
        struct symbol first = table->symbols[at];
        if (first.advance >= END_OF_BLOCK || first.bits > 8) { /* its value must fit a byte */
            set_pair(&table->pairs, at++, first, 1, 0);
            continue;
        }
        unsigned left = WINDOW - first.bits, raw = at >> left;
        for (unsigned rest = 0; rest < 1 << WINDOW; rest += 1 << first.bits) {
            struct symbol second = table->symbols[rest];
            struct symbol both = {
                first.bits + second.bits,
                second.advance == END_OF_BLOCK ? END_OF_BLOCK : first.advance + second.advance,
                (uint16_t)(second.offset - (raw << second.bits)),
            };
            bool fits = widths[rest] <= left && both.bits <= MOST_BITS;
            if (fits) set_pair(&table->pairs, at++, both, first.advance, (int8_t)(raw + first.offset));
            else set_pair(&table->pairs, at++, first, 1, 0);
        }
    }
}

void build_huffman(struct huffman *table, const uint8_t *counts, const uint8_t *values, bool is_dc) {
    table->values = values, table->is_dc = is_dc;
    for (unsigned length = 1, code = 0, index = 0; length <= 16; length++, code <<= 1) {
        table->index_less_code[length] = index - code;
        index += counts[length], code += counts[length];
        table->limits[length] = code << (16 - length);
    }
    uint8_t widths[1 << WINDOW];
    memset(widths, WINDOW, sizeof widths);
    unsigned at = 0; /* codes count upwards, so their windows follow one another */
    for (unsigned length = 1; length < WINDOW; length++)
        for (unsigned n = 0; n < 2u * counts[length] && at < 1 << WINDOW; n++) { /* for each sign */
            unsigned end = at + (1 << (WINDOW - length - 1));
            struct symbol symbol = make_symbol(table, at >> (WINDOW - length), length, n % 2);
            if (symbol.bits > MOST_BITS) symbol = NO_SYMBOL;
            else memset(widths + at, length + (symbol.bits > length), end - at);
            for (; at < end; at++) table->symbols[at] = symbol;
        }
    for (; at < 1 << WINDOW; at++) table->symbols[at] = NO_SYMBOL;
    if (!is_dc) build_pairs(table, widths);
}
