/* Rapt as a custom call of XLA. The call's one attribute is a frozen call. Its buffers are the
 * operands and then the results, of which the last is the workspace. XLA runs the handler on its
 * own threads, with no GIL. */
#include "fields.h"
#include "frozen.h"
#include "xla_api.h"

#include <pthread.h>
#include <search.h>

/* A compiled program may run at any later time, so its plans are kept for good. */
typedef struct kept_plan {
    xla_bytes frozen;
    int32_t device_index;
    rapt_plan *plan;
} kept_plan;

static void *kept_plans;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int compare(const void *first, const void *second) {
    const kept_plan *a = first, *b = second;
    if (a->device_index != b->device_index) return a->device_index - b->device_index;
    if (a->frozen.size != b->frozen.size) return a->frozen.size < b->frozen.size ? -1 : 1;
    return memcmp(a->frozen.data, b->frozen.data, a->frozen.size);
}

/* Returns the plan that is kept for the key, which is the key's own if there was none. */
static rapt_plan *keep(const kept_plan *key) {
    kept_plan *copy = malloc(sizeof *copy + key->frozen.size);
    if (!copy) return NULL;
    *copy = *key;
    copy->frozen.data = memcpy(copy + 1, key->frozen.data, key->frozen.size);
    pthread_mutex_lock(&lock);
    kept_plan **node = tsearch(copy, &kept_plans, compare);
    kept_plan *kept = node ? *node : NULL;
    pthread_mutex_unlock(&lock);
    if (kept != copy) free(copy);
    return kept ? kept->plan : NULL;
}

/* `c` is thawed, and not yet linked. With RAPT_OK, a null plan means that memory ran out. */
static rapt_status plan_of(xla_bytes frozen, const call *c, rapt_pass pass, rapt_plan **plan) {
    kept_plan key = {frozen, c->problem.device_index, NULL};
    pthread_mutex_lock(&lock);
    kept_plan **node = tfind(&key, &kept_plans, compare);
    *plan = node ? (*node)->plan : NULL;
    pthread_mutex_unlock(&lock);
    if (*plan) return RAPT_OK;
    /* Outside the lock, since planning may compile, and may wait for the GIL to log that. */
    rapt_status status = rapt_plan_create(&c->problem, pass, &key.plan);
    if (status == RAPT_OK && (*plan = keep(&key)) != key.plan) rapt_plan_destroy(key.plan);
    return status;
}

static xla_error *refuse(const xla_frame *frame, int code, const char *message) {
    xla_new_error error = {{.size = sizeof error}, message, code};
    return frame->api->new_error(&error);
}

static xla_error *reported(const xla_frame *frame, rapt_status status) {
    if (status == RAPT_OK) return NULL;
    int code = status == RAPT_INVALID_ARGUMENT ? XLA_INVALID_ARGUMENT
               : status == RAPT_UNSUPPORTED    ? XLA_UNIMPLEMENTED
                                               : XLA_INTERNAL;
    return refuse(frame, code, rapt_last_error());
}

static xla_error *find_stream(const xla_frame *frame, call *c) {
    xla_stream_query stream = {{.size = sizeof stream}, .context = frame->context};
    xla_device_query device = {{.size = sizeof device}, .context = frame->context};
    xla_error *error = frame->api->stream(&stream);
    if (!error) error = frame->api->device(&device);
    c->context.stream = stream.stream;
    c->problem.device_index = device.index;
    return error;
}

static bool link_buffers(const xla_frame *frame, call *c) {
    void *buffers[FIELDS + 1];
    int64_t operands = frame->operands.count, count = operands + frame->results.count;
    if (count == operands || count > (int64_t)COUNT(buffers)) return false;
    for (int64_t n = 0; n < count; n++) {
        buffers[n] = (n < operands ? frame->operands.at[n] : frame->results.at[n - operands])->data;
    }
    const xla_buffer *workspace = frame->results.at[frame->results.count - 1];
    if (workspace->axes != 1) return false;
    c->context.workspace = workspace->data;
    c->context.workspace_size = (size_t)workspace->shape[0];
    return call_link(c, buffers, count - 1);
}

