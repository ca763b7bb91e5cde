/* What the functions of shmloader.imaging._jpeg share. Include it after Python.h. */
#pragma once

#include "jpeg_decode.h"

static inline struct bytes bytes_of(const Py_buffer *data) { return (struct bytes){data->buf, data->len}; }

/* Calls `store` with the record, if one was made. False if that raises an exception. */
static inline bool store_entry_points(PyObject *store, const struct entry_points *points) {
    if (!points || !points->count) return true;
    PyObject *result = PyObject_CallFunction(store, "y#", points, (Py_ssize_t)entry_points_size(points));
    Py_XDECREF(result);
    return result != NULL;
}
