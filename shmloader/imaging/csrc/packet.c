#include "packet.h"

#include <string.h>

#include "jpeg_scan.h"
#include "tap_rows.h"

/* These keep the kernels' 32-bit offsets from overflowing, and bound their memory. */
enum { MOST_SCAN_BYTES = 1 << 25, MOST_PIXELS = 1 << 24, MOST_PACKET_BYTES = 1 << 27 };

enum { LONG_CODES = 0xF800 }; /* the kernels' tables need each code of over 10 bits to start here */

struct code_spec {
    uint8_t counts[16], symbols[256];
};

struct packet {
    struct packet_header header;
    int32_t steps[3][DCTSIZE2]; /* in the order of the file: the quantiser << 6 | the place in a block */
    struct code_spec codes[2][2]; /* for luma and chroma: DC and AC */
    uint8_t scan[];
};

_Static_assert(sizeof(struct packet_header) == 192 && sizeof(struct packet) == 2048, "as in packets.py");

struct work {
    struct bytes file;
    const struct packing *packing;
    struct tap_rows *x, *y;
    size_t used, room;
};

/* Returns the next words of the packet and sets their place, or returns NULL if it is full. */
static int32_t *append(struct work *work, size_t words, int32_t *place) {
    size_t start = (work->used + 3) / 4;
    if (start + words > work->room / 4) return NULL;
    *place = start, work->used = 4 * (start + words);
    return (int32_t *)work->packing->out + start;
}

static bool copy_codes(struct code_spec *spec, const JHUFF_TBL *table) {
    unsigned short_codes = 0, long_codes = 0;
    for (int length = 1; length <= 16; length++) {
        if (length <= 10) short_codes += table->bits[length] << (16 - length);
        else long_codes += table->bits[length];
    }
    memcpy(spec->counts, table->bits + 1, sizeof spec->counts);
    memcpy(spec->symbols, table->huffval, sizeof spec->symbols);
    return !long_codes || short_codes >= LONG_CODES;
}

static bool copy_tables(struct packet *packet, j_decompress_ptr info) {
    int last = info->num_components - 1;
    const jpeg_component_info *components = info->comp_info, *blue = components + last / 2, *red = components + last;
    for (int n = 0; n < 3; n++)
        for (int k = 0; k < DCTSIZE2; k++)
            packet->steps[n][k] = components[last ? n : 0].quant_table->quantval[ZIGZAG[k]] << 6 | ZIGZAG[k];
    for (int n = 0; n < 2; n++)
        if (!copy_codes(&packet->codes[n][0], info->dc_huff_tbl_ptrs[components[n * last].dc_tbl_no]) ||
            !copy_codes(&packet->codes[n][1], info->ac_huff_tbl_ptrs[components[n * last].ac_tbl_no]))
            return false;
    return blue->dc_tbl_no == red->dc_tbl_no && blue->ac_tbl_no == red->ac_tbl_no;
}

/* Cuts each restart interval into lanes. False if one is empty, or if the packet is full. */
static bool add_lanes(struct work *work, struct packet *packet, const uint8_t **segments, size_t count) {
    size_t span = work->packing->span, lanes = 0;
    for (size_t n = 0; n < count; n++) {
        if (segments[n + 1] == segments[n]) return false;
        lanes += (8 * (segments[n + 1] - segments[n]) + span - 1) / span;
    }
    int32_t *lane = append(work, 4 * lanes, &packet->header.lanes_at);
    for (size_t n = 0; lane && n < count; n++) {
        size_t start = 8 * (segments[n] - packet->scan), limit = 8 * (segments[n + 1] - packet->scan);
        for (int32_t before = 0; start < limit; start += span, before++, lane += 4)
            lane[0] = start, lane[1] = limit, lane[2] = before, lane[3] = n * packet->header.interval;
    }
    packet->header.lanes = lanes;
    return lane;
}

