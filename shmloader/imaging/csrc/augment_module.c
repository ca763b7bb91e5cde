/* The entry points of the augmentation kernels, in shmloader.imaging._kernels. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include "augment.h"
#include "taps.h"

/* The arguments keep the arrays alive, so each buffer can be released at once. */
static int read_array(PyObject *array, struct image *image, int flags) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | flags)) return 0;
    bool fits = view.ndim == 3 && view.itemsize == 1 && view.len && (view.shape[2] == 1 || view.shape[2] == 3);
    if (fits) *image = (struct image){view.buf, view.shape[0], view.shape[1], view.shape[2]};
    else PyErr_SetString(PyExc_ValueError, "the array is no RGB or grey image");
    PyBuffer_Release(&view);
    return fits;
}

static int input(PyObject *array, void *image) { return read_array(array, image, 0); }
static int output(PyObject *array, void *image) { return read_array(array, image, PyBUF_WRITABLE); }

static bool has_shape(const struct image *image, const struct image *like, size_t channels) {
    return image->height == like->height && image->width == like->width && image->channels == channels;
}

static bool are_alike(const struct image *a, const struct image *b) { return has_shape(a, b, b->channels); }

/* Returns True, or False with nothing done if a kernel cannot take these arguments. */
#define RUN_IF(fits, kernel, ...)                        \
    if (!(fits)) Py_RETURN_FALSE;                        \
    bool had_memory;                                     \
    Py_BEGIN_ALLOW_THREADS                               \
    had_memory = kernel(usable_simd(simd), __VA_ARGS__); \
    Py_END_ALLOW_THREADS                                 \
    return had_memory ? Py_NewRef(Py_True) : PyErr_NoMemory()

static PyObject *py_convert(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out;
    unsigned conversion;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&Ip", output, &out, input, &in, &conversion, &simd)) return NULL;
    bool fits = conversion <= FROM_HSV && in.channels == 3 && has_shape(&out, &in, conversion == TO_GREY ? 1 : 3);
    RUN_IF(fits, convert, &in, &out, conversion);
}

static PyObject *py_blend(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image a, b, out;
    float alpha;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&O&fp", output, &out, input, &a, input, &b, &alpha, &simd)) return NULL;
    RUN_IF(are_alike(&a, &b) && are_alike(&a, &out) && fabsf(alpha) < 1e6, blend, &a, &b, &out, alpha);
}

static PyObject *py_split(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&p", output, &out, input, &in, &simd)) return NULL;
    RUN_IF(in.channels == 3 && out.channels == 1 && area_of(&out) == 3 * area_of(&in), split, &in, out.bytes);
}

static PyObject *py_merge(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image planes[3], out;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&O&O&p", output, &out, input, planes, input, planes + 1, input, planes + 2, &simd))
        return NULL;
    bool fits = out.channels == 3;
    for (int i = 0; i < 3; i++) fits &= has_shape(planes + i, &out, 1);
    RUN_IF(fits, merge, planes, &out);
}

static PyObject *py_histogram(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in;
    if (!PyArg_ParseTuple(args, "O&", input, &in)) return NULL;
    uint64_t counts[3][256];
    Py_BEGIN_ALLOW_THREADS
    count_levels(&in, counts);
    Py_END_ALLOW_THREADS
    return PyBytes_FromStringAndSize((const char *)counts, in.channels * sizeof *counts);
}

static PyObject *py_filter_3x3(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out;
    float w[9], divisor, offset;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&ff(fffffffff)p", output, &out, input, &in, &divisor, &offset, w, w + 1,
                          w + 2, w + 3, w + 4, w + 5, w + 6, w + 7, w + 8, &simd))
        return NULL;
    bool fits = are_alike(&in, &out) && divisor != 0 && fabsf(offset) < 1e6;
    for (int i = 0; i < 9 && fits; i++) fits = fabsf(w[i] /= divisor) < 1e5;
    RUN_IF(fits, filter_3x3, &in, &out, w, offset);
}

