#include "inflate.h"

#include <string.h>

#include "adler32.h"

#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#define LITTLE_ENDIAN_AS(bits, value) __builtin_bswap##bits(value)
#else
#define LITTLE_ENDIAN_AS(bits, value) (value)
#endif

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Reading bits */

/* The reader may go this far past `input_limit` between two checks. */
enum { INPUT_MARGIN = 64 };

/* Afterwards, at least 56 bits may be dropped, and all 64 may be looked at. */
INLINE void refill(struct bit_reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
    reader->bits |= LITTLE_ENDIAN_AS(64, word) << (reader->count & 63);
    reader->next += (~reader->count & 63) / 8;
    reader->count |= 56;
}

INLINE void drop(struct bit_reader *reader, unsigned step) {
    reader->bits >>= step & STEP_BITS;
    reader->count -= step;
}

INLINE uint64_t low_bits(uint64_t bits, unsigned count) { return bits & ((UINT64_C(1) << count) - 1); }

INLINE unsigned take(struct bit_reader *reader, unsigned count) {
    unsigned value = low_bits(reader->bits, count);
    drop(reader, count);
    return value;
}

/* The first byte of which no bit has been taken. */
static const uint8_t *unread(const struct bit_reader *reader) {
    return reader->next - (reader->count & 63) / 8;
}

/* Moves the unread input to the front, and copies more behind it. False if the reader has taken
   bits from past the end of the stream. */
static bool fill_input(struct inflater *z) {
    const uint8_t *from = unread(&z->reader);
    if (from > z->input_end) return false;
    memmove(z->input, from, z->input_end - from);
    z->reader.next -= from - z->input;
    uint8_t *end = z->input + (z->input_end - from), *full = z->input + sizeof z->input - 2 * INPUT_MARGIN;
    while (end < full && z->pieces < z->pieces_end) {
        size_t size = z->pieces->size - z->copied;
        if (size > (size_t)(full - end)) size = full - end;
        memcpy(end, z->pieces->bytes + z->copied, size);
        end += size, z->copied += size;
        if (z->copied == z->pieces->size) z->pieces++, z->copied = 0;
    }
    memset(end, 0, 2 * INPUT_MARGIN);
    z->input_end = end;
    z->input_limit = z->pieces < z->pieces_end ? end - INPUT_MARGIN : end + sizeof z->reader.bits;
    return true;
}

static bool refill_checked(struct inflater *z) {
    if (z->reader.next > z->input_limit && !fill_input(z)) return false;
    refill(&z->reader);
    return true;
}

/* Skips to the start of a byte, and copies `size` bytes from there. */
static bool read_bytes(struct inflater *z, uint8_t *out, size_t size) {
    z->reader = (struct bit_reader){.next = unread(&z->reader)};
    while (size) {
        if (z->reader.next >= z->input_end && (!fill_input(z) || z->input_end == z->input)) return false;
        size_t ready = z->input_end - z->reader.next, part = size < ready ? size : ready;
        memcpy(out, z->reader.next, part);
        z->reader.next += part, out += part, size -= part;
    }
    return true;
}

/* The headers of blocks */

static bool copy_stored_block(struct inflater *z) {
    uint8_t header[4];
    if (!read_bytes(z, header, sizeof header)) return false;
    size_t size = header[0] | header[1] << 8, complement = header[2] | header[3] << 8;
    if (size + complement != 0xFFFF || size > (size_t)(z->out_end - z->out)) return false;
    z->out += size;
    return read_bytes(z, z->out - size, size);
}

static bool use_fixed_codes(struct inflater *z) {
    if (z->has_fixed_tables) return true;
    uint8_t lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS];
    for (unsigned n = 0; n < sizeof lengths; n++)
        lengths[n] = n < 144 ? 8 : n < 256 ? 9 : n < 280 ? 7 : n < LITERAL_SYMBOLS ? 8 : 5;
    z->has_fixed_tables = true;
    return make_inflate_tables(&z->tables, lengths, LITERAL_SYMBOLS, DISTANCE_SYMBOLS);
}

