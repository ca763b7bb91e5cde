/* shmloader.imaging._jpeg: checks the arguments, releases the GIL, and calls the JPEG decoder. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <jconfig.h>

#include "jpeg_module.h"

static PyObject *py_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    struct jpeg_header header;
    bool is_known = read_jpeg_header(bytes_of(&data), &header);
    PyBuffer_Release(&data);
    if (!is_known) Py_RETURN_NONE;
    return Py_BuildValue("iiN", header.width, header.height, PyBool_FromLong(header.may_be_turned));
}

static PyObject *py_cannot_fail(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    bool result = jpeg_cannot_fail(bytes_of(&data));
    PyBuffer_Release(&data);
    return PyBool_FromLong(result);
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, out, record = {0};
    struct jpeg_region r = {0};
    int simd;
    PyObject *store = Py_None;
    if (!PyArg_ParseTuple(args, "y*(iiii)w*i|y*O", &data, &r.left, &r.top, &r.right, &r.bottom, &out, &simd,
                          &record, &store))
        return NULL;
    struct entry_points found;
    found.count = 0;
    int first = -1;
    if (0 <= r.left && r.left < r.right && 0 <= r.top && r.top < r.bottom) {
        r.out = out.buf;
        r.band = r.bottom - r.top;
        r.stride = out.len / r.band;
        r.simd = usable_simd(simd);
        r.entry_points = bytes_of(&record);
        r.new_entry_points = store == Py_None ? NULL : &found;
        Py_BEGIN_ALLOW_THREADS
        first = decode_jpeg(bytes_of(&data), &r);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    PyBuffer_Release(&record);
    if (!store_entry_points(store, &found)) return NULL;
    return first < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(first);
}

static PyObject *py_plain_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    struct plain_jpeg plain;
    bool is_plain = read_plain_jpeg(bytes_of(&data), &plain);
    PyBuffer_Release(&data);
    if (!is_plain) Py_RETURN_NONE;
    return Py_BuildValue("iiin", plain.width, plain.height, plain.channels, (Py_ssize_t)plain.header_bytes);
}

static PyObject *py_decode_whole(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, out;
    struct jpeg_region r = {.is_strict = true};
    int channels, is_bgr, simd;
    if (!PyArg_ParseTuple(args, "y*iiw*ipi", &data, &r.right, &r.bottom, &out, &channels, &is_bgr, &simd))
        return NULL;
    bool is_done = false;
    if (r.right > 0 && r.bottom > 0) {
        r.out = out.buf;
        r.band = r.bottom;
        r.stride = out.len / r.band;
        r.channels = channels == 1 ? AS_GREY : is_bgr ? AS_BGR : AS_RGB;
        r.simd = usable_simd(simd);
        Py_BEGIN_ALLOW_THREADS
        is_done = decode_jpeg(bytes_of(&data), &r) == 0;
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_done);
}

extern PyMethodDef RUN_METHODS[];

static int add_members(PyObject *module) {
    return PyModule_AddFunctions(module, RUN_METHODS) | PyModule_AddIntMacro(module, EXTRA_COLUMNS) |
           PyModule_AddIntMacro(module, LIBJPEG_TURBO_VERSION_NUMBER);
}

static PyMethodDef methods[] = {
    {"header", py_header, METH_VARARGS, NULL},
    {"cannot_fail", py_cannot_fail, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"plain_header", py_plain_header, METH_VARARGS, NULL},
    {"decode_whole", py_decode_whole, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, add_members},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* each call has a decoder of its own */
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&module); }
