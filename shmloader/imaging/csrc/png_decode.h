/* Decodes the pixels of a PNG file with 8-bit samples that is not interlaced. */
#pragma once

#include "inflate.h"
#include "unfilter.h"

struct png_job {
    const struct piece *chunks; /* the bodies of the IDAT chunks */
    size_t chunk_count;
    struct scanlines image; /* the output, followed by INFLATE_SLACK spare bytes */
    size_t rows, columns;   /* only this top left part gets valid pixels */
    bool keep_alpha;        /* or else RGBA is packed as RGB */
    enum simd simd;
    /* Optional: it gets dense rows, of the image's channels or of three. Bytes after the compressed
       stream then count as damage, because libpng warns of them. */
    uint8_t *out;
    int out_channels;
    bool is_bgr;
};

/* False if memory ran out or the file is damaged, even if the damage is outside the wanted part. */
bool decode_png(const struct png_job *job);
