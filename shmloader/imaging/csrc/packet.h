/* Writes the packets that imaging/packets.py describes. */
#pragma once

#include "jpeg_decode.h"
#include "taps.h"

/* The fields of packets.Header. Places count 32-bit words from the packet's start. */
struct packet_header {
    int32_t is_jpeg, bytes, out_width, out_height;
    int32_t width, height, across, down, mcu_blocks, mcu_columns, blocks, interval;
    int32_t left, top, region_width, region_height, first_column, columns, first_row, rows;
    int32_t vertical_first, x_taps, y_taps, x_taps_at, y_taps_at, lanes, lanes_at, head_at, head_bytes;
    int32_t filter;
    struct axis x, y;
    int32_t unused[4];
};

struct packing {
    struct axis x, y;
    enum filter filter;
    bool vertical_first;
    int span; /* the bits of a lane; a multiple of 32 */
    uint8_t *out; /* aligned for int32_t */
    size_t room;
};

/* Returns the packet's length, or 0 if the CPU must decode the file. */
size_t pack_jpeg(struct bytes file, const struct packing *packing);
