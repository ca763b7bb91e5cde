#include "jpeg_scan.h"

#include "huffman.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    SMALLEST_SCAN = 1024,                      /* bytes; below that, the tables cost more */
    LEAST_SPACING = 2,                         /* of entry points, in MCUs */
};

/* What one block of an MCU is read with. */
struct block_tables {
    const struct huffman *dc, *ac;
    uint16_t *predictor;
    const struct block_tables *next; /* the last block of an MCU leads to the first */
};

/* MCUs are numbered through the whole scan. */
struct scan {
    j_decompress_ptr info;
    size_t columns, mcus;
    uint8_t places[DCTSIZE2]; /* in the order of the file */

    size_t at; /* the MCU at which the reader stands */
    struct bit_reader reader;
    uint16_t dc[MAX_COMPS_IN_SCAN];
    struct block_tables blocks[D_MAX_BLOCKS_IN_MCU];
    int blocks_in_mcu;

    const uint8_t **segments; /* the starts of the restart intervals, and the end of the last */
    const uint8_t *segment_end;
    size_t interval, next_restart;
    bool is_strict; /* whether each interval must use all its bytes */

    struct bytes file;
    const struct entry_points *known; /* or NULL */
    struct entry_points *found;       /* NULL unless they are being collected */
    size_t spacing, next_point;       /* in MCUs; the second is SIZE_MAX if none are collected */

    bool (*read)(struct scan *scan, size_t mcu, size_t count, JBLOCK *blocks);
};

/* Copies up to the next 0xFF, and perhaps further. Returns that byte's place in the input, or NULL.
   One loop for both mispredicts fewer branches than memchr and memcpy do. */
INLINE const uint8_t *copy_to_mark(const uint8_t *in, const uint8_t *end, uint8_t *out) {
#ifdef __SSE2__
    for (; end - in >= 16; in += 16, out += 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)in);
        _mm_storeu_si128((__m128i *)out, bytes);
        int marks = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(-1)));
        if (marks) return in + __builtin_ctz(marks);
    }
#endif
    const uint8_t *mark = memchr(in, 0xFF, end - in);
    if (mark) memcpy(out, in, mark + 1 - in);
    return mark;
}

const uint8_t *unstuff(const uint8_t *in, const uint8_t *end, uint8_t *out, size_t enough,
                       const uint8_t **segments, size_t count) {
    size_t found = 0;
    segments[0] = out;
    for (const uint8_t *mark; (mark = copy_to_mark(in, end, out)) && mark + 1 < end; in = mark + 2) {
        out += mark - in + (mark[1] == 0);
        bool has_enough = (size_t)(out - segments[0]) >= enough;
        if (mark[1] == 0 && !has_enough) continue;
        do segments[++found] = out;
        while (has_enough && found < count);
        if (found == count) {
            memset(out, 0, SCAN_PADDING);
            return has_enough || mark[1] == JPEG_EOI ? mark : NULL;
        }
        if (mark[1] != JPEG_RST0 + (found - 1) % 8) break;
    }
    return NULL;
}

/* Puts the reader at the start of the restart interval that holds an MCU. */
static void restart(struct scan *scan, size_t mcu) {
    size_t number = mcu / scan->interval;
    scan->at = number * scan->interval;
    scan->next_restart = scan->at + scan->interval;
    scan->segment_end = scan->segments[number + 1];
    scan->reader = reader_at(scan->segments[number], 0);
    memset(scan->dc, 0, sizeof scan->dc);
}

/* Moves the reader as near to an MCU as it can get without reading. False for a bad entry point. */
static bool jump_towards(struct scan *scan, size_t mcu) {
    if (scan->found) return true;
    if (mcu >= scan->next_restart) restart(scan, mcu);
    size_t number = mcu / scan->spacing, start = number * scan->spacing;
    if (!scan->known || start <= scan->at) return true;
    struct entry_point point = unpack_entry_point(scan->known->packed[number]);
    if (point.bit / 8 > (size_t)(scan->segment_end - scan->segments[0])) return false;
    scan->at = start;
    scan->reader = reader_at(scan->segments[0], point.bit);
    memcpy(scan->dc, point.dc, sizeof point.dc);
    return true;
}

