/* Decodes a region of a JPEG. libjpeg-turbo reads the header, and does all that our own code cannot.

   It reports no errors. At anything unusual, a warning included, it declines, and Pillow decides
   what the file means. */
#pragma once

#include "jpeg_entries.h"

/* Chroma is interpolated from its neighbours, but the edge of a cropped row counts as the edge of
   the image. Decoding this many more pixels on each side keeps that out of the region. */
#define MARGIN 8
/* The margins, and rounding the left edge down to an MCU of up to 32 pixels. */
#define EXTRA_COLUMNS (2 * MARGIN + 32)

struct jpeg_header {
    int width, height;
    bool may_be_turned; /* by an EXIF or XMP orientation */
};

/* A file with one scan and a common kind of chroma. All releases of libjpeg-turbo decode it alike. */
struct plain_jpeg {
    int width, height, channels;
    size_t header_bytes;
};

enum jpeg_channels { AS_RGB, AS_BGR, AS_GREY };

struct jpeg_region {
    int left, top, right, bottom;
    uint8_t *out; /* `band` rows of RGB that are EXTRA_COLUMNS wider than the region */
    size_t stride; /* the whole image needs no extra columns */
    enum jpeg_channels channels; /* a region with `take_band` must be RGB */
    bool is_strict; /* whether unused bytes in the scan count as damage; libjpeg warns of them */
    int band;
    /* Optional if the band is as high as the region. It gets each band, from the region's left edge.
       If the decoder starts again, so do the bands. */
    void (*take_band)(void *taker, const uint8_t *pixels, int top, int height);
    void *taker;
    enum simd simd;
    struct bytes entry_points; /* optional: a record, which is ignored unless it is this file's */
    /* Optional, with a count of 0. It is filled if the file can have entry points and none are used. */
    struct entry_points *new_entry_points;
};

/* False if Pillow must decode the file. */
bool read_jpeg_header(struct bytes file, struct jpeg_header *header);

/* Returns the image column at which the output starts, or -1 if Pillow must decode the file. */
int decode_jpeg(struct bytes file, const struct jpeg_region *region);

/* Whether Pillow is sure to decode the file without an error. */
bool jpeg_cannot_fail(struct bytes file);

/* False unless the file is plain, and its markers are in order. */
bool read_plain_jpeg(struct bytes file, struct plain_jpeg *plain);
