/* Tells the package's Python which axes of each array count sequences and heads, so that it can
 * shard and map any option. rapt/_axes.py reads the letters. */
#include "fields.h"

static char letter_of(rapt_axis axis) {
    switch (axis) {
    case KEY_ENTRIES:
        return 'e';
    case BATCH:
    case QUERY_ENTRIES:
    case NEW_ENTRIES:
    case SCORE_ENTRIES:
        return 'b';
    case HEADS_Q:
    case HEADS_KV:
        return 'h';
    default:
        return '.';
    }
}

/* Its letters, with the heads before the tokens, and whether `heads_first` decides that order. */
static PyObject *axes_of(const field *f) {
    static const int order[] = {0, 2, 1, 3};
    if (f->kind != TENSOR) {
        const char *words = f->detail == PER_SEQUENCE ? "b" : f->detail == PAGE_ROWS ? "b." : "";
        return Py_BuildValue("sO", f->kind == WORDS ? words : "", Py_False);
    }
    char letters[5] = "";
    for (int n = 0, used = 0; n < 4; n++) {
        if (f->axes[order[n]] != ONE) letters[used++] = letter_of(f->axes[order[n]]);
    }
    return Py_BuildValue("sN", letters, PyBool_FromLong(has_rows(f)));
}

bool axes_start(PyObject *module) {
    PyObject *table = PyDict_New();
    bool made = table != NULL;
    for (int f = 0; made && f < FIELDS; f++) {
        PyObject *axes = axes_of(&fields[f]);
        made = axes && PyDict_SetItem(table, field_names[f], axes) == 0;
        Py_XDECREF(axes);
    }
    made = made && PyModule_AddObjectRef(module, "axes", table) == 0;
    Py_XDECREF(table);
    return made;
}
