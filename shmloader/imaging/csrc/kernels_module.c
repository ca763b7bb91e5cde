/* shmloader.imaging._kernels: checks the arguments, releases the GIL, and calls the kernels. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "axis_argument.h"
#include "lookup.h"
#include "png_decode.h"
#include "render.h"

static bool is_pixel_rows(const Py_buffer *pixels) {
    if (pixels->ndim != 3 || pixels->itemsize != 1) return false;
    const Py_ssize_t *shape = pixels->shape, *strides = pixels->strides;
    return shape[0] > 0 && shape[0] <= INT_MAX && shape[1] > 0 && shape[1] <= INT_MAX &&
           (shape[2] == 1 || (shape[2] == 3 && strides[2] == 1)) &&
           (strides[1] == shape[2] || shape[1] == 1) &&
           (strides[0] >= shape[2] * shape[1] || shape[0] == 1);
}

/* The bytes of each entry, or 0 if `look_up` cannot take the table. */
static size_t entry_bytes(const Py_buffer *table, int channels) {
    size_t bytes = channels == 1 || channels == 3 ? table->len / (256 * channels) : 0;
    return bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8 ? bytes : 0;
}

static PyObject *render_checked(struct job *job, const Py_buffer *pixels, const Py_buffer *out,
                                const Py_buffer *table) {
    size_t area = (size_t)job->x.size * job->y.size;
    job->channels = is_pixel_rows(pixels) ? (int)pixels->shape[2] : 0;
    job->table = table->buf;
    job->entry_bytes = job->form == FLOATS ? 0 : entry_bytes(table, job->channels);
    size_t element = job->table ? job->entry_bytes : job->form == FLOATS ? sizeof(float) : 1;
    size_t pixel = job->channels * element;
    if (!pixel || job->left < 0 || job->top < 0 || job->filter >= FILTERS ||
        job->form > (job->channels == 3 ? FLOATS : INTERLEAVED) || out->len % pixel ||
        out->len / pixel != area || (uintptr_t)out->buf % element)
        return PyErr_Format(PyExc_ValueError, "the arrays do not fit the plan");
    job->pixels = pixels->buf;
    job->stride = pixels->strides[0];
    job->height = (int)pixels->shape[0];
    job->width = (int)pixels->shape[1];
    job->out = out->buf;
    enum outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = render(job);
    Py_END_ALLOW_THREADS
    if (outcome == NO_MEMORY) return PyErr_NoMemory();
    if (outcome == OUTSIDE_REGION)
        return PyErr_Format(PyExc_ValueError, "the plan needs pixels outside the region");
    Py_RETURN_NONE;
}

static PyObject *py_render(PyObject *Py_UNUSED(module), PyObject *args) {
    struct job job;
    PyObject *source, *result = NULL;
    Py_buffer pixels, out, table = {0};
    unsigned filter, form;
    int vertical_first, simd;
    float *mean = job.mean, *std = job.std;
    if (!PyArg_ParseTuple(args, "OiiO&O&Ipw*I(fff)(fff)i|z*", &source, &job.left, &job.top, read_axis,
                          &job.x, read_axis, &job.y, &filter, &vertical_first, &out, &form, mean,
                          mean + 1, mean + 2, std, std + 1, std + 2, &simd, &table))
        return NULL;
    job.filter = filter;
    job.form = form;
    job.vertical_first = vertical_first;
    job.simd = usable_simd(simd);
    if (PyObject_GetBuffer(source, &pixels, PyBUF_STRIDES) == 0) {
        result = render_checked(&job, &pixels, &out, &table);
        PyBuffer_Release(&pixels);
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_look_up(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer pixels, table, out;
    int channels, planes;
    if (!PyArg_ParseTuple(args, "y*iy*w*p", &pixels, &channels, &table, &out, &planes)) return NULL;
    Py_ssize_t bytes = entry_bytes(&table, channels);
    bool fits = bytes && pixels.len % channels == 0 && out.len == bytes * pixels.len;
    if (fits) {
        size_t area = pixels.len / channels;
        struct lookup job = {pixels.buf, table.buf, out.buf, area, channels, bytes, planes ? area : 0};
        Py_BEGIN_ALLOW_THREADS
        look_up(&job);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");
}

/* Returns the scanlines in a new bytearray, or None. */
static PyObject *decode_chunks(struct png_job *job) {
    size_t size = job->image.height * job->image.stride;
    PyObject *lines = PyByteArray_FromStringAndSize(NULL, size + INFLATE_SLACK);
    if (!lines) return NULL;
    job->image.bytes = (uint8_t *)PyByteArray_AS_STRING(lines);
    bool valid;
    Py_BEGIN_ALLOW_THREADS
    valid = decode_png(job);
    Py_END_ALLOW_THREADS
    if (valid) return lines;
    Py_DECREF(lines);
    Py_RETURN_NONE;
}

static PyObject *py_decode_png(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *chunks;
    Py_buffer out = {0};
    int width, height, channels, columns, rows, keep_alpha, simd, out_channels = 0, is_bgr = 0;
    if (!PyArg_ParseTuple(args, "O!iiiiipi|w*ip", &PyTuple_Type, &chunks, &width, &height, &channels, &columns,
                          &rows, &keep_alpha, &simd, &out, &out_channels, &is_bgr))
        return NULL;
    bool out_fits = channels != 2 && (out_channels == channels || out_channels == 3) &&
                    (uint64_t)out.len == (uint64_t)columns * rows * out_channels;
    int64_t stride = 1 + (int64_t)width * channels;
    if (channels < 1 || channels > 4 || columns < 1 || columns > width || rows < 1 || rows > height ||
        stride > (PY_SSIZE_T_MAX - INFLATE_SLACK) / height || (out.obj && !out_fits)) {
        PyBuffer_Release(&out);
        return PyErr_Format(PyExc_ValueError, "no such region");
    }
    size_t count = PyTuple_GET_SIZE(chunks), held = 0;
    Py_buffer *buffers = PyMem_New(Py_buffer, count);
    struct piece *pieces = PyMem_New(struct piece, count);
    PyObject *result = buffers && pieces ? NULL : PyErr_NoMemory();
    if (buffers && pieces) {
        for (; held < count; held++) {
            if (PyObject_GetBuffer(PyTuple_GET_ITEM(chunks, held), buffers + held, PyBUF_SIMPLE)) break;
            pieces[held] = (struct piece){buffers[held].buf, buffers[held].len};
        }
        struct scanlines image = {NULL, stride, height, channels};
        struct png_job job = {pieces, count, image, rows, columns, keep_alpha, usable_simd(simd),
                              out.buf, out_channels, is_bgr};
        if (held == count) result = decode_chunks(&job);
    }
    while (held) PyBuffer_Release(buffers + --held);
    PyBuffer_Release(&out);
    PyMem_Free(buffers);
    PyMem_Free(pieces);
    return result;
}

static PyObject *py_best_simd(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(best_simd());
}

static PyMethodDef methods[] = {
    {"render", py_render, METH_VARARGS, NULL},
    {"look_up", py_look_up, METH_VARARGS, NULL},
    {"decode_png", py_decode_png, METH_VARARGS, NULL},
    {"best_simd", py_best_simd, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

extern PyMethodDef AUGMENT_METHODS[];

static int add_augment_methods(PyObject *module) { return PyModule_AddFunctions(module, AUGMENT_METHODS); }

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, add_augment_methods},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* no kernel keeps anything between calls */
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&module); }
