/* Reads a plan.Axis for the format "O&". Include it after Python.h. */
#pragma once

#include "taps.h"

static inline int read_axis(PyObject *tuple, void *address) {
    struct axis *a = address;
    if (!PyArg_ParseTuple(tuple, "iipiiip", &a->start, &a->length, &a->flip_before, &a->scaled,
                          &a->offset, &a->size, &a->flip_after))
        return 0;
    if (a->start >= 0 && a->length > 0 && a->length < INT_MAX - a->start && a->offset >= 0 &&
        a->size > 0 && a->size < INT_MAX - 4 && a->scaled > 0 && a->offset <= a->scaled - a->size)
        return 1;
    PyErr_SetString(PyExc_ValueError, "the plan is empty or reaches outside the image");
    return 0;
}
