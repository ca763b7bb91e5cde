/* Decompresses a zlib stream (RFC 1950 and 1951) that is in several pieces, one block at a time.
   It accepts only what zlib accepts. */
#pragma once

#include "inflate_tables.h"

/* The output must have this many spare bytes after its size. */
#define INFLATE_SLACK 512

/* Later blocks may read this much of the output. The caller may change what lies before it. */
#define INFLATE_WINDOW 32768

struct piece {
    const uint8_t *bytes;
    size_t size;
};

struct bit_reader {
    const uint8_t *next;
    uint64_t bits;  /* the stream's next bit is the lowest */
    unsigned count; /* of the bits that come from before `next`; only its low six bits are valid */
};

struct inflater {
    struct inflate_tables tables;
    bool has_fixed_tables;
    enum simd simd;

    const struct piece *pieces, *pieces_end; /* those that are not wholly copied to `input` yet */
    size_t copied;                           /* of the first of them */
    uint8_t input[4096];                     /* zeros follow the stream, so that reads need few checks */
    const uint8_t *input_end;                /* of the stream's bytes in `input` */
    const uint8_t *input_limit;              /* past this, `input` must be filled again */
    struct bit_reader reader;

    uint8_t *out_start, *out, *out_end;
    uint32_t checksum;
};

enum inflated { INFLATE_MORE, INFLATE_DONE, INFLATE_FAILED };

/* The stream must hold exactly `size` bytes. */
enum inflated start_inflating(struct inflater *inflater, const struct piece *pieces, size_t count,
                              uint8_t *out, size_t size, enum simd simd);
enum inflated inflate_block(struct inflater *inflater);

/* Call once, after INFLATE_DONE. Whether any byte follows the stream. */
bool has_spare_input(struct inflater *inflater);