static bool add_scan(struct work *work, struct packet *packet, j_decompress_ptr info) {
    const uint8_t *start = info->src->next_input_byte;
    size_t length = info->src->bytes_in_buffer, mcus = (size_t)info->MCUs_per_row * info->MCU_rows_in_scan;
    size_t interval = info->restart_interval ? info->restart_interval : mcus, count = (mcus + interval - 1) / interval;
    /* A block takes at least two bits. */
    if (length > MOST_SCAN_BYTES || mcus * info->blocks_in_MCU > 4 * length ||
        work->used + length + SCAN_PADDING > work->room)
        return false;
    const uint8_t **segments = allocate(info, (count + 1) * sizeof *segments);
    if (!unstuff(start, start + length, packet->scan, SIZE_MAX, segments, count)) return false;
    work->used += segments[count] - packet->scan + 16; /* a lane reads two words ahead */
    packet->header.blocks = mcus * info->blocks_in_MCU, packet->header.interval = interval * info->blocks_in_MCU;
    return add_lanes(work, packet, segments, count);
}

static bool add_taps(struct work *work, const struct tap_rows *taps, int32_t *count, int32_t *place) {
    int32_t *words = append(work, words_in(taps), place);
    if (words) memcpy(words, taps->words, words_in(taps) * sizeof *words);
    *count = taps->count;
    return words;
}

/* The MCUs that hold the pixels from `low` to `high`, and their neighbours, whose chroma is blended in. */
static void cover(int low, int high, int length, int mcu, int32_t *first, int32_t *count) {
    *first = (low ? low - 1 : 0) / mcu;
    *count = (high < length ? high : length - 1) / mcu + 1 - *first;
}

static bool add_region(struct work *work, struct packet_header *h) {
    const struct tap_rows *x = work->x = get_tap_rows(h->x, h->filter), *y = work->y = get_tap_rows(h->y, h->filter);
    if (!x || !y || h->x.start + x->high > h->width || h->y.start + y->high > h->height) return false;
    h->left = h->x.start + x->low, h->region_width = x->high - x->low;
    h->top = h->y.start + y->low, h->region_height = y->high - y->low;
    cover(h->left, h->left + h->region_width, h->width, DCTSIZE * h->across, &h->first_column, &h->columns);
    cover(h->top, h->top + h->region_height, h->height, DCTSIZE * h->down, &h->first_row, &h->rows);
    int64_t decoded = (int64_t)h->columns * h->rows * h->across * h->down * DCTSIZE2;
    int64_t between = h->vertical_first ? (int64_t)h->region_width * h->y.size : (int64_t)h->region_height * h->x.size;
    return decoded <= MOST_PIXELS && between <= MOST_PIXELS && (int64_t)h->x.size * h->y.size <= MOST_PIXELS &&
           add_taps(work, x, &h->x_taps, &h->x_taps_at) && add_taps(work, y, &h->y_taps, &h->y_taps_at);
}

static bool fill(j_decompress_ptr info, void *context) {
    struct work *work = context;
    const struct packing *p = work->packing;
    struct packet *packet = (struct packet *)p->out;
    struct packet_header *h = &packet->header;
    bool is_grey = info->num_components == 1;
    if (!has_usual_chroma(info)) return false;
    *h = (struct packet_header){
        .is_jpeg = true, .out_width = p->x.size, .out_height = p->y.size,
        .width = info->image_width, .height = info->image_height,
        .across = is_grey ? 1 : info->max_h_samp_factor, .down = is_grey ? 1 : info->max_v_samp_factor,
        .mcu_blocks = info->blocks_in_MCU, .mcu_columns = info->MCUs_per_row,
        .vertical_first = p->vertical_first, .filter = p->filter, .x = p->x, .y = p->y,
    };
    size_t head_bytes = info->src->next_input_byte - work->file.start;
    if (!copy_tables(packet, info) || !add_scan(work, packet, info) || !add_region(work, h)) return false;
    int32_t *head = append(work, (head_bytes + 3) / 4, &h->head_at);
    if (head) memcpy(head, work->file.start, head_bytes);
    h->head_bytes = head_bytes, h->bytes = work->used;
    return head;
}

size_t pack_jpeg(struct bytes file, const struct packing *packing) {
    size_t room = packing->room < MOST_PACKET_BYTES ? packing->room : MOST_PACKET_BYTES;
    struct work work = {file, packing, .used = sizeof(struct packet), .room = room};
    bool is_done = room >= work.used && with_single_scan(file, fill, &work);
    release_tap_rows(work.x);
    release_tap_rows(work.y);
    return is_done ? work.used : 0;
}
