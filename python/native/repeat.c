/* A model's layers make one call again and again on new tensors. The last problem is kept, so that
 * such a call only has to put its addresses in. */
#include "native.h"

enum { INPUTS = 3 };

static struct {
    call call;
    array inputs[INPUTS];
    PyObject *options; /* a copy; null when no call is kept */
    PyObject *out;     /* the output's sizes, strides and type */
} last;

/* Whether the value says all there is to say, now and later. */
static bool is_plain(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

static bool same_value(PyObject *a, PyObject *b) {
    return a == b || (Py_TYPE(a) == Py_TYPE(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
}

static bool same_options(PyObject *options) {
    PyObject *name, *value;
    if (!last.options || PyDict_Size(options) != PyDict_Size(last.options)) return false;
    for (Py_ssize_t at = 0; PyDict_Next(options, &at, &name, &value);) {
        PyObject *kept = PyDict_GetItem(last.options, name);
        if (!kept || !same_value(value, kept)) return false;
    }
    return true;
}

static bool same_layout(const array *a, const array *b) {
    return a->element == b->element && a->axes == b->axes &&
           memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
           memcmp(a->stride, b->stride, sizeof a->stride) == 0;
}

static bool read_inputs(PyObject *const *arguments, place *where, array *inputs) {
    static const char *const names[INPUTS] = {"q", "k", "v"};
    for (int n = 0; n < INPUTS; n++) {
        if (!array_read(arguments[n], names[n], false, where, &inputs[n])) return false;
    }
    return true;
}

void repeat_keep(PyObject *const *arguments, const call *c, PyObject *out) {
    PyObject *value;
    const rapt_problem *p = &c->problem;
    if (p->kernels || p->score_mod || p->mask_mod)
        return; /* they point into the caller's strings */
    for (Py_ssize_t at = 0; PyDict_Next(arguments[3], &at, NULL, &value);) {
        if (!is_plain(value)) return;
    }
    place where = {0};
    array inputs[INPUTS], result;
    bool read =
        read_inputs(arguments, &where, inputs) && array_read(out, "out", true, &where, &result);
    PyObject *recipe = read ? torch_recipe_of(&result) : NULL;
    PyObject *options = recipe ? PyDict_Copy(arguments[3]) : NULL;
    if (!options) {
        Py_XDECREF(recipe);
        PyErr_Clear();
        return;
    }
    Py_XDECREF(last.options);
    Py_XDECREF(last.out);
    last.options = options;
    last.out = recipe;
    memcpy(&last.call, c, offsetof(call, captured));
    memcpy(last.inputs, inputs, sizeof inputs);
}

PyObject *repeat_build(PyObject *const *arguments, call *c) {
    place where = {0};
    array inputs[INPUTS], result;
    if (!same_options(arguments[3]) || !read_inputs(arguments, &where, inputs)) return NULL;
    for (int n = 0; n < INPUTS; n++) {
        if (!same_layout(&inputs[n], &last.inputs[n])) return NULL;
    }
    memcpy(c, &last.call, offsetof(call, captured));
    if (where.device != c->where.device || where.index != c->where.index) return NULL;
    c->problem.device = device_of(&where);

    /* Allocating may let another thread replace what is kept. */
    PyObject *recipe = Py_NewRef(last.out);
    PyObject *out = torch_empty_as(&where, arguments[0], recipe);
    Py_DECREF(recipe);
    if (!out || !array_read(out, "out", true, &where, &result)) {
        Py_XDECREF(out);
        return NULL;
    }
    c->problem.q.data = inputs[0].data;
    c->problem.k.data = inputs[1].data;
    c->problem.v.data = inputs[2].data;
    c->problem.out.data = result.data;
    return out;
}
