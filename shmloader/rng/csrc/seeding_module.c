/* shmloader.rng._seeding: the arithmetic that seeds each sample. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "twister.h"

static PyObject *py_mix(PyObject *Py_UNUSED(module), PyObject *const *words, Py_ssize_t count) {
    uint64_t state = 0;
    for (Py_ssize_t n = 0; n < count; n++) {
        uint64_t word = PyLong_AsUnsignedLongLongMask(words[n]);
        if (word == UINT64_MAX && PyErr_Occurred()) return NULL;
        state += word + 0x9E3779B97F4A7C15;
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
        state = (state ^ state >> 27) * 0x94D049BB133111EB;
        state ^= state >> 31;
    }
    return PyLong_FromUnsignedLongLong(state);
}

/* The state of NumPy's MT19937. */
struct state {
    uint32_t words[TWISTER_WORDS];
    int position;
};

static PyObject *py_reseed(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyByteArray_Check(args[1]) || PyByteArray_GET_SIZE(args[1]) != 8)
        return PyErr_Format(PyExc_TypeError, "reseed() takes a state, 8 bytes and a seed");
    uint64_t seed = PyLong_AsUnsignedLongLongMask(args[2]);
    Py_buffer buffer;
    if ((seed == UINT64_MAX && PyErr_Occurred()) || PyObject_GetBuffer(args[0], &buffer, PyBUF_WRITABLE) < 0)
        return NULL;
    struct state *state = buffer.buf;
    PyObject *result;
    if (buffer.len != sizeof *state || (uintptr_t)state % sizeof(uint32_t)) {
        result = PyErr_Format(PyExc_ValueError, "this is not a Mersenne Twister's state");
    } else {
        char *mark = PyByteArray_AS_STRING(args[1]);
        const uint32_t *last_words = state->words + TWISTER_WORDS - 2;
        result = PyBool_FromLong(state->position != TWISTER_WORDS || memcmp(mark, last_words, 8));
        seed_words(state->words, (uint32_t[]){seed >> 32, seed}, 2);
        state->position = TWISTER_WORDS;
        memcpy(mark, last_words, 8);
    }
    PyBuffer_Release(&buffer);
    return result;
}

static PyMethodDef methods[] = {
    {"mix", (PyCFunction)(void (*)(void))py_mix, METH_FASTCALL, NULL},
    {"reseed", (PyCFunction)(void (*)(void))py_reseed, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* it keeps no state */
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_seeding", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__seeding(void) { return PyModuleDef_Init(&module); }
