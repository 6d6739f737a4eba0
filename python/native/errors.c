/* Statuses as Python exceptions. */
#include "native.h"

#include <stdarg.h>

static PyObject *unsupported_error;

bool errors_start(PyObject *module) {
    unsupported_error =
        PyErr_NewExceptionWithDoc("rapt.UnsupportedError", "A valid problem that Rapt cannot run.",
                                  PyExc_NotImplementedError, NULL);
    return unsupported_error &&
           PyModule_AddObjectRef(module, "UnsupportedError", unsupported_error) == 0;
}

/* Messages can hold paths and cut-off text, so they need not be valid UTF-8. */
static bool raise_text(PyObject *kind, const char *message) {
    PyErr_Clear();
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    if (text) PyErr_SetObject(kind, text);
    Py_XDECREF(text);
    return false;
}

bool fail(PyObject *kind, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return raise_text(kind, message);
}

bool fail_type(const char *name, const char *wanted, PyObject *value) {
    PyErr_Clear();
    PyObject *type = PyObject_GetAttrString((PyObject *)Py_TYPE(value), "__name__");
    if (type) PyErr_Format(PyExc_TypeError, "%s must be %s, not %S", name, wanted, type);
    Py_XDECREF(type);
    return false;
}

static PyObject *exception_for(rapt_status status) {
    switch (status) {
    case RAPT_INVALID_ARGUMENT:
        return PyExc_ValueError;
    case RAPT_UNSUPPORTED:
        return unsupported_error;
    case RAPT_OUT_OF_MEMORY:
        return PyExc_MemoryError;
    case RAPT_FILE_ERROR:
        return PyExc_OSError;
    default:
        return PyExc_RuntimeError;
    }
}

bool status_ok(rapt_status status) {
    return status == RAPT_OK || raise_text(exception_for(status), rapt_last_error());
}
