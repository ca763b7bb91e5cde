#include "jpeg_decode.h"

#include <setjmp.h>
#include <string.h>

#include "exif.h"
#include "jpeg_pixels.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "needs libjpeg-turbo 2.1 or later: earlier releases have faults in jpeg_skip_scanlines"
#endif

struct decoder {
    struct jpeg_decompress_struct info; /* first, so that libjpeg's pointer is ours */
    struct jpeg_error_mgr errors;
    jmp_buf give_up;
};

static void on_error(j_common_ptr info) { longjmp(((struct decoder *)info)->give_up, 1); }

static void on_message(j_common_ptr info, int level) {
    if (level < 0) on_error(info); /* a warning: damaged data */
}

/* After setjmp. True if the file is of a kind that is known to come out as in Pillow. */
static bool start(struct decoder *decoder, struct bytes file) {
    j_decompress_ptr info = &decoder->info;
    info->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
    jpeg_create_decompress(info);
    jpeg_mem_src(info, file.start, file.length);
    jpeg_read_header(info, TRUE);
    return info->data_precision == 8 && !info->arith_code &&
           (info->num_components == 1 || info->num_components == 3);
}

/* libjpeg smooths a progressive file that lacks some scans, differently in each release. */
static bool has_every_scan(j_decompress_ptr info) {
    for (int component = 0; info->coef_bits && component < info->num_components; component++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (info->coef_bits[component][k] != 0) return false;
    return true;
}

/* Returns the image column at which the output starts, or -1. */
static int read_region(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region) {
    if (region->right > (int)info->image_width || region->bottom > (int)info->image_height) return -1;
    static const J_COLOR_SPACE SPACES[] = {[AS_RGB] = JCS_RGB, [AS_BGR] = JCS_EXT_BGR, [AS_GREY] = JCS_GRAYSCALE};
    info->out_color_space = SPACES[region->channels];
    jpeg_start_decompress(info);
    if (!has_every_scan(info)) return -1;
    int first = NOT_SUITED;
#ifdef BUILD_AVX2
    if (region->simd) first = pixels_from_avx2(info, file, region);
#endif
    return first == NOT_SUITED ? pixels_from_libjpeg(info, file, region) : first;
}

static int decode(struct decoder *decoder, struct bytes file, const struct jpeg_region *region) {
    if (setjmp(decoder->give_up)) return -1;
    return start(decoder, file) ? read_region(&decoder->info, file, region) : -1;
}

/* Decoding stops below the region and would miss a truncation, so the end marker must be there.
   The search starts at the first scan, because a thumbnail has an end marker of its own. */
static bool has_end_marker(j_decompress_ptr info) {
    const JOCTET *at = info->src->next_input_byte, *end = at + info->src->bytes_in_buffer;
    if (end - at >= 2 && end[-2] == 0xFF && end[-1] == JPEG_EOI) return true;
    bool has_more_scans = jpeg_has_multiple_scans(info);
    while ((at = memchr(at, 0xFF, end - at)) && ++at < end) {
        if (*at == JPEG_EOI) return true;
        bool within_scan = *at == 0 || *at == 0xFF || (*at & 0xF8) == JPEG_RST0;
        if (!within_scan && !has_more_scans) break;
    }
    return false;
}

static bool read_header(struct decoder *decoder, struct bytes file) {
    if (setjmp(decoder->give_up)) return false;
    return start(decoder, file) && has_end_marker(&decoder->info);
}

/* Damage within a single scan only causes warnings. So once libjpeg has accepted the tables, it can
   fail only at a marker. */
static bool cannot_fail(struct decoder *decoder, struct bytes file) {
    j_decompress_ptr info = &decoder->info;
    if (setjmp(decoder->give_up)) return false;
    if (!start(decoder, file) || jpeg_has_multiple_scans(info)) return false;
    const JOCTET *at = info->src->next_input_byte, *end = at + info->src->bytes_in_buffer;
    jpeg_start_decompress(info);
    for (unsigned restarts = 0; (at = memchr(at, 0xFF, end - at)) && ++at < end;)
        if (*at && (!info->restart_interval || *at != JPEG_RST0 + restarts++ % 8)) return *at == JPEG_EOI;
    return false;
}

static bool use_scan(struct decoder *decoder, struct bytes file, bool (*use)(j_decompress_ptr, void *), void *context) {
    if (setjmp(decoder->give_up)) return false;
    if (!start(decoder, file) || jpeg_has_multiple_scans(&decoder->info)) return false;
    jpeg_start_decompress(&decoder->info);
    return use(&decoder->info, context);
}

bool with_single_scan(struct bytes file, bool (*use)(j_decompress_ptr info, void *context), void *context) {
    struct decoder decoder = {0};
    bool result = use_scan(&decoder, file, use, context);
    jpeg_destroy_decompress(&decoder.info);
    return result;
}

static bool has_common_chroma(j_decompress_ptr info) {
    const jpeg_component_info *components = info->comp_info;
    for (int n = 1; n < info->num_components; n++)
        if (components[n].h_samp_factor != 1 || components[n].v_samp_factor != 1) return false;
    return info->jpeg_color_space != JCS_RGB && components->h_samp_factor <= 2 &&
           components->v_samp_factor <= components->h_samp_factor;
}

bool read_plain_jpeg(struct bytes file, struct plain_jpeg *plain) {
    struct decoder decoder = {0};
    j_decompress_ptr info = &decoder.info;
    bool is_plain = cannot_fail(&decoder, file) && has_common_chroma(info);
    if (is_plain)
        *plain = (struct plain_jpeg){info->image_width, info->image_height, info->num_components,
                                     info->src->next_input_byte - file.start};
    jpeg_destroy_decompress(info);
    return is_plain;
}

bool read_jpeg_header(struct bytes file, struct jpeg_header *header) {
    struct decoder decoder = {0};
    j_decompress_ptr info = &decoder.info;
    bool is_known = read_header(&decoder, file);
    *header = (struct jpeg_header){info->image_width, info->image_height, is_known && may_be_turned(file)};
    jpeg_destroy_decompress(info);
    return is_known;
}

int decode_jpeg(struct bytes file, const struct jpeg_region *region) {
    struct decoder decoder = {0};
    int first = decode(&decoder, file, region);
    jpeg_destroy_decompress(&decoder.info);
    if (first >= 0 || !region->new_entry_points) return first;
    /* Collecting reads every restart interval, and may have met damage that the region does not. */
    struct jpeg_region alone = *region;
    alone.new_entry_points->count = 0, alone.new_entry_points = NULL;
    return decode_jpeg(file, &alone);
}

bool jpeg_cannot_fail(struct bytes file) {
    struct decoder decoder = {0};
    bool result = cannot_fail(&decoder, file);
    jpeg_destroy_decompress(&decoder.info);
    return result;
}
