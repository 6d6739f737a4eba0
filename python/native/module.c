/* rapt._native: the entry points. rapt/_native.pyi gives their signatures. */
#include "core/fields.h"
#include "native.h"

static rapt_pass pass_of(PyObject *number) {
    return (rapt_pass)(PyLong_AsUnsignedLongMask(number) % RAPT_PASS_COUNT);
}

static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    return check_count(count, 6) ? call_run(pass_of(args[0]), args + 1) : NULL;
}

static PyObject *plan(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    return check_count(count, 6) ? call_plan(pass_of(args[0]), args + 1) : NULL;
}

static PyObject *needs(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    return check_count(count, 4) ? eager_needs(args) : NULL;
}

static PyObject *attend(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    return check_count(count, 4) ? eager_attend(args) : NULL;
}

/* Binds (parts, [batch,] tokens, heads, dim), less the first axis or the last. */
static bool bind_merged(const array *a, const array *outs, bool has_parts, bool has_dim,
                        rapt_tensor *tensor, int64_t *part_stride) {
    enum { PART_AXIS = 4 };
    layout l = {0};
    for (int n = !has_parts; n < outs->axes - !has_dim; n++) {
        l.size[l.axes] = outs->shape[n];
        l.axis[l.axes++] = n ? n + 4 - outs->axes : PART_AXIS;
    }
    int64_t strides[MAX_AXES] = {0};
    if (!array_bind(a, &l, tensor, strides)) return false;
    memcpy(tensor->stride, strides, sizeof tensor->stride);
    if (has_parts) *part_stride = strides[PART_AXIS];
    return true;
}

static bool build_merge(PyObject *const *args, place *where, rapt_merge_problem *m) {
    static const char *const names[] = {"outs", "lses", "out", "lse"};
    array a[4];
    for (int n = 0; n < 4; n++) {
        if (!array_read(args[n], names[n], n >= 2, where, &a[n])) return false;
    }
    if (a->axes < 4) {
        return array_fail_shape(a, "be (parts, batch, tokens, heads, dim), or lack the batch", 0,
                                NULL);
    }
    const int64_t *last = a->shape + a->axes - 3;
    *m = (rapt_merge_problem){.struct_size = sizeof *m,
                              .device = device_of(where),
                              .device_index = index_of(where),
                              .parts = a->shape[0],
                              .batch = a->axes == 5 ? a->shape[1] : 1,
                              .len_q = last[0],
                              .heads = last[1],
                              .dim = last[2]};
    return bind_merged(&a[0], a, true, true, &m->part_out, &m->part_out_stride) &&
           bind_merged(&a[1], a, true, false, &m->part_lse, &m->part_lse_stride) &&
           bind_merged(&a[2], a, false, true, &m->out, NULL) &&
           bind_merged(&a[3], a, false, false, &m->lse, NULL);
}

static PyObject *merge(PyObject *self, PyObject *const *args, Py_ssize_t count);

/* The library refuses a stride of 0 between parts as a forgotten one, so expanded parts are copied.
 */
static PyObject *merge_with_copy(PyObject *const *args, int expanded, bool torch) {
    PyObject *copied[] = {args[0], args[1], args[2], args[3]};
    copied[expanded] = PyObject_CallMethod(args[expanded], torch ? "contiguous" : "copy", NULL);
    PyObject *done = copied[expanded] ? merge(NULL, copied, COUNT(copied)) : NULL;
    Py_XDECREF(copied[expanded]);
    return done;
}

