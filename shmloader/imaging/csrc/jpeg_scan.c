#include "jpeg_scan.h"

#include "huffman.h"

/* How libjpeg's entropy decoder begins. It is not public, but is the same in all releases that
   take_over_scan accepts. libjpeg calls decode_mcu once for each MCU, in order, with zeroed blocks
   or with none. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
};

enum {
    SMALLEST_SCAN = 1024,                      /* bytes; below that, the tables cost more */
    PADDING = D_MAX_BLOCKS_IN_MCU * 64 * 4 + 32, /* the most that one MCU can read past the end */
};

struct scan {
    struct bit_reader reader;
    const uint8_t **segments; /* the starts of the restart intervals, and the end of the last */
    size_t interval, left_in_interval;
    size_t column, row, columns;
    size_t first_column, end_column, first_row; /* the MCUs that are needed */
    uint16_t dc[MAX_COMPS_IN_SCAN];
    const struct huffman *dc_tables[MAX_COMPS_IN_SCAN], *ac_tables[MAX_COMPS_IN_SCAN];
};

static void *allocate(j_decompress_ptr info, size_t size) {
    return info->mem->alloc_large((j_common_ptr)info, JPOOL_IMAGE, size);
}

/* Copies the scan without its stuffed zeros and restart markers. Returns the marker that ends it,
   or NULL if the markers are not as they should be. */
static const uint8_t *unstuff(const uint8_t *in, const uint8_t *end, uint8_t *out,
                              const uint8_t **segments, size_t count) {
    size_t found = 0;
    segments[0] = out;
    for (const uint8_t *mark; (mark = memchr(in, 0xFF, end - in)) && mark + 1 < end; in = mark + 2) {
        memcpy(out, in, mark + 1 - in);
        out += mark - in + (mark[1] == 0);
        if (mark[1] == 0) continue;
        segments[++found] = out;
        if (found == count) {
            memset(out, 0, PADDING);
            return mark[1] == JPEG_EOI ? mark : NULL;
        }
        if (mark[1] != JPEG_RST0 + (found - 1) % 8) break;
    }
    return NULL;
}

/* From the current MCU to the next that is needed. */
INLINE size_t distance_to_needed(const struct scan *scan) {
    size_t row = scan->row + (scan->column >= scan->end_column);
    if (row < scan->first_row) row = scan->first_row;
    if (row == scan->row && scan->column >= scan->first_column) return 0;
    return (row - scan->row) * scan->columns + scan->first_column - scan->column;
}

INLINE bool read_mcu(j_decompress_ptr info, struct scan *scan, JBLOCKROW *blocks) {
    struct bit_reader reader = scan->reader; /* a copy stays in registers */
    for (int n = 0; n < info->blocks_in_MCU; n++) {
        int component = info->MCU_membership[n];
        if (!read_dc(&reader, scan->dc_tables[component], &scan->dc[component])) return false;
        if (blocks) {
            int16_t *block = *blocks[n];
            block[0] = (int16_t)scan->dc[component];
            if (!read_ac(&reader, scan->ac_tables[component], 0, block)) return false;
        } else if (!skip_ac(&reader, scan->ac_tables[component])) {
            return false;
        }
    }
    scan->reader = reader;
    return reader.next - reader.count / 8 <= scan->segments[0];
}

INLINE boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    struct scan *scan = info->client_data;
    if (!scan->left_in_interval) {
        scan->left_in_interval = scan->interval;
        scan->reader = (struct bit_reader){*scan->segments++, 0, 0};
        refill(&scan->reader);
        memset(scan->dc, 0, sizeof scan->dc);
    }
    /* A restart needs nothing from before it, so the rest of an interval may not be read at all. */
    size_t distance = distance_to_needed(scan);
    bool good = scan->row == info->input_iMCU_row && scan->row < info->total_iMCU_rows;
    if (good && distance < scan->left_in_interval)
        good = read_mcu(info, scan, distance ? NULL : blocks);
    if (!good) info->err->error_exit((j_common_ptr)info);
    scan->left_in_interval--;
    if (++scan->column == scan->columns) scan->column = 0, scan->row++;
    return TRUE;
}

static boolean decode_mcu_plain(j_decompress_ptr info, JBLOCKROW *blocks) {
    return decode_mcu(info, blocks);
}

#ifdef BUILD_AVX2
__attribute__((target("bmi2"))) static boolean decode_mcu_bmi2(j_decompress_ptr info,
                                                               JBLOCKROW *blocks) {
    return decode_mcu(info, blocks);
}
#endif

static void build_tables(j_decompress_ptr info, struct scan *scan, bool skips) {
    struct huffman *built[2][NUM_HUFF_TBLS] = {{NULL}};
    for (int n = 0; n < info->comps_in_scan; n++)
        for (int is_dc = 0; is_dc < 2; is_dc++) {
            const jpeg_component_info *component = info->cur_comp_info[n];
            int number = is_dc ? component->dc_tbl_no : component->ac_tbl_no;
            struct huffman **table = &built[is_dc][number];
            if (!*table) {
                JHUFF_TBL *source = (is_dc ? info->dc_huff_tbl_ptrs : info->ac_huff_tbl_ptrs)[number];
                *table = allocate(info, sizeof **table);
                build_huffman(*table, source->bits, source->huffval, is_dc, skips && !is_dc);
            }
            (is_dc ? scan->dc_tables : scan->ac_tables)[n] = *table;
        }
}

void take_over_scan(j_decompress_ptr info, int left, int top, int right, bool avx2) {
    struct jpeg_source_mgr *source = info->src;
    bool mcus_are_imcus = info->num_components > 1 ||
                          info->max_h_samp_factor * info->max_v_samp_factor == 1;
    if (LIBJPEG_TURBO_VERSION_NUMBER >= 4000000 || jpeg_has_multiple_scans(info) ||
        !mcus_are_imcus || source->bytes_in_buffer < SMALLEST_SCAN)
        return;

    size_t width = DCTSIZE * info->max_h_samp_factor, height = DCTSIZE * info->max_v_samp_factor;
    size_t mcus = (size_t)info->MCUs_per_row * info->MCU_rows_in_scan;
    size_t context = info->max_v_samp_factor > 1 ? 2 : 0; /* rows that chroma is blended from */
    struct scan *scan = allocate(info, sizeof *scan);
    *scan = (struct scan){
        .interval = info->restart_interval ? info->restart_interval : mcus,
        .columns = info->MCUs_per_row,
        .first_column = left / width,
        .end_column = (right + width - 1) / width,
        .first_row = (size_t)top > context ? (top - context) / height : 0,
    };
    size_t count = (mcus + scan->interval - 1) / scan->interval;
    scan->segments = allocate(info, (count + 1) * sizeof *scan->segments);
    const uint8_t *end = source->next_input_byte + source->bytes_in_buffer;
    uint8_t *copy = allocate(info, source->bytes_in_buffer + PADDING);
    const uint8_t *marker = unstuff(source->next_input_byte, end, copy, scan->segments, count);
    if (!marker) return;
    source->next_input_byte = marker;
    source->bytes_in_buffer = end - marker;

    build_tables(info, scan, top || left || scan->end_column < scan->columns);
    info->client_data = scan;
    info->entropy->decode_mcu = decode_mcu_plain;
#ifdef BUILD_AVX2
    if (avx2 && __builtin_cpu_supports("bmi2")) info->entropy->decode_mcu = decode_mcu_bmi2;
#endif
}
