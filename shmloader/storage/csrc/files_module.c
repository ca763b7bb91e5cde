/* shmloader.storage._files: reads several local files in one call, without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

struct file {
    PyObject *path; /* bytes */
    Py_buffer buffer;
    int follows; /* it has the same buffer as the file before it */
};

static ssize_t read_some(int fd, char *to, size_t most) {
    ssize_t count;
    do count = read(fd, to, most);
    while (count < 0 && errno == EINTR);
    return count;
}

/* Returns the length of an open file, `room + 1` if it turns out to be longer, or -1. */
static int64_t read_all(int fd, char *to, int64_t room, int64_t limit) {
    struct stat status;
    if (fstat(fd, &status) < 0 || status.st_size > room || status.st_size > limit) return -1;
    int64_t length = 0;
    ssize_t count;
    char extra;
    do {
        count = length < room ? read_some(fd, to + length, room - length) : read_some(fd, &extra, 1);
        length += count;
        /* A pipe has no size, and a file may grow. Only then is another read needed. */
    } while (count > 0 && length <= room && (length != status.st_size || length == room));
    return count < 0 || length > limit ? -1 : length;
}

/* Stops at the first file that fails or is too large. Another thread may watch `lengths` fill. */
static Py_ssize_t read_files(const struct file *files, Py_ssize_t count, int64_t limit,
                             volatile int64_t *lengths) {
    int64_t used = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!files[i].follows) used = 0;
        if (used > files[i].buffer.len) return i;
        int fd = open(PyBytes_AS_STRING(files[i].path), O_RDONLY | O_CLOEXEC);
        if (fd < 0) return i;
        int64_t length = read_all(fd, (char *)files[i].buffer.buf + used, files[i].buffer.len - used, limit);
        close(fd);
        if (length < 0) return i;
        lengths[i] = length;
        used += length;
    }
    return count;
}

/* Returns how many of the first files have a valid path and a writable buffer. */
static Py_ssize_t prepare(struct file *files, Py_ssize_t count, PyObject *paths, PyObject *buffers) {
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyUnicode_FSConverter(PyTuple_GET_ITEM(paths, i), &files[i].path) ||
            PyObject_GetBuffer(PyTuple_GET_ITEM(buffers, i), &files[i].buffer, PyBUF_WRITABLE) < 0) {
            Py_XDECREF(files[i].path);
            PyErr_Clear(); /* the caller meets the error again when it reads this file alone */
            return i;
        }
        files[i].follows = i && PyTuple_GET_ITEM(buffers, i) == PyTuple_GET_ITEM(buffers, i - 1);
    }
    return count;
}

static PyObject *py_read_many(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *paths, *buffers;
    long long limit;
    Py_buffer lengths;
    if (!PyArg_ParseTuple(args, "O!O!Lw*", &PyTuple_Type, &paths, &PyTuple_Type, &buffers, &limit, &lengths))
        return NULL;
    Py_ssize_t count = Py_MIN(PyTuple_GET_SIZE(paths), PyTuple_GET_SIZE(buffers)), done;
    count = Py_MIN(count, lengths.len / (Py_ssize_t)sizeof(int64_t));
    struct file *files = PyMem_Calloc(count, sizeof *files);
    if (!files) {
        PyBuffer_Release(&lengths);
        return PyErr_NoMemory();
    }
    count = prepare(files, count, paths, buffers);
    Py_BEGIN_ALLOW_THREADS
    done = read_files(files, count, limit, lengths.buf);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_DECREF(files[i].path);
        PyBuffer_Release(&files[i].buffer);
    }
    PyMem_Free(files);
    PyBuffer_Release(&lengths);
    return PyLong_FromSsize_t(done);
}

static PyMethodDef methods[] = {
    {"read_many", py_read_many, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* it keeps no state */
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_files", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__files(void) { return PyModuleDef_Init(&module); }
