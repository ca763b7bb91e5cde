/* Computes a region's pixels from its coefficients: the inverse DCT, the upsampling of chroma, and
   the conversion to RGB. Each step rounds as libjpeg does with its default settings. */
#include "jpeg_pixels.h"

#ifdef BUILD_AVX2
#include <string.h>

#include "idct_avx2.h"

enum {
    GROUP = 16, /* MCUs that are read at once; their blocks stay in the CPU's first cache */
    STEP = 32,  /* pixels that one step of a row makes, and so the most that it reads past the end */
};

/* One component's levels, for the last two rows of MCUs. */
struct plane {
    int16_t quantisers[DCTSIZE2];
    uint8_t *levels; /* it has STEP spare bytes on each side of a row */
    size_t stride, rows;
};

struct work {
    j_decompress_ptr info;
    struct mcu_range range;
    JBLOCK *blocks; /* of GROUP MCUs */
    struct plane planes[3];
    size_t across, down; /* pixels for each level of chroma */
    size_t start, width; /* of an output row, in pixels; the start counts from the range's edge */
    uint8_t *chroma[2];  /* scratch: a row of each at full width */
};

INLINE uint8_t *row_of(const struct plane *plane, size_t row) {
    return plane->levels + (row & (plane->rows - 1)) * plane->stride;
}

AVX2 INLINE __m256i load(const uint8_t *bytes) { return _mm256_loadu_si256((const __m256i *)bytes); }

/* Fills the planes from one row of MCUs. False if libjpeg might give other levels. */
AVX2 static bool transform(const struct work *work, struct scan *scan, size_t row) {
    j_decompress_ptr info = work->info;
    size_t mcus = work->range.end_column - work->range.first_column, blocks_in_mcu = info->blocks_in_MCU;
    __m256i magnitudes = _mm256_setzero_si256();
    for (size_t first = 0; first < mcus; first += GROUP) {
        size_t count = mcus - first < GROUP ? mcus - first : GROUP;
        JBLOCK *blocks = work->blocks;
        read_mcus(scan, row, work->range.first_column + first, count, blocks);
        for (int component = 0; component < info->num_components; component++) {
            const struct plane *plane = &work->planes[component];
            size_t wide = component ? 1 : work->across, high = component ? 1 : work->down, stride = plane->stride;
            for (size_t y = 0; y < high; y++)
                for (size_t x = 0; x < wide; x++, blocks++) {
                    uint8_t *out = row_of(plane, DCTSIZE * (row * high + y)) + DCTSIZE * (first * wide + x);
                    for (size_t n = 0; n < count; n++, out += DCTSIZE * wide)
                        magnitudes |= idct(blocks[n * blocks_in_mcu], plane->quantisers, out, stride);
                }
        }
    }
    return idct_was_exact(magnitudes);
}

/* Upsampling takes the levels beyond an edge of the image as those at the edge. */
static void extend_chroma(const struct work *work, size_t row) {
    size_t width = work->info->comp_info[1].downsampled_width - DCTSIZE * work->range.first_column;
    for (int component = 1; component < 3; component++)
        for (size_t y = DCTSIZE * row; y < DCTSIZE * (row + 1); y++) {
            uint8_t *levels = row_of(&work->planes[component], y);
            levels[-1] = levels[0];
            if (work->range.end_column == work->info->MCUs_per_row) levels[width] = levels[width - 1];
        }
}

AVX2 INLINE __m256i thrice_plus(__m256i a, __m256i b) {
    return _mm256_add_epi16(_mm256_add_epi16(a, a), _mm256_add_epi16(a, b));
}

AVX2 INLINE __m256i blend_rows(const uint8_t *near, const uint8_t *far) {
    return thrice_plus(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)near)),
                       _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)far)));
}

