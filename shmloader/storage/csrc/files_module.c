/* shmloader.storage._files: reads several local files in one call, without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The paths lie end to end in `text`. Path n goes from offsets[n] to offsets[n + 1]. */
struct paths {
    PyObject *folder; /* bytes; relative paths start there */
    Py_buffer text, offsets;
};

static int64_t count_of(const Py_buffer *numbers) { return numbers->len / (Py_ssize_t)sizeof(int64_t); }

static int64_t number_at(const Py_buffer *numbers, int64_t place) {
    int64_t number;
    memcpy(&number, (const char *)numbers->buf + place * sizeof number, sizeof number);
    return number;
}

/* Returns a descriptor, or -1 if the path fails or may be a URL. */
static int open_path(const struct paths *paths, int64_t index) {
    if (index < 0 || index >= count_of(&paths->offsets) - 1) return -1;
    int64_t start = number_at(&paths->offsets, index), stop = number_at(&paths->offsets, index + 1);
    if (start < 0 || stop <= start || stop > paths->text.len) return -1;
    const char *name = (const char *)paths->text.buf + start;
    size_t length = stop - start, before = *name == '/' ? 0 : PyBytes_GET_SIZE(paths->folder) + 1;
    char path[PATH_MAX];
    if (before + length >= sizeof path || memchr(name, 0, length)) return -1;
    if (before) memcpy(path, PyBytes_AS_STRING(paths->folder), before - 1), path[before - 1] = '/';
    memcpy(path + before, name, length);
    path[before + length] = 0;
    return strstr(path + before, "://") ? -1 : open(path, O_RDONLY | O_CLOEXEC);
}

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
static int64_t read_files(const struct paths *paths, const Py_buffer *indices, int64_t count,
                          const Py_buffer *buffer, int64_t limit, volatile int64_t *lengths) {
    int64_t done = 0;
    for (int64_t used = 0; done < count && used <= buffer->len; done++) {
        int fd = open_path(paths, number_at(indices, done));
        if (fd < 0) break;
        int64_t length = read_all(fd, (char *)buffer->buf + used, buffer->len - used, limit);
        close(fd);
        if (length < 0) break;
        lengths[done] = length;
        used += length;
    }
    return done;
}

static PyObject *py_read_many(PyObject *Py_UNUSED(module), PyObject *args) {
    struct paths paths;
    Py_buffer indices, buffer, lengths;
    long long limit, done;
    if (!PyArg_ParseTuple(args, "O&(y*y*)y*w*Lw*", PyUnicode_FSConverter, &paths.folder, &paths.text, &paths.offsets,
                          &indices, &buffer, &limit, &lengths))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = read_files(&paths, &indices, Py_MIN(count_of(&indices), count_of(&lengths)), &buffer, limit, lengths.buf);
    Py_END_ALLOW_THREADS
    Py_DECREF(paths.folder);
    Py_buffer *held[] = {&paths.text, &paths.offsets, &indices, &buffer, &lengths};
    for (size_t n = 0; n < sizeof held / sizeof *held; n++) PyBuffer_Release(held[n]);
    return PyLong_FromLongLong(done);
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
