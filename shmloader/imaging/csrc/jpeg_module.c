/* shmloader.imaging._jpeg: decodes a region of a JPEG with libjpeg-turbo.

   It reports no errors. At anything unusual, a warning included, it declines, and Pillow decides
   what the file means. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <setjmp.h>

#include "jpeg_scan.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "needs libjpeg-turbo 2.1 or later: earlier releases have faults in jpeg_skip_scanlines"
#endif

/* Chroma is interpolated from its neighbours, but the edge of a cropped row counts as the edge of
   the image. Decoding this many more pixels on each side keeps that out of the region. */
#define MARGIN 8
/* The margins, and rounding the left edge down to an MCU of up to 32 pixels. */
#define EXTRA_COLUMNS (2 * MARGIN + 32)

struct decoder {
    struct jpeg_decompress_struct info; /* first, so that libjpeg's pointer is ours */
    struct jpeg_error_mgr errors;
    jmp_buf give_up;
};

struct region {
    int left, top, right, bottom;
    unsigned char *out;
    size_t stride;
    int avx2;
};

static void on_error(j_common_ptr info) { longjmp(((struct decoder *)info)->give_up, 1); }

static void on_message(j_common_ptr info, int level) {
    if (level < 0) on_error(info); /* a warning: damaged data */
}

/* After setjmp. True if the file is of a kind that is known to come out as in Pillow. */
static bool start(struct decoder *decoder, const Py_buffer *data, bool note_metadata) {
    j_decompress_ptr info = &decoder->info;
    info->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
    jpeg_create_decompress(info);
    jpeg_mem_src(info, data->buf, data->len);
    if (note_metadata) jpeg_save_markers(info, JPEG_APP0 + 1, 1); /* EXIF and XMP */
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

static bool is_subsampled(j_decompress_ptr info) { return info->max_h_samp_factor > 1; }

/* Returns the image column at which the output starts, or -1. */
static int read_region(j_decompress_ptr info, const struct region *region) {
    int width = info->image_width, height = info->image_height;
    if (region->right > width || region->bottom > height) return -1;
    info->out_color_space = JCS_RGB;
    jpeg_start_decompress(info);
    if (!has_every_scan(info)) return -1;

    int margin = is_subsampled(info) ? MARGIN : 0;
    JDIMENSION first = region->left > margin ? region->left - margin : 0;
    JDIMENSION columns = (region->right + margin < width ? region->right + margin : width) - first;
    jpeg_crop_scanline(info, &first, &columns);
    if (3 * (size_t)info->output_width > region->stride) return -1;
    take_over_scan(info, first, region->top, first + columns, region->avx2);
    if (region->top) jpeg_skip_scanlines(info, region->top);
    while (info->output_scanline < (JDIMENSION)region->bottom) {
        JSAMPROW rows[16];
        int count = 0;
        for (int y = info->output_scanline; y < region->bottom && count < 16; y++)
            rows[count++] = region->out + (y - region->top) * region->stride;
        if (!jpeg_read_scanlines(info, rows, count)) return -1;
    }
    if (region->bottom == height) jpeg_finish_decompress(info);
    return first;
}

static int decode(struct decoder *decoder, const Py_buffer *data, const struct region *region) {
    if (setjmp(decoder->give_up)) return -1;
    return start(decoder, data, false) ? read_region(&decoder->info, region) : -1;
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

static bool read_header(struct decoder *decoder, const Py_buffer *data) {
    if (setjmp(decoder->give_up)) return false;
    return start(decoder, data, true) && has_end_marker(&decoder->info);
}

static PyObject *py_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    struct decoder decoder = {0};
    j_decompress_ptr info = &decoder.info;
    PyObject *result = read_header(&decoder, &data)
                           ? Py_BuildValue("IIN", info->image_width, info->image_height,
                                           PyBool_FromLong(info->marker_list != NULL))
                           : Py_NewRef(Py_None);
    jpeg_destroy_decompress(info);
    PyBuffer_Release(&data);
    return result;
}

/* Damage within a single scan only causes warnings. So once libjpeg has accepted the tables, it can
   fail only at a marker. */
static bool cannot_fail(struct decoder *decoder, const Py_buffer *data) {
    j_decompress_ptr info = &decoder->info;
    if (setjmp(decoder->give_up)) return false;
    if (!start(decoder, data, false) || jpeg_has_multiple_scans(info)) return false;
    const JOCTET *at = info->src->next_input_byte, *end = at + info->src->bytes_in_buffer;
    jpeg_start_decompress(info);
    for (unsigned restarts = 0; (at = memchr(at, 0xFF, end - at)) && ++at < end;)
        if (*at && (!info->restart_interval || *at != JPEG_RST0 + restarts++ % 8)) return *at == JPEG_EOI;
    return false;
}

static PyObject *py_cannot_fail(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    struct decoder decoder = {0};
    bool result = cannot_fail(&decoder, &data);
    jpeg_destroy_decompress(&decoder.info);
    PyBuffer_Release(&data);
    return PyBool_FromLong(result);
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, out;
    struct region r;
    if (!PyArg_ParseTuple(args, "y*(iiii)w*p", &data, &r.left, &r.top, &r.right, &r.bottom, &out,
                          &r.avx2))
        return NULL;
    int first = -1;
    if (0 <= r.left && r.left < r.right && 0 <= r.top && r.top < r.bottom) {
        struct decoder decoder = {0};
        r.out = out.buf;
        r.stride = out.len / (r.bottom - r.top);
        Py_BEGIN_ALLOW_THREADS
        first = decode(&decoder, &data, &r);
        jpeg_destroy_decompress(&decoder.info);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return first < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(first);
}

static int add_constants(PyObject *module) {
    return PyModule_AddIntMacro(module, EXTRA_COLUMNS) |
           PyModule_AddIntMacro(module, LIBJPEG_TURBO_VERSION_NUMBER);
}

static PyMethodDef methods[] = {
    {"header", py_header, METH_VARARGS, NULL},
    {"cannot_fail", py_cannot_fail, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, add_constants},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* each call has a decoder of its own */
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&module); }