static bool read_codes(struct inflater *z) {
    static const uint8_t ORDER[19] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    struct bit_reader *reader = &z->reader;
    unsigned literals = 257 + take(reader, 5), distances = 1 + take(reader, 5), given = 4 + take(reader, 4);
    if (literals > 286 || distances > 30) return false;
    uint8_t lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS] = {0};
    for (unsigned n = 0; n < given; n++) {
        if (!refill_checked(z)) return false;
        lengths[ORDER[n]] = take(reader, 3);
    }
    struct prefix_code code; /* in which the lengths of the two other codes are written */
    if (!make_prefix_code(&code, lengths, sizeof ORDER, false)) return false;
    for (unsigned n = 0; n < literals + distances;) {
        if (!refill_checked(z)) return false;
        unsigned bits, symbol = find_symbol(&code, reader->bits, &bits);
        drop(reader, bits);
        if (symbol < 16) {
            lengths[n++] = symbol;
            continue;
        }
        unsigned repeats = symbol == 18 ? 11 + take(reader, 7) : 3 + take(reader, symbol == 16 ? 2 : 3);
        if (n + repeats > literals + distances || (symbol == 16 && n == 0)) return false;
        memset(lengths + n, symbol == 16 ? lengths[n - 1] : 0, repeats);
        n += repeats;
    }
    z->has_fixed_tables = false;
    return make_inflate_tables(&z->tables, lengths, literals, distances);
}

/* The symbols of a block */

INLINE void copy_16(uint8_t *to, const uint8_t *from) {
    uint8_t bytes[16]; /* the two may overlap */
    memcpy(bytes, from, sizeof bytes);
    memcpy(to, bytes, sizeof bytes);
}

/* It may write 31 bytes too many. */
INLINE void copy_match(uint8_t *out, size_t distance, size_t length) {
    const uint8_t *from = out - distance, *end = out + length;
    if (LIKELY(length <= 16 && length <= distance)) {
        copy_16(out, from);
    } else if (distance == 1) {
        for (uint8_t level = *from; out < end; out += 32) memset(out, level, 32);
    } else if (distance >= 32) {
        for (; out < end; out += 32, from += 32) memcpy(out, from, 32);
    } else { /* The bytes repeat. Each copy doubles the period, until it is long enough to store whole. */
        for (; out - from < 16 && out < end; out += out - from) copy_16(out, from);
        uint8_t pattern[32];
        memcpy(pattern, from, sizeof pattern);
        for (size_t period = out - from; out < end; out += period) memcpy(out, pattern, sizeof pattern);
    }
}

struct lookahead {
    size_t index;
    unsigned step;
};

INLINE struct lookahead look_ahead(const struct inflate_tables *tables, const struct bit_reader *reader) {
    size_t index = low_bits(reader->bits, LITERAL_BITS);
    return (struct lookahead){index, tables->steps[index]};
}

/* A round of the loop takes up to four steps and one match. It checks the buffers only once, for
   which they have their margins. Every step starts the next look-up before it does anything else. */