static xla_error *handle(xla_frame *frame) {
    static const char *const foreign = "this program was traced with another version of Rapt";
    const xla_extension *extension = frame->head.extension;
    if (extension && extension->type == XLA_METADATA_EXTENSION) {
        extension->metadata->version =
            (xla_version){{.size = sizeof(xla_version)}, XLA_MAJOR, XLA_MINOR};
        extension->metadata->traits = XLA_CAPTURABLE;
        return NULL;
    }
    const xla_attributes *attributes = &frame->attributes;
    if (attributes->count != 1 || attributes->kinds[0] != XLA_STRING_ATTRIBUTE)
        return refuse(frame, XLA_INVALID_ARGUMENT, foreign);
    const xla_bytes *frozen = attributes->at[0];
    call c;
    rapt_pass pass;
    if (!call_thaw(frozen->data, frozen->size, &c, &pass))
        return refuse(frame, XLA_INVALID_ARGUMENT, foreign);
    rapt_plan *plan = NULL;
    xla_error *error = c.where.device == RAPT_CPU ? NULL : find_stream(frame, &c);
    if (!error) error = reported(frame, plan_of(*frozen, &c, pass, &plan));
    if (error) return error;
    if (!plan) return refuse(frame, XLA_INTERNAL, "no memory for a plan");
    if (!link_buffers(frame, &c)) return refuse(frame, XLA_INVALID_ARGUMENT, foreign);
    return reported(frame, rapt_run(plan, &c.problem, &c.context));
}

static PyObject *freeze(PyObject *self, PyObject *args) {
    (void)self;
    int pass = 0, device = 0;
    PyObject *arguments[5], *names;
    if (!PyArg_ParseTuple(args, "iOOOOOiO!", &pass, &arguments[0], &arguments[1], &arguments[2],
                          &arguments[3], &arguments[4], &device, &PyTuple_Type, &names)) {
        return NULL;
    }
    call c;
    memset(&c, 0, sizeof c); /* equal calls must give equal bytes */
    bool built = problem_build((rapt_pass)pass, arguments, &c);
    Py_XDECREF(c.narrowed);
    if (!built) return NULL;
    c.where.device = (rapt_device)device;
    c.problem.device = device_of(&c.where);
    call_check_indices(&c);
    return call_freeze(&c, (rapt_pass)pass, names);
}

static PyObject *workspace_size(PyObject *self, PyObject *args) {
    (void)self;
    const char *bytes = NULL;
    Py_ssize_t size = 0;
    int index = 0;
    if (!PyArg_ParseTuple(args, "y#i", &bytes, &size, &index)) return NULL;
    call c;
    rapt_pass pass;
    if (!call_thaw(bytes, (size_t)size, &c, &pass)) {
        fail(PyExc_ValueError, "these bytes are not from xla_freeze");
        return NULL;
    }
    c.problem.device_index = index;
    rapt_plan *plan = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = plan_of((xla_bytes){bytes, (size_t)size}, &c, pass, &plan);
    PyEval_RestoreThread(thread);
    if (!problem_ok(status)) return NULL;
    return plan ? PyLong_FromSize_t(rapt_plan_workspace(plan)) : PyErr_NoMemory();
}

bool xla_start(PyObject *module) {
    static PyMethodDef methods[] = {{"xla_freeze", freeze, METH_VARARGS, NULL},
                                    {"xla_workspace_size", workspace_size, METH_VARARGS, NULL},
                                    {NULL, NULL, 0, NULL}};
    PyObject *handler = PyCapsule_New((void *)(uintptr_t)handle, NULL, NULL);
    bool added = handler && PyModule_AddObjectRef(module, "xla_handler", handler) == 0 &&
                 PyModule_AddFunctions(module, methods) == 0;
    Py_XDECREF(handler);
    return added;
}