static void note_entry_point(struct scan *scan) {
    struct entry_point point = {.bit = 8 * (scan->reader.next - scan->segments[0]) - scan->reader.count};
    memcpy(point.dc, scan->dc, sizeof point.dc);
    if (!pack_entry_point(point, &scan->found->packed[scan->at / scan->spacing])) scan->found = NULL;
    scan->next_point = scan->found ? scan->at + scan->spacing : SIZE_MAX;
}

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* Reads up to an MCU into `blocks`, or passes over them if that is NULL. False for damage. There is
   no loop for each MCU, because a CPU cannot predict its end. */
INLINE bool read_until(struct scan *scan, size_t mcu, JBLOCK *blocks, bool keeps, bool has_bmi) {
    while (scan->at < mcu) {
        if (scan->at == scan->next_restart) restart(scan, scan->at);
        if (scan->at == scan->next_point) note_entry_point(scan);
        size_t count = least(mcu, least(scan->next_restart, scan->next_point)) - scan->at;
        struct bit_reader reader = scan->reader; /* a copy stays in registers */
        const struct block_tables *tables = scan->blocks;
        for (size_t left = count * scan->blocks_in_mcu; left; left--, tables = tables->next) {
            if (!read_dc(&reader, tables->dc, tables->predictor)) return false;
            int16_t *block = keeps ? *blocks++ : NULL;
            if (keeps) block[0] = (int16_t)*tables->predictor;
            if (!read_ac(&reader, tables->ac, scan->places, block, has_bmi)) return false;
            if (reader.next - reader.count / 8 > scan->segment_end) return false;
        }
        scan->reader = reader, scan->at += count;
        bool must_end = scan->is_strict && scan->at == least(scan->next_restart, scan->mcus);
        if (must_end && reader.next - reader.count / 8 != scan->segment_end) return false;
    }
    return true;
}

INLINE bool seek_and_read(struct scan *scan, size_t mcu, size_t count, JBLOCK *blocks, bool has_bmi) {
    return (scan->at == mcu || (jump_towards(scan, mcu) && read_until(scan, mcu, NULL, false, has_bmi))) &&
           read_until(scan, mcu + count, blocks, true, has_bmi);
}

static bool read_plain(struct scan *scan, size_t mcu, size_t count, JBLOCK *blocks) {
    return seek_and_read(scan, mcu, count, blocks, false);
}

#ifdef BUILD_AVX2
AVX2 static bool read_bmi(struct scan *scan, size_t mcu, size_t count, JBLOCK *blocks) {
    return seek_and_read(scan, mcu, count, blocks, true);
}
#endif

void read_mcus(struct scan *scan, size_t row, size_t column, size_t count, JBLOCK *blocks) {
    size_t mcu = row * scan->columns + column;
    if (mcu + count > scan->mcus || !scan->read(scan, mcu, count, blocks))
        scan->info->err->error_exit((j_common_ptr)scan->info);
}

static struct huffman *new_table(j_decompress_ptr info, const JHUFF_TBL *source, bool is_dc) {
    struct huffman *table = allocate(info, sizeof *table);
    build_huffman(table, source->bits, source->huffval, is_dc);
    return table;
}

static void build_tables(j_decompress_ptr info, struct scan *scan) {
    struct huffman *built[2][NUM_HUFF_TBLS] = {{NULL}};
    scan->blocks_in_mcu = info->blocks_in_MCU;
    for (int n = 0; n < info->blocks_in_MCU; n++) {
        const jpeg_component_info *component = info->cur_comp_info[info->MCU_membership[n]];
        struct huffman **dc = &built[1][component->dc_tbl_no], **ac = &built[0][component->ac_tbl_no];
        if (!*dc) *dc = new_table(info, info->dc_huff_tbl_ptrs[component->dc_tbl_no], true);
        if (!*ac) *ac = new_table(info, info->ac_huff_tbl_ptrs[component->ac_tbl_no], false);
        const struct block_tables *next = &scan->blocks[(n + 1) % info->blocks_in_MCU];
        scan->blocks[n] = (struct block_tables){*dc, *ac, &scan->dc[info->MCU_membership[n]], next};
    }
}