/* Each pixel gets 3/4 of the nearer level and 1/4 of the farther one, in both directions. */
AVX2 static const uint8_t *upsample(const struct work *work, int component, size_t y) {
    const struct plane *plane = &work->planes[component];
    if (work->across == 1) return row_of(plane, y) + work->start;
    size_t row = y / work->down, other = row, height = work->info->comp_info[1].downsampled_height;
    if (work->down == 2) other = y % 2 ? row + (row + 1 < height) : row - (row > 0);
    const uint8_t *near = row_of(plane, row) + work->start / 2, *far = row_of(plane, other) + work->start / 2;
    __m256i even_bias = _mm256_set1_epi16(work->down == 2 ? 8 : 4);
    __m256i odd_bias = _mm256_set1_epi16(work->down == 2 ? 7 : 8);
    uint8_t *out = work->chroma[component - 1];
    for (size_t x = 0, width = work->width; x < width; x += STEP, near += STEP / 2, far += STEP / 2) {
        __m256i middle = blend_rows(near, far);
        __m256i even = _mm256_add_epi16(thrice_plus(middle, blend_rows(near - 1, far - 1)), even_bias);
        __m256i odd = _mm256_add_epi16(thrice_plus(middle, blend_rows(near + 1, far + 1)), odd_bias);
        __m256i levels = _mm256_srli_epi16(even, 4) | _mm256_slli_epi16(_mm256_srli_epi16(odd, 4), 8);
        _mm256_storeu_si256((__m256i *)(out + x), levels);
    }
    return out;
}

/* 16 pixels of 16 bits. The factors have 15 bits, and round as libjpeg's do for every level. */
AVX2 INLINE void convert(__m256i luma, __m256i blue, __m256i red, __m256i rgb[3]) {
    blue = _mm256_sub_epi16(blue, _mm256_set1_epi16(128)), red = _mm256_sub_epi16(red, _mm256_set1_epi16(128));
    __m256i pairs[2] = {_mm256_unpacklo_epi16(blue, red), _mm256_unpackhi_epi16(blue, red)};
    for (int n = 0; n < 2; n++)
        pairs[n] = _mm256_srai_epi32(_mm256_add_epi32(weigh(pairs[n], -11277, -23401), _mm256_set1_epi32(1 << 14)), 15);
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(luma, red), _mm256_mulhrs_epi16(red, _mm256_set1_epi16(13173)));
    rgb[1] = _mm256_add_epi16(luma, _mm256_packs_epi32(pairs[0], pairs[1]));
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(luma, blue), _mm256_mulhrs_epi16(blue, _mm256_set1_epi16(25297)));
}

/* Interleaves 32 pixels. In each half, a channel's level n goes to byte (3 n + channel) % 16 of one
   of three outputs. So one shuffle of a channel serves all three, and masks pick from it. */
AVX2 INLINE void store_rgb(__m256i channels[3], uint8_t *out) {
    __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10, 5));
    __m256i thirds = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0));
    __m256i second = _mm256_cmpeq_epi8(thirds, _mm256_set1_epi8(1));
    __m256i third = _mm256_cmpeq_epi8(thirds, _mm256_set1_epi8(2));
    for (int n = 0; n < 3; n++)
        channels[n] = _mm256_shuffle_epi8(channels[n], _mm256_add_epi8(order, _mm256_set1_epi8(5 * n)));
    for (int n = 0; n < 3; n++) {
        __m256i bytes = _mm256_blendv_epi8(channels[n], channels[(n + 1) % 3], second);
        bytes = _mm256_blendv_epi8(bytes, channels[(n + 2) % 3], third);
        _mm256_storeu2_m128i((__m128i *)(out + 48) + n, (__m128i *)out + n, bytes);
    }
}