INLINE bool decode_symbols(struct inflater *z) {
    const struct inflate_tables *tables = &z->tables;
    struct bit_reader reader = z->reader; /* a copy, which the bytes that are written cannot alias */
    uint8_t *out = z->out;
    refill(&reader);
    struct lookahead next = look_ahead(tables, &reader);
    for (;;) {
        if (UNLIKELY(out > z->out_end)) return false;
        if (UNLIKELY(reader.next > z->input_limit)) {
            z->reader = reader;
            if (!fill_input(z)) return false;
            reader = z->reader;
        }
        refill(&reader);
        uint32_t step, output, entry;
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++) {
            step = next.step, output = tables->outputs[next.index];
            drop(&reader, step);
            next = look_ahead(tables, &reader);
            /* The branch below is often mispredicted. The asm keeps this load ahead of it. */
            entry = tables->distances[low_bits(reader.bits, DISTANCE_BITS)];
            __asm__ volatile("" : : "r"(entry));
            uint32_t literals = LITTLE_ENDIAN_AS(32, output);
            memcpy(out, &literals, sizeof literals);
            out += output >> 24;
            if (step >= STEP_MATCH) goto not_only_literals;
        }
        continue;

    not_only_literals:
        refill(&reader);
        size_t length = 3 + (output >> 16 & 255);
        if (UNLIKELY((step | entry) & STEP_SLOW)) {
            unsigned bits, symbol;
            if (step & STEP_SLOW) {
                symbol = find_symbol(&tables->literal_code, reader.bits, &bits);
                drop(&reader, bits);
                if (symbol == END_OF_BLOCK) break;
                if (symbol < END_OF_BLOCK) {
                    *out++ = symbol;
                    next = look_ahead(tables, &reader);
                    continue;
                }
                if (!is_length(symbol)) return false;
                struct range range = length_range(symbol);
                length = range.base + take(&reader, range.extra_bits);
            }
            symbol = find_symbol(&tables->distance_code, reader.bits, &bits);
            if ((entry = distance_entry(symbol, bits)) & STEP_SLOW) return false;
        }
        size_t distance = (entry >> 16) + (low_bits(reader.bits, entry & 255) >> (entry >> 8 & 63));
        drop(&reader, entry);
        next = look_ahead(tables, &reader);
        if (UNLIKELY(distance > (size_t)(out - z->out_start))) return false;
        copy_match(out, distance, length);
        out += length;
    }
    z->reader = reader, z->out = out;
    return out <= z->out_end;
}

/* Blocks and the stream */

#ifdef BUILD_AVX2
AVX2 static bool decode_symbols_avx2(struct inflater *z) { return decode_symbols(z); }
#endif

static bool decode_block(struct inflater *z, unsigned kind) {
    enum { STORED, FIXED_CODES, OWN_CODES };
    if (kind == STORED) return copy_stored_block(z);
    if (!(kind == FIXED_CODES ? use_fixed_codes(z) : kind == OWN_CODES && read_codes(z))) return false;
#ifdef BUILD_AVX2
    if (z->simd) return decode_symbols_avx2(z);
#endif
    return decode_symbols(z);
}

enum inflated start_inflating(struct inflater *z, const struct piece *pieces, size_t count, uint8_t *out,
                              size_t size, enum simd simd) {
    z->has_fixed_tables = false, z->simd = simd;
    z->pieces = pieces, z->pieces_end = pieces + count, z->copied = 0;
    z->reader = (struct bit_reader){.next = z->input_end = z->input};
    z->out_start = z->out = out, z->out_end = out + size, z->checksum = 1;
    uint8_t header[2];
    if (!read_bytes(z, header, sizeof header)) return INFLATE_FAILED;
    bool is_deflate = (header[0] & 0x8F) == 8, has_dictionary = header[1] & 0x20;
    bool is_intact = (header[0] << 8 | header[1]) % 31 == 0;
    return is_deflate && is_intact && !has_dictionary ? INFLATE_MORE : INFLATE_FAILED;
}

enum inflated inflate_block(struct inflater *z) {
    if (!refill_checked(z)) return INFLATE_FAILED;
    bool is_last = take(&z->reader, 1);
    const uint8_t *start = z->out;
    if (!decode_block(z, take(&z->reader, 2))) return INFLATE_FAILED;
    z->checksum = update_adler32(z->checksum, start, z->out - start, z->simd);
    if (!is_last) return INFLATE_MORE;
    uint8_t sum[4];
    if (z->out != z->out_end || !read_bytes(z, sum, sizeof sum)) return INFLATE_FAILED;
    uint32_t expected = (uint32_t)sum[0] << 24 | sum[1] << 16 | sum[2] << 8 | sum[3];
    return z->checksum == expected ? INFLATE_DONE : INFLATE_FAILED;
}

bool has_spare_input(struct inflater *z) {
    uint8_t byte;
    return read_bytes(z, &byte, 1);
}
