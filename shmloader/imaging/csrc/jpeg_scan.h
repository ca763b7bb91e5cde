/* Reads the coefficients of a JPEG that has a single scan. That is most of the cost of a region. */
#pragma once

#include <stdio.h>

#include <jpeglib.h>

#include "jpeg_decode.h"

struct mcu_range {
    size_t first_column, end_column, first_row, end_row;
};

struct scan;

/* Memory that lasts as long as the decoder. */
static inline void *allocate(j_decompress_ptr info, size_t size) {
    return info->mem->alloc_large((j_common_ptr)info, JPOOL_IMAGE, size);
}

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