static PyObject *py_box_blurs(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out;
    float x, y;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&ffp", output, &out, input, &in, &x, &y, &simd)) return NULL;
    bool fits = are_alike(&in, &out) && x >= 0 && x <= LARGEST_BLUR && y >= 0 && y <= LARGEST_BLUR;
    RUN_IF(fits, box_blurs, &in, &out, x, y);
}

/* An array with one dimension counts as one row. */
static int read_full_kernel(PyObject *array, void *address) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return 0;
    const float *weights = view.buf;
    size_t count = strcmp(view.format, "f") || (uintptr_t)weights % sizeof(float) ? 0 : view.len / sizeof(float);
    size_t height = count && view.ndim == 2 ? view.shape[0] : 1;
    float total = 0;
    for (size_t i = 0; i < count; i++) total += fabsf(weights[i]);
    *(struct full_kernel *)address = (struct full_kernel){weights, height, count / height};
    PyBuffer_Release(&view);
    if (count && total <= 2) return 1;
    PyErr_SetString(PyExc_ValueError, "the weights must be float32, and add up to about 1");
    return 0;
}

static int read_half_kernel(PyObject *array, void *address) {
    struct full_kernel all;
    if (!read_full_kernel(array, &all)) return 0;
    *(struct half_kernel *)address = (struct half_kernel){all.weights, all.height * all.width - 1};
    return 1;
}

static int output_or_none(PyObject *array, void *image) { return array == Py_None || output(array, image); }

static PyObject *py_convolve(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out, ties = {0};
    struct half_kernel x, y;
    float margin;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&fp", output, &out, input, &in, read_half_kernel, &x, read_half_kernel, &y,
                          output_or_none, &ties, &margin, &simd))
        return NULL;
    bool fits = are_alike(&in, &out) && (!ties.bytes || are_alike(&in, &ties));
    RUN_IF(fits && x.radius < in.width && y.radius < in.height, convolve, &in, &out, x, y, ties.bytes, margin);
}

static PyObject *py_convolve_ties(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out, ties;
    struct full_kernel kernel;
    int simd;
    if (!PyArg_ParseTuple(args, "O&O&O&O&p", output, &out, input, &in, read_full_kernel, &kernel, input, &ties, &simd))
        return NULL;
    bool fits = are_alike(&in, &out) && are_alike(&in, &ties) && kernel.width % 2 && kernel.height % 2;
    fits &= kernel.width / 2 < in.width && kernel.height / 2 < in.height;
    RUN_IF(fits, convolve_ties, &in, &out, kernel, ties.bytes);
}

static PyObject *py_affine(PyObject *Py_UNUSED(module), PyObject *args) {
    struct image in, out;
    double m[6];
    int filter, simd;
    if (!PyArg_ParseTuple(args, "O&O&(dddddd)ip", output, &out, input, &in, m, m + 1, m + 2, m + 3, m + 4, m + 5,
                          &filter, &simd))
        return NULL;
    bool fits = in.channels == out.channels && (filter == NEAREST || filter == BILINEAR || filter == BICUBIC);
    /* Near 2^15, Pillow's fixed-point sums overflow, and beyond it Pillow uses other arithmetic. */
    for (int i = 0; i < 6; i += 3)
        fits &= fabs(m[i]) * (out.width + 1) + fabs(m[i + 1]) * (out.height + 1) + fabs(m[i + 2]) < 32000;
    RUN_IF(fits, affine, &in, &out, m, filter);
}

PyMethodDef AUGMENT_METHODS[] = {
    {"convert", py_convert, METH_VARARGS, NULL},
    {"blend", py_blend, METH_VARARGS, NULL},
    {"split", py_split, METH_VARARGS, NULL},
    {"merge", py_merge, METH_VARARGS, NULL},
    {"histogram", py_histogram, METH_VARARGS, NULL},
    {"filter_3x3", py_filter_3x3, METH_VARARGS, NULL},
    {"box_blurs", py_box_blurs, METH_VARARGS, NULL},
    {"convolve", py_convolve, METH_VARARGS, NULL},
    {"convolve_ties", py_convolve_ties, METH_VARARGS, NULL},
    {"affine", py_affine, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