static size_t points_before(const struct scan *scan, size_t mcu) {
    return (mcu + scan->spacing - 1) / scan->spacing;
}

static void choose_entry_points(j_decompress_ptr info, struct scan *scan, const struct jpeg_region *region) {
    scan->spacing = (scan->mcus + MOST_ENTRY_POINTS - 1) / MOST_ENTRY_POINTS;
    if (scan->spacing < LEAST_SPACING) scan->spacing = LEAST_SPACING;
    if (region->entry_points.length) {
        struct entry_points *points = allocate(info, sizeof *points);
        if (load_entry_points(points, points_before(scan, scan->mcus), scan->file, region->entry_points))
            scan->known = points;
    }
    scan->found = scan->known ? NULL : region->new_entry_points;
    scan->next_point = scan->found ? 0 : SIZE_MAX;
}

/* How much of the scan, without its stuffing, holds this many rows of MCUs. */
static size_t bytes_of_rows(const struct scan *scan, size_t rows) {
    size_t number = points_before(scan, rows * scan->columns);
    if (!scan->known || number >= scan->known->count) return SIZE_MAX;
    return unpack_entry_point(scan->known->packed[number]).bit / 8 + 1;
}

struct mcu_range mcus_of(j_decompress_ptr info, const struct jpeg_region *region, int left, int right) {
    size_t width = DCTSIZE * info->max_h_samp_factor, height = DCTSIZE * info->max_v_samp_factor;
    size_t context = info->max_v_samp_factor > 1 ? 2 : 0; /* rows that chroma is blended from */
    size_t top = region->top, bottom = region->bottom + context;
    if (bottom > info->image_height) bottom = info->image_height;
    return (struct mcu_range){left / width, (right + width - 1) / width,
                              top > context ? (top - context) / height : 0, (bottom + height - 1) / height};
}

struct scan *open_scan(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region,
                       size_t end_row, int (*place)(int row, int column)) {
    struct jpeg_source_mgr *source = info->src;
    bool mcus_are_imcus = info->num_components > 1 ||
                          info->max_h_samp_factor * info->max_v_samp_factor == 1;
    if (jpeg_has_multiple_scans(info) || !mcus_are_imcus || source->bytes_in_buffer < SMALLEST_SCAN)
        return NULL;

    size_t mcus = (size_t)info->MCUs_per_row * info->MCU_rows_in_scan;
    struct scan *scan = allocate(info, sizeof *scan);
    *scan = (struct scan){
        .info = info,
        .interval = info->restart_interval ? info->restart_interval : mcus,
        .columns = info->MCUs_per_row,
        .mcus = mcus,
        .is_strict = region->is_strict,
        .file = file,
        .read = read_plain,
    };
    size_t count = (mcus + scan->interval - 1) / scan->interval;
    scan->segments = allocate(info, (count + 1) * sizeof *scan->segments);
    const uint8_t *start = source->next_input_byte, *end = start + source->bytes_in_buffer;
    uint8_t *copy = allocate(info, source->bytes_in_buffer + SCAN_PADDING);
    choose_entry_points(info, scan, region);
    const uint8_t *marker = unstuff(start, end, copy, bytes_of_rows(scan, end_row), scan->segments, count);
    if (!marker) return NULL;
    source->next_input_byte = marker;
    source->bytes_in_buffer = end - marker;

    build_tables(info, scan);
    for (int k = 0; k < DCTSIZE2; k++) scan->places[k] = place(ZIGZAG[k] / DCTSIZE, ZIGZAG[k] % DCTSIZE);
#ifdef BUILD_AVX2
    if (region->simd) scan->read = read_bmi;
#endif
    return scan;
}

/* Damage below the region is no error. But such a file gets no entry points, because they would
   let a later crop pass over damage that it would otherwise meet. */
void finish_scan(struct scan *scan) {
    if (scan->found && scan->read(scan, scan->mcus, 0, NULL) && scan->found)
        seal_entry_points(scan->found, points_before(scan, scan->mcus), scan->file);
}
