/* Statuses as Python exceptions. */
#include "native.h"

#include <ctype.h>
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

bool check_count(Py_ssize_t count, Py_ssize_t wanted) {
    return count == wanted || fail(PyExc_TypeError, "expected %zd arguments", wanted);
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

/* What the library's messages say, and what Python's say in its place. */
static const struct {
    const char *c, *python;
} spellings[] = {
#define RAPT_ARRAY(member, keyword, ...) {#member, #keyword},
#define RAPT_INTEGER RAPT_ARRAY
#define RAPT_FLAG RAPT_ARRAY
#define RAPT_DERIVED_INTEGER(member, words, ...) {#member, words},
#define RAPT_DERIVED_FLAG RAPT_DERIVED_INTEGER
#include "core/fields.def"
    {".type", ""},
    {".data", "'s address"},
    {".stride[0]", "'s batch stride"},
    {".stride[1]", "'s token stride"},
    {".stride[2]", "'s head stride"},
    {".stride[3]", "'s last stride"},
    {"context.threads", "threads"},
    {"context.workspace_size", "workspace's size in bytes"},
    {"rapt_store", "rapt.store"},
    {"dim_k", "k's head dim"},
    {"part_out", "outs"},
    {"part_lse", "lses"},
    {"part_out_stride", "outs' first stride"},
    {"part_lse_stride", "lses' first stride"},
    {"0 without its flag", "None"},
};

/* A name beside `=` is one of the kernels' settings. */
static bool continues_name(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '=';
}

/* Returns the length of the library's name that starts at `at`, or 0 if none does. */
static size_t name_at(const char *message, const char *at, const char **python) {
    if (*at != '.' && at > message && continues_name(at[-1])) return 0;
    for (size_t n = 0; n < COUNT(spellings); n++) {
        size_t length = strlen(spellings[n].c);
        if (strncmp(at, spellings[n].c, length) != 0 || continues_name(at[length])) continue;
        *python = spellings[n].python;
        return length;
    }
    return 0;
}

bool problem_ok(rapt_status status) {
    /* The other statuses quote paths and compilers, not fields. */
    if (status != RAPT_INVALID_ARGUMENT && status != RAPT_UNSUPPORTED) return status_ok(status);
    const char *message = rapt_last_error(), *at = message;
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (!stream) return status_ok(status);
    /* From the first quotation mark on, the text may be the caller's own. */
    while (*at && *at != '"') {
        const char *python = NULL;
        size_t length = name_at(message, at, &python);
        (void)(length ? fputs(python, stream) : fputc(*at, stream));
        at += length ? length : 1;
    }
    (void)fputs(at, stream);
    raise_text(exception_for(status), fclose(stream) == 0 ? text : message);
    free(text);
    return false;
}
