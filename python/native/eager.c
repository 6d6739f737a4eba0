/* Decides whether a PyTorch call can skip the dispatcher and autograd, and makes the commonest
 * such call with no more Python. */
#include "native.h"

/* The same bits as in rapt/torch/_library.py. */
enum { NEEDS_GRAD = 1, NEEDS_DISPATCH = 2, NEEDS_AUTOCAST = 4 };

/* Lent by rapt/torch/_library.py. `intercepted` is a tuple of functions, of which one returns true
 * when something must see each operator. */
static struct {
    PyObject *tensor, *parameter, *mark_written;
    PyObject *grad_enabled, *autocast_enabled, *intercepted, *forward_ad;
} torch;

static struct { PyObject *requires_grad, *is_meta, *current_level, *dropout, *out; } names;

PyObject *eager_start(PyObject *self, PyObject *args) {
    (void)self;
    static PyObject *kept;
    PyObject *module;
    if (kept) Py_RETURN_NONE;
    if (!PyArg_ParseTuple(args, "OOOOOOO!O", &module, &torch.tensor, &torch.parameter,
                          &torch.mark_written, &torch.grad_enabled, &torch.autocast_enabled,
                          &PyTuple_Type, &torch.intercepted, &torch.forward_ad)) {
        return NULL;
    }
    names.requires_grad = PyUnicode_InternFromString("requires_grad");
    names.is_meta = PyUnicode_InternFromString("is_meta");
    names.current_level = PyUnicode_InternFromString("_current_level");
    names.dropout = PyUnicode_InternFromString("dropout");
    names.out = PyUnicode_InternFromString("out");
    if (PyErr_Occurred() || !torch_start(module)) return NULL;
    kept = Py_NewRef(args);
    Py_RETURN_NONE;
}

/* Takes the reference. An error reads as true, which leads to a path that reports it. */
static bool truth_of(PyObject *value) {
    int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    if (truth < 0) PyErr_Clear();
    return truth != 0;
}

static bool in_dual_level(void) {
    PyObject *level = PyObject_GetAttr(torch.forward_ad, names.current_level);
    bool inside = level && PyLong_AsLong(level) >= 0;
    Py_XDECREF(level);
    PyErr_Clear();
    return inside;
}

static int needs_of_modes(void) {
    int needs = truth_of(PyObject_CallNoArgs(torch.autocast_enabled)) ? NEEDS_AUTOCAST : 0;
    for (Py_ssize_t n = PyTuple_Size(torch.intercepted) - 1; n >= 0; n--) {
        if (truth_of(PyObject_CallNoArgs(PyTuple_GetItem(torch.intercepted, n)))) {
            return needs | NEEDS_DISPATCH;
        }
    }
    return in_dual_level() ? needs | NEEDS_DISPATCH : needs;
}

static int needs_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != torch.tensor && type != torch.parameter) {
        return torch_is_tensor(object) ? NEEDS_DISPATCH : 0;
    }
    return truth_of(PyObject_GetAttr(object, names.requires_grad)) ? NEEDS_GRAD : 0;
}

/* Negative on an error. */
static int classify(PyObject *const *arguments) {
    static const char *const inputs[] = {"q", "k", "v"};
    for (int n = 0; n < 3; n++) {
        if (!torch_is_tensor(arguments[n])) {
            fail_type(inputs[n], "a PyTorch tensor, as q is", arguments[n]);
            return -1;
        }
    }
    if (!PyDict_Check(arguments[3])) {
        fail_type("the options", "a dict", arguments[3]);
        return -1;
    }
    int needs = needs_of_modes();
    for (int n = 0; n < 3; n++) needs |= needs_of(arguments[n]);
    PyObject *value;
    for (Py_ssize_t at = 0; PyDict_Next(arguments[3], &at, NULL, &value);) {
        needs |= needs_of(value);
    }
    if (needs & NEEDS_GRAD && !truth_of(PyObject_CallNoArgs(torch.grad_enabled)))
        needs &= ~NEEDS_GRAD;
    bool dispatch =
        needs & NEEDS_DISPATCH || truth_of(PyObject_GetAttr(arguments[0], names.is_meta));
    return dispatch ? needs | NEEDS_DISPATCH : needs;
}

PyObject *eager_needs(PyObject *const *arguments) {
    int needs = classify(arguments);
    return needs < 0 ? NULL : PyLong_FromLong(needs);
}

bool eager_mark_written(PyObject *k, PyObject *v) {
    PyObject *done = PyObject_CallFunction(torch.mark_written, "((OO))", k, v);
    Py_XDECREF(done);
    return done != NULL;
}

static bool is_on(PyObject *options, PyObject *name) {
    PyObject *value = PyDict_GetItem(options, name);
    return value && truth_of(Py_NewRef(value));
}

/* Returns `out`, having filled in `c`. */
static PyObject *build_anew(PyObject *const *arguments, call *c) {
    PyObject *buffers = Py_BuildValue("{OO}", names.out, Py_True);
    if (!buffers) return NULL;
    PyObject *const full[] = {arguments[0], arguments[1], arguments[2], buffers, arguments[3]};
    PyObject *out =
        problem_build(RAPT_FORWARD, full, c) ? PyObject_GetItem(buffers, names.out) : NULL;
    Py_DECREF(buffers);
    if (out) repeat_keep(arguments, c, out);
    return out;
}

/* Returns `out`, or else the bits that eager_needs would, having done nothing. */
PyObject *eager_attend(PyObject *const *arguments) {
    int needs = classify(arguments);
    if (needs < 0) return NULL;
    if (needs || is_on(arguments[3], names.dropout)) return PyLong_FromLong(needs);

    call c;
    PyObject *out = repeat_build(arguments, &c);
    if (!out && !PyErr_Occurred()) out = build_anew(arguments, &c);
    PyObject *done = out ? call_run_built(RAPT_FORWARD, &c) : NULL;
    if (!done) Py_CLEAR(out);
    Py_XDECREF(done);
    return out;
}
