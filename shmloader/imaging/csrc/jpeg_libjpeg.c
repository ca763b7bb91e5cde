/* libjpeg computes the pixels. Where it can, jpeg_scan.c stands in for libjpeg's Huffman stage. */
#include "jpeg_pixels.h"

/* How libjpeg's entropy decoder begins. It is not public, but is the same in all releases that
   take_over_scan accepts. libjpeg calls decode_mcu once for each MCU, in order, with zeroed blocks
   that follow one another in memory, or with none. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
};

struct hook {
    struct scan *scan;
    struct mcu_range range;
    size_t column, row; /* of the MCU that libjpeg asks for next */
};

/* An MCU that is not needed is only counted. */
static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    struct hook *hook = info->client_data;
    struct mcu_range range = hook->range;
    size_t column = hook->column, row = hook->row;
    if (++hook->column == info->MCUs_per_row) hook->column = 0, hook->row++;
    if (row != info->input_iMCU_row) info->err->error_exit((j_common_ptr)info);
    if (blocks && row >= range.first_row && row < range.end_row && column >= range.first_column &&
        column < range.end_column)
        read_mcus(hook->scan, row, column, 1, *blocks);
    return TRUE;
}

static int natural_place(int row, int column) { return DCTSIZE * row + column; }

/* Returns NULL if libjpeg goes on with its own Huffman stage. */
static struct scan *take_over_scan(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region,
                                   struct mcu_range range) {
    if (LIBJPEG_TURBO_VERSION_NUMBER >= 4000000) return NULL;
    struct scan *scan = open_scan(info, file, region, range.end_row, natural_place);
    if (!scan) return NULL;
    struct hook *hook = info->client_data = allocate(info, sizeof *hook);
    *hook = (struct hook){scan, range, 0, 0};
    /* This spares libjpeg the MCUs to the right. One stays, because it takes the last as narrower. */
    if (range.end_column < info->MCUs_per_row) info->MCUs_per_row = range.end_column + 1;
    info->entropy->decode_mcu = decode_mcu;
    return scan;
}

int pixels_from_libjpeg(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region) {
    int width = info->image_width, margin = info->max_h_samp_factor > 1 ? MARGIN : 0;
    JDIMENSION first = region->left > margin ? region->left - margin : 0;
    JDIMENSION columns = (region->right + margin < width ? region->right + margin : width) - first;
    jpeg_crop_scanline(info, &first, &columns);
    if (info->output_components * (size_t)info->output_width > region->stride) return -1;
    struct scan *scan = take_over_scan(info, file, region, mcus_of(info, region, first, first + columns));
    if (region->top) jpeg_skip_scanlines(info, region->top);
    for (int y = region->top; y < region->bottom; y++) {
        if (!jpeg_read_scanlines(info, &(JSAMPROW){output_row(region, y)}, 1)) return -1;
        row_is_done(region, y, first);
    }
    if (scan) finish_scan(scan);
    if (info->output_scanline == info->image_height) jpeg_finish_decompress(info);
    return first;
}
