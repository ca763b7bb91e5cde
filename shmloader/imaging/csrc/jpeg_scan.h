/* Reads the coefficients of a JPEG that has a single scan. That is most of the cost of a region. */
#pragma once

#include <stdio.h>

#include <jpeglib.h>

#include "jpeg_decode.h"

/* For each coefficient in the order of the file: 8 times its row, plus its column. */
static const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

enum { SCAN_PADDING = 64 * 4 + 32 }; /* the most that one block can read past the end */

struct mcu_range {
    size_t first_column, end_column, first_row, end_row;
};

struct scan;

/* Memory that lasts as long as the decoder. */
static inline void *allocate(j_decompress_ptr info, size_t size) {
    return info->mem->alloc_large((j_common_ptr)info, JPOOL_IMAGE, size);
}

/* Whether the file is grey, 4:4:4, 4:2:2 or 4:2:0. Call it after jpeg_start_decompress. */
static inline bool has_usual_chroma(j_decompress_ptr info) {
    const jpeg_component_info *components = info->comp_info;
    if (info->num_components == 1) return true;
    for (int n = 1; n < 3; n++)
        if (components[n].h_samp_factor != 1 || components[n].v_samp_factor != 1 ||
            info->cur_comp_info[n] != components + n)
            return false;
    /* libjpeg does not interpolate the chroma of a very narrow image. */
    return info->jpeg_color_space == JCS_YCbCr && components->h_samp_factor <= 2 &&
           components->v_samp_factor <= components->h_samp_factor && components[1].downsampled_width > 2;
}

/* Calls `use` after jpeg_start_decompress, if the file has a single scan. False for any failure. */
bool with_single_scan(struct bytes file, bool (*use)(j_decompress_ptr info, void *context), void *context);

/* Copies the scan without its stuffed zeros and restart markers. Returns the marker that ends it,
   or NULL if the markers are not as they should be. It may stop once it has `enough` bytes. */
const uint8_t *unstuff(const uint8_t *in, const uint8_t *end, uint8_t *out, size_t enough,
                       const uint8_t **segments, size_t count);

/* The MCUs that hold a region's rows, and the columns from `left` to `right`. */
struct mcu_range mcus_of(j_decompress_ptr info, const struct jpeg_region *region, int left, int right);

/* Call after jpeg_start_decompress. Returns NULL unless the file is a plain single scan. No MCU from
   `end_row` on may be read. `place` gives the index of a coefficient in a block, and 0 for the DC. */
struct scan *open_scan(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region,
                       size_t end_row, int (*place)(int row, int column));

/* Reads MCUs into zeroed blocks. No call may go back. Damage goes to libjpeg's error handler. */
void read_mcus(struct scan *scan, size_t row, size_t column, size_t count, JBLOCK *blocks);

/* Call after the last row. It reads the rest of the scan if entry points are being collected. */
void finish_scan(struct scan *scan);