static PyObject *merge(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    place where = {0};
    rapt_merge_problem problem;
    rapt_context context = {.struct_size = sizeof context};
    if (!check_count(count, 4) || !build_merge(args, &where, &problem)) return NULL;
    if (!problem.part_out_stride || !problem.part_lse_stride) {
        return merge_with_copy(args, problem.part_out_stride != 0, where.torch);
    }
    if (where.torch && !torch_lend(&where, &context)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_merge(&problem, &context);
    PyEval_RestoreThread(thread);
    return problem_ok(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *device_count(PyObject *self, PyObject *args) {
    (void)self;
    int device = 0;
    int32_t count = 0;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_device_count((rapt_device)device, &count);
    PyEval_RestoreThread(thread);
    if (status == RAPT_NO_DEVICE) return PyLong_FromLong(0);
    return status_ok(status) ? PyLong_FromLong(count) : NULL;
}

static PyObject *device_describe(PyObject *self, PyObject *args) {
    (void)self;
    int device = 0;
    int index = 0;
    rapt_device_info info = {.struct_size = sizeof info};
    if (!PyArg_ParseTuple(args, "ii", &device, &index)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_device_describe((rapt_device)device, index, &info);
    PyEval_RestoreThread(thread);
    if (!status_ok(status)) return NULL;
    return Py_BuildValue("sssNLL", info.name, info.arch, info.families,
                         PyUnicode_DecodeFSDefault(info.compiler), (long long)info.processors,
                         (long long)info.memory_bytes);
}

static PyObject *load_pack(PyObject *self, PyObject *path) {
    (void)self;
    PyObject *bytes = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&bytes)) return NULL;
    const char *name = PyBytes_AsString(bytes);
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_pack_load(name);
    PyEval_RestoreThread(thread);
    Py_DECREF(bytes);
    return status_ok(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *clear_plans(PyObject *self, PyObject *unused) {
    (void)self;
    (void)unused;
    plans_clear();
    spare_workspace_free();
    Py_RETURN_NONE;
}

static PyObject *plan_count(PyObject *self, PyObject *unused) {
    (void)self;
    (void)unused;
    return PyLong_FromLong(plans_count());
}

static PyObject *send_host_arrays_to(PyObject *self, PyObject *args) {
    (void)self;
    int device = 0, index = 0;
    if (!PyArg_ParseTuple(args, "i|i", &device, &index)) return NULL;
    host_arrays_index = index;
    host_arrays_device = (rapt_device)device;
    Py_RETURN_NONE;
}

/* Called without the GIL, on any thread. */
static void log_line(void *unused, const char *line) {
    (void)unused;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *logging = PyImport_ImportModule("logging");
    PyObject *logger = logging ? PyObject_CallMethod(logging, "getLogger", "s", "rapt") : NULL;
    const char *level = strncmp(line, "warning: ", strlen("warning: ")) ? "info" : "warning";
    PyObject *done =
        logger ? PyObject_CallMethod(logger, level, "sN", "%s", PyUnicode_DecodeFSDefault(line))
               : NULL;
    if (!done) PyErr_WriteUnraisable(NULL);
    Py_XDECREF(done);
    Py_XDECREF(logger);
    Py_XDECREF(logging);
    PyGILState_Release(state);
}

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef methods[] = {
    {"run", FAST(run), NULL},
    {"plan", FAST(plan), NULL},
    {"merge", FAST(merge), NULL},
    {"store", FAST(store_by_slot), NULL},
    {"needs", FAST(needs), NULL},
    {"attend", FAST(attend), NULL},
    {"use_torch", eager_start, METH_VARARGS, NULL},
    {"device_count", device_count, METH_VARARGS, NULL},
    {"device_describe", device_describe, METH_VARARGS, NULL},
    {"load_pack", load_pack, METH_O, NULL},
    {"clear_plans", clear_plans, METH_NOARGS, NULL},
    {"plan_count", plan_count, METH_NOARGS, NULL},
    {"send_host_arrays_to", send_host_arrays_to, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rapt._native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { /* NOLINT(bugprone-reserved-identifier): Python's name */
    PyObject *module = PyModule_Create(&definition);
    if (!module || !errors_start(module) || !fields_start(module) || !axes_start(module) ||
        !xla_start(module) || PyModule_AddStringConstant(module, "version", rapt_version()) != 0) {
        Py_XDECREF(module);
        return NULL;
    }
    rapt_set_log(log_line, NULL);
    return module;
}
