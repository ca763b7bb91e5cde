/* `load_run` and `pack` of shmloader.imaging._jpeg. They check the arguments, and release the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "axis_argument.h"
#include "jpeg_module.h"
#include "run.h"

enum { MOST_STEPS = 32 };

static bool is_side(int length) { return 0 < length && length <= LARGEST_SIDE; }

static bool is_span(int bits) { return bits >= 0 && bits <= 1 << 20 && bits % 32 == 0; }

static bool read_step(PyObject *tuple, struct step *s) {
    if (!PyArg_Parse(tuple, "(iiiid(dd)(dd))", &s->kind, &s->width, &s->height, &s->filter, &s->p, s->scale,
                     s->scale + 1, s->ratio, s->ratio + 1))
        return false;
    bool has_height = is_side(s->height) || (s->kind == RESIZE_SHORTER && !s->height);
    if (is_side(s->width) && has_height && s->filter >= 0 && s->filter < FILTERS) return true;
    PyErr_SetString(PyExc_ValueError, "a step has no valid size or filter");
    return false;
}

/* What a sample refers to, for as long as the call lasts. */
struct held {
    Py_buffer file, out, entry_points;
    PyObject *store;
};

static bool read_sample(PyObject *tuple, struct sample *sample, struct held *held, const struct run *run) {
    unsigned long long seed;
    long long task_id;
    if (!PyArg_Parse(tuple, "(y*KLw*(y*O))", &held->file, &seed, &task_id, &held->out, &held->entry_points,
                     &held->store))
        return false;
    *sample = (struct sample){bytes_of(&held->file), seed, task_id, held->out.buf, held->out.len,
                              bytes_of(&held->entry_points)};
    if (held->store != Py_None) sample->new_entry_points = PyMem_Calloc(1, sizeof(struct entry_points));
    size_t element = run->job.table ? run->job.entry_bytes : run->job.form == FLOATS ? sizeof(float) : 1;
    size_t bytes = 3 * element * run->width * run->height, packet = sizeof(struct packet_header) + bytes;
    bool fits = run->writes_packets ? packet <= sample->room && packet <= INT32_MAX : bytes == sample->room;
    if (fits && !((uintptr_t)sample->out % (run->writes_packets ? sizeof(int32_t) : element))) return true;
    PyErr_SetString(PyExc_ValueError, "an output does not fit the size");
    return false;
}

static PyObject *results_of(const struct run *run, const struct sample *samples, Py_ssize_t count) {
    PyObject *pixels = PyList_New(count);
    for (Py_ssize_t n = 0; pixels && n < count; n++) {
        PyObject *number = PyLong_FromLongLong((long long)samples[n].width * samples[n].height);
        if (number) PyList_SET_ITEM(pixels, n, number);
        else Py_CLEAR(pixels);
    }
    return Py_BuildValue("N(LL)(LL)", pixels, (long long)run->decoding.cpu, (long long)run->decoding.wall,
                         (long long)run->rendering.cpu, (long long)run->rendering.wall);
}

static PyObject *load_checked(struct run *run, PyObject *given) {
    Py_ssize_t count = PyTuple_GET_SIZE(given), read = 0;
    struct sample *samples = PyMem_Calloc(count, sizeof *samples);
    struct held *held = PyMem_Calloc(count, sizeof *held);
    PyObject *result = samples && held ? NULL : PyErr_NoMemory();
    if (samples && held) {
        while (read < count && read_sample(PyTuple_GET_ITEM(given, read), samples + read, held + read, run))
            read++;
        if (read == count) {
            Py_BEGIN_ALLOW_THREADS
            load_run(run, samples, count);
            Py_END_ALLOW_THREADS
            result = results_of(run, samples, count);
        }
        for (Py_ssize_t n = 0; n < count; n++) {
            if (result && !store_entry_points(held[n].store, samples[n].new_entry_points)) Py_CLEAR(result);
            PyMem_Free(samples[n].new_entry_points);
            PyBuffer_Release(&held[n].file);
            PyBuffer_Release(&held[n].out);
            PyBuffer_Release(&held[n].entry_points);
        }
    }
    PyMem_Free(samples);
    PyMem_Free(held);
    return result;
}

static PyObject *py_load_run(PyObject *Py_UNUSED(module), PyObject *args) {
    struct step steps[MOST_STEPS];
    struct run run = {.steps = steps, .job.channels = 3};
    PyObject *samples, *operations, *result = NULL;
    Py_buffer table, status;
    unsigned form, pass_order;
    int simd, exif_transpose, is_timed, writes_packets = false;
    float *mean = run.job.mean, *std = run.job.std;
    if (!PyArg_ParseTuple(args, "O!O!(ii)I(fff)(fff)z*Idpiw*p|pi", &PyTuple_Type, &samples, &PyTuple_Type, &operations,
                          &run.width, &run.height, &form, mean, mean + 1, mean + 2, std, std + 1, std + 2, &table,
                          &pass_order, &run.most_pixels, &exif_transpose, &simd, &status, &is_timed, &writes_packets,
                          &run.span))
        return NULL;
    run.job.form = form, run.job.simd = usable_simd(simd);
    run.job.table = table.buf, run.job.entry_bytes = table.len / (3 * 256);
    run.pass_order = pass_order, run.exif_transpose = exif_transpose, run.is_timed = is_timed;
    run.status = status.buf, run.writes_packets = writes_packets;
    size_t count = PyTuple_GET_SIZE(operations);
    bool has_form = table.buf ? form < FLOATS && (run.job.entry_bytes == 2 || run.job.entry_bytes == 4) : form <= FLOATS;
    has_form &= writes_packets ? form == INTERLEAVED && !table.buf && is_span(run.span) : !run.span;
    if (has_form && is_side(run.width) && is_side(run.height) && count <= MOST_STEPS && status.len >= 16 &&
        !((uintptr_t)status.buf % 8)) {
        while (run.step_count < count && read_step(PyTuple_GET_ITEM(operations, run.step_count), steps + run.step_count))
            run.step_count++;
        if (run.step_count == count) result = load_checked(&run, samples);
    } else {
        PyErr_SetString(PyExc_ValueError, "the arguments do not describe a run");
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&status);
    return result;
}

static PyObject *py_pack(PyObject *Py_UNUSED(module), PyObject *args) {
    struct packing packing;
    Py_buffer data, out;
    unsigned filter;
    int vertical_first;
    if (!PyArg_ParseTuple(args, "y*O&O&Ipiw*", &data, read_axis, &packing.x, read_axis, &packing.y, &filter,
                          &vertical_first, &packing.span, &out))
        return NULL;
    packing.filter = filter, packing.vertical_first = vertical_first, packing.out = out.buf, packing.room = out.len;
    bool fits = filter < FILTERS && packing.span && is_span(packing.span) && !((uintptr_t)out.buf % sizeof(int32_t));
    size_t length = 0;
    Py_BEGIN_ALLOW_THREADS
    if (fits) length = pack_jpeg(bytes_of(&data), &packing);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return fits ? PyLong_FromSize_t(length) : PyErr_Format(PyExc_ValueError, "the arguments do not describe a packet");
}

PyMethodDef RUN_METHODS[] = {
    {"pack", py_pack, METH_VARARGS, NULL},
    {"load_run", py_load_run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
