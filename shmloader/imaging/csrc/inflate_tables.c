/* A table for n bits is two copies of the table for n - 1 bits, with the entries of exactly n bits
   written over them. So each entry is computed once, however often it occurs in the table. */
#include "inflate_tables.h"

#include <string.h>

bool make_prefix_code(struct prefix_code *code, const uint8_t *lengths, unsigned symbols, bool may_be_short) {
    memset(code->counts, 0, sizeof code->counts);
    for (unsigned symbol = 0; symbol < symbols; symbol++) code->counts[lengths[symbol]]++;
    unsigned next[LONGEST_CODE + 1], used = 0;
    int unused = 1;
    for (int length = 1; length <= LONGEST_CODE; length++) {
        next[length] = used;
        used += code->counts[length];
        unused = 2 * unused - code->counts[length];
    }
    for (unsigned symbol = 0; symbol < symbols; symbol++)
        if (lengths[symbol]) code->symbols[next[lengths[symbol]]++] = symbol;
    return unused == 0 || (may_be_short && used <= 1 && used == code->counts[1]);
}

/* The stream has a code's first bit lowest, so codes are counted with their bits reversed. */
static unsigned next_code(unsigned code, unsigned length) {
    unsigned zeros = ~code & ((1u << length) - 1), highest = 1u << (31 - __builtin_clz(zeros | 1));
    return (code & (highest - 1)) | highest;
}

static void fill_distances(struct inflate_tables *tables) {
    const uint16_t *symbol = tables->distance_code.symbols;
    uint32_t *entries = tables->distances;
    entries[0] = STEP_SLOW;
    for (unsigned bits = 1, code = 0; bits <= DISTANCE_BITS; bits++) {
        memcpy(entries + (1 << (bits - 1)), entries, sizeof *entries << (bits - 1));
        for (unsigned n = tables->distance_code.counts[bits]; n--; code = next_code(code, bits))
            entries[code] = distance_entry(*symbol++, bits);
    }
}

/* The literals or the lengths, by their number of bits. A length includes its extra bits. */
struct alphabet {
    unsigned counts[LITERAL_BITS + 1];
    struct letter {
        uint16_t code, value;
    } letters[LITERAL_BITS + 1][257]; /* the length 258 can be written in two ways */
};

static void add_letter(struct alphabet *alphabet, unsigned bits, unsigned code, unsigned value) {
    alphabet->letters[bits][alphabet->counts[bits]++] = (struct letter){code, value};
}

static void sort_letters(const struct prefix_code *from, struct alphabet *literals,
                         struct alphabet *lengths) {
    memset(literals->counts, 0, sizeof literals->counts);
    memset(lengths->counts, 0, sizeof lengths->counts);
    const uint16_t *symbol = from->symbols;
    for (unsigned bits = 1, code = 0; bits <= LITERAL_BITS; bits++)
        for (unsigned n = from->counts[bits]; n--; code = next_code(code, bits), symbol++) {
            if (*symbol < END_OF_BLOCK) add_letter(literals, bits, code, *symbol);
            if (!is_length(*symbol)) continue;
            struct range range = length_range(*symbol);
            if (bits + range.extra_bits > LITERAL_BITS) continue;
            for (unsigned extra = 0; extra < 1u << range.extra_bits; extra++)
                add_letter(lengths, bits + range.extra_bits, code | extra << bits, range.base + extra - 3);
        }
}

/* Up to two literals, which one more letter may follow in the same entry. */
struct prefix {
    uint16_t code, bits;
    uint32_t output;
};

static void fill_literals(struct inflate_tables *tables) {
    struct alphabet literals, lengths;
    sort_letters(&tables->literal_code, &literals, &lengths);
    unsigned shortest = 1;
    while (shortest < LITERAL_BITS && !tables->literal_code.counts[shortest]) shortest++;

    /* No pair of literals starts another, and each leaves a bit free, which limits their number. */
    struct prefix prefixes[1 + 256 + (1 << (LITERAL_BITS - 1))], *end = prefixes;
    *end++ = (struct prefix){0};
    uint8_t *restrict steps = tables->steps;
    uint32_t *restrict outputs = tables->outputs;
    steps[0] = STEP_SLOW, outputs[0] = 0;
    for (unsigned bits = 1; bits <= LITERAL_BITS; bits++) {
        memcpy(steps + (1 << (bits - 1)), steps, sizeof *steps << (bits - 1));
        memcpy(outputs + (1 << (bits - 1)), outputs, sizeof *outputs << (bits - 1));
        for (const struct prefix *next = prefixes; next < end && next->bits + shortest <= bits; next++) {
            const struct prefix prefix = *next;
            unsigned rest = bits - prefix.bits, count = prefix.output >> 24;
            bool may_go_on = count < 2 && bits + shortest <= LITERAL_BITS;
            for (unsigned n = 0; n < literals.counts[rest]; n++) {
                struct letter letter = literals.letters[rest][n];
                unsigned code = prefix.code | letter.code << prefix.bits;
                steps[code] = bits;
                outputs[code] = prefix.output + (letter.value << 8 * count) + (1 << 24);
                if (may_go_on) *end++ = (struct prefix){code, bits, outputs[code]};
            }
            for (unsigned n = 0; n < lengths.counts[rest]; n++) {
                struct letter letter = lengths.letters[rest][n];
                unsigned code = prefix.code | letter.code << prefix.bits;
                steps[code] = bits | STEP_MATCH;
                outputs[code] = prefix.output | letter.value << 16;
            }
        }
    }
}

bool make_inflate_tables(struct inflate_tables *tables, const uint8_t *lengths, unsigned literals,
                         unsigned distances) {
    if (!lengths[END_OF_BLOCK] || !make_prefix_code(&tables->literal_code, lengths, literals, true) ||
        !make_prefix_code(&tables->distance_code, lengths + literals, distances, true))
        return false;
    fill_literals(tables);
    fill_distances(tables);
    return true;
}
