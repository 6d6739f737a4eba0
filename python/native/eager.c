/* Decides whether a PyTorch call can skip the dispatcher and autograd, and makes the commonest
 * such call with no more Python. */
#include "native.h"

/* The same bits as in rapt/torch/_library.py. */
enum { NEEDS_GRAD = 1, NEEDS_DISPATCH = 2, NEEDS_AUTOCAST = 4, NEEDS_PROFILED = 8 };

/* Lent by rapt/torch/_library.py. `intercepted` is a tuple of functions, of which one returns true
 * when something must see each operator. */
static struct {
    PyObject *tensor, *parameter, *is_neg, *mark_written;
    PyObject *grad_enabled, *autocast_enabled, *intercepted, *forward_ad, *profiler;
} torch;

static struct {
    PyObject *requires_grad, *is_meta, *current_level, *is_profiling, *dropout, *out;
} names;

PyObject *eager_start(PyObject *self, PyObject *args) {
    (void)self;
    static PyObject *kept;
    PyObject *module;
    if (kept) Py_RETURN_NONE;
    if (!PyArg_ParseTuple(args, "OOOOOOO!OO", &module, &torch.tensor, &torch.parameter,
                          &torch.mark_written, &torch.grad_enabled, &torch.autocast_enabled,
                          &PyTuple_Type, &torch.intercepted, &torch.forward_ad, &torch.profiler)) {
        return NULL;
    }
    names.requires_grad = PyUnicode_InternFromString("requires_grad");
    names.is_meta = PyUnicode_InternFromString("is_meta");
    names.current_level = PyUnicode_InternFromString("_current_level");
    names.is_profiling = PyUnicode_InternFromString("_is_profiler_enabled");
    names.dropout = PyUnicode_InternFromString("dropout");
    names.out = PyUnicode_InternFromString("out");
    torch.is_neg = PyErr_Occurred() ? NULL : PyObject_GetAttrString(torch.tensor, "is_neg");
    if (!torch.is_neg || !torch_start(module)) return NULL;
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
    int needs = in_dual_level() ? NEEDS_DISPATCH : 0;
    if (truth_of(PyObject_GetAttr(torch.profiler, names.is_profiling))) needs |= NEEDS_PROFILED;
    if (torch_dispatches_plainly()) return needs;
    if (truth_of(PyObject_CallNoArgs(torch.autocast_enabled))) needs |= NEEDS_AUTOCAST;
    for (Py_ssize_t n = PyTuple_Size(torch.intercepted) - 1; n >= 0; n--) {
        if (truth_of(PyObject_CallNoArgs(PyTuple_GetItem(torch.intercepted, n)))) {
            return needs | NEEDS_DISPATCH;
        }
    }
    return needs;
}

/* PyTorch negates some views lazily, and gives some zeros no memory. Its dispatcher makes both
 * real. Any other tensor without data is refused when it is read, unless the call is on meta. */
static bool is_lazy(PyObject *tensor, bool is_q) {
    dl_tensor view;
    if (!torch_view(tensor, &view)) {
        PyErr_Clear();
        return is_q && truth_of(PyObject_GetAttr(tensor, names.is_meta));
    }
    if (!view.data) return truth_of(PyObject_CallMethod(tensor, "_is_zerotensor", NULL));
    return truth_of(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL));
}

static int needs_of(PyObject *object, bool is_q) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != torch.tensor && type != torch.parameter) {
        return torch_is_tensor(object) ? NEEDS_DISPATCH : 0;
    }
    return (truth_of(PyObject_GetAttr(object, names.requires_grad)) ? NEEDS_GRAD : 0) |
           (is_lazy(object, is_q) ? NEEDS_DISPATCH : 0);
}

/* Of the values in a dict, or in a tuple of dicts. Negative on an error. */
static int needs_of_dicts(PyObject *dicts) {
    int needs = 0;
    bool several = PyTuple_Check(dicts);
    for (Py_ssize_t n = several ? PyTuple_Size(dicts) : 1; n-- > 0;) {
        PyObject *value, *dict = several ? PyTuple_GetItem(dicts, n) : dicts;
        if (!PyDict_Check(dict)) {
            fail_type("the options", "a dict", dict);
            return -1;
        }
        for (Py_ssize_t at = 0; PyDict_Next(dict, &at, NULL, &value);) {
            if (value != Py_None && !PyBool_Check(value)) needs |= needs_of(value, false);
        }
    }
    return needs;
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
    /* Asking whether one of torch.func's tensors is lazy would take a millisecond. */
    int modes = needs_of_modes();
    if (modes & NEEDS_DISPATCH) return modes;
    int needs = needs_of_dicts(arguments[3]);
    if (needs < 0) return needs;
    needs |= modes;
    for (int n = 0; n < 3; n++) needs |= needs_of(arguments[n], n == 0);
    if (needs & NEEDS_GRAD && !truth_of(PyObject_CallNoArgs(torch.grad_enabled)))
        needs &= ~NEEDS_GRAD;
    return needs;
}

PyObject *eager_needs(PyObject *const *arguments) {
    int needs = classify(arguments);
    return needs < 0 ? NULL : PyLong_FromLong(needs);
}

bool eager_mark_written(PyObject *cache) {
    PyObject *done = PyObject_CallFunction(torch.mark_written, "((O))", cache);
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
    if (needs || !PyDict_Check(arguments[3]) || is_on(arguments[3], names.dropout))
        return PyLong_FromLong(needs);

    call c;
    c.narrowed = NULL;
    PyObject *out = repeat_build(arguments, &c);
    if (!out && !PyErr_Occurred()) out = build_anew(arguments, &c);
    PyObject *done = out ? call_run_built(RAPT_FORWARD, &c) : NULL;
    if (!done) Py_CLEAR(out);
    Py_XDECREF(done);
    Py_XDECREF(c.narrowed);
    return out;
}