AVX2 static void write_row(const struct work *work, size_t y, uint8_t *out) {
    const uint8_t *luma = row_of(&work->planes[0], y) + work->start, *blue = work->chroma[0], *red = blue;
    if (work->info->out_color_space == JCS_GRAYSCALE) {
        memcpy(out, luma, work->width);
        return;
    }
    bool is_bgr = work->info->out_color_space == JCS_EXT_BGR;
    if (work->info->num_components == 3) blue = upsample(work, 1, y), red = upsample(work, 2, y);
    const __m256i zero = _mm256_setzero_si256();
    for (size_t x = 0, width = work->width; x < width; x += STEP) {
        __m256i l = load(luma + x), b = load(blue + x), r = load(red + x), low[3], high[3];
        convert(_mm256_unpacklo_epi8(l, zero), _mm256_unpacklo_epi8(b, zero), _mm256_unpacklo_epi8(r, zero), low);
        convert(_mm256_unpackhi_epi8(l, zero), _mm256_unpackhi_epi8(b, zero), _mm256_unpackhi_epi8(r, zero), high);
        for (int n = 0; n < 3; n++) low[n] = _mm256_packus_epi16(low[n], high[n]);
        __m256i channels[3] = {is_bgr ? low[2] : low[0], low[1], is_bgr ? low[0] : low[2]};
        uint8_t last[3 * STEP]; /* the row may have no room for a whole step */
        store_rgb(channels, x + STEP <= width ? out + 3 * x : last);
        if (x + STEP > width) memcpy(out + 3 * x, last, 3 * (width - x));
    }
}

static void make_planes(struct work *work) {
    j_decompress_ptr info = work->info;
    size_t blocks = work->range.end_column - work->range.first_column;
    for (int n = 0; n < info->num_components; n++) {
        struct plane *plane = &work->planes[n];
        plane->stride = (DCTSIZE * blocks * (n ? 1 : work->across) + 2 * STEP) / STEP * STEP + STEP;
        plane->rows = work->down == 1 ? DCTSIZE : 2 * DCTSIZE * (n ? 1 : 2);
        plane->levels = (uint8_t *)allocate(info, plane->rows * plane->stride) + STEP;
        const UINT16 *quantisers = info->comp_info[n].quant_table->quantval;
        for (int k = 0; k < DCTSIZE2; k++)
            plane->quantisers[idct_place(k / DCTSIZE, k % DCTSIZE)] = (int16_t)quantisers[k];
    }
    for (int n = 0; n < 2; n++) /* a grey image keeps this neutral chroma */
        work->chroma[n] = memset(allocate(info, work->width + STEP), 128, work->width + STEP);
}

int pixels_from_avx2(j_decompress_ptr info, struct bytes file, const struct jpeg_region *region) {
    if (jpeg_has_multiple_scans(info) || !has_usual_chroma(info)) return NOT_SUITED;
    struct work work = {.info = info, .across = info->max_h_samp_factor, .down = info->max_v_samp_factor};
    int first = region->left / work.across * work.across, margin = work.across - 1;
    int right = region->right < (int)info->image_width ? region->right + margin : region->right;
    work.range = mcus_of(info, region, region->left ? region->left - margin : 0, right);
    work.start = first - work.range.first_column * DCTSIZE * work.across;
    work.width = region->right - first;
    if (info->output_components * work.width > region->stride) return -1;
    struct scan *scan = open_scan(info, file, region, work.range.end_row, idct_place);
    if (!scan) return NOT_SUITED;

    make_planes(&work);
    size_t bytes = GROUP * info->blocks_in_MCU * sizeof(JBLOCK);
    work.blocks = memset(allocate(info, bytes), 0, bytes);
    for (size_t row = work.range.first_row, y = region->top; row < work.range.end_row; row++) {
        if (!transform(&work, scan, row)) return -1;
        if (work.across == 2) extend_chroma(&work, row);
        /* With 4:2:0, the last row of pixels needs the next row of MCUs. */
        size_t ready = (row + 1) * DCTSIZE * work.down - (work.down == 2 && row + 1 < work.range.end_row);
        for (; y < ready && y < (size_t)region->bottom; y++) {
            write_row(&work, y, output_row(region, y));
            row_is_done(region, y, first);
        }
    }
    finish_scan(scan);
    return first;
}
#endif
