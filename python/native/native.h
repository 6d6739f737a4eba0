/* What the extension's files share. A function that returns bool or a pointer has set a Python
 * exception when it returns false or null. Everything runs under the GIL unless it says not. */
#ifndef RAPT_NATIVE_H
#define RAPT_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack.h"
#include "rapt.h"

#include <stdbool.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* errors.c */

bool errors_start(PyObject *module);
bool fail(PyObject *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* "<name> must be <wanted>, not <the value's type>". */
bool fail_type(const char *name, const char *wanted, PyObject *value);
bool check_count(Py_ssize_t count, Py_ssize_t wanted);
bool status_ok(rapt_status status);
/* The same for a call that took a problem: the message gets Python's names for its fields. */
bool problem_ok(rapt_status status);

/* arrays.c */

#define MAX_AXES 5

/* Element types beyond rapt_type's. */
enum { ELEMENT_I32 = 16, ELEMENT_I64, ELEMENT_BYTE, ELEMENT_OTHER };

/* For tests against a stand-in driver, whose memory is the host's: calls on the CPU's arrays go to
 * this device's back end. */
extern rapt_device host_arrays_device;
extern int32_t host_arrays_index;

/* Where a call's arrays live. They all agree with its first. */
typedef struct place {
    const char *first; /* that array's name; null until it has been read */
    bool torch;
    rapt_device device;
    int32_t index;
} place;

static inline rapt_device device_of(const place *where) {
    return where->device == RAPT_CPU ? host_arrays_device : where->device;
}

static inline int32_t index_of(const place *where) {
    return where->device == RAPT_CPU ? host_arrays_index : where->index;
}

typedef struct array {
    const char *name;
    PyObject *object; /* borrowed */
    void *data;
    int element, element_size, axes;
    int64_t shape[MAX_AXES], stride[MAX_AXES];
} array;

bool array_read(PyObject *object, const char *name, bool written, place *where, array *a);
bool array_fail_element(const array *a, const char *wanted);
bool array_fail_shape(const array *a, const char *rule, int axes, const int64_t *shape);
/* That it is `count` contiguous words of that type. */
bool array_check_words(const array *a, int element, int64_t count);
bool array_is_contiguous(const array *a);
int64_t array_count(const array *a);
/* If it holds bytes, makes it an array of DeepSeek's rows, with the last axis counting the row's
 * values: those of a key, or with `values` those of a value. */
bool array_as_rows(array *a, bool values);

/* How one array becomes a rapt_tensor: axis n has size[n] elements and is the tensor's axis[n]. */
typedef struct layout {
    int axes;
    int64_t size[MAX_AXES];
    int axis[MAX_AXES];
    bool broadcast;
} layout;

/* `strides` has room for every axis that the layout names. */
bool array_bind(const array *a, const layout *l, rapt_tensor *tensor, int64_t *strides);

/* torch.c */

bool torch_start(PyObject *module);
/* True only if this thread has no autocast, mode, transform or tracer. */
bool torch_dispatches_plainly(void);
bool torch_is_tensor(PyObject *object);
bool torch_view(PyObject *object, dl_tensor *view);
/* Fills in the stream, or the threads. */
bool torch_lend(const place *where, rapt_context *context);
/* Borrowed; for RAPT_F32 and RAPT_BF16. */
PyObject *torch_dtype(rapt_type type);
/* A dense tensor on like's device, of its type if `dtype` is null. Unless it is negative, axis
 * `swapped` changes places in memory with the next. */
PyObject *torch_empty(const place *where, PyObject *like, const layout *l, int swapped,
                      PyObject *dtype);
/* A tuple of a tensor's sizes, strides and type, and a new tensor that has them. */
PyObject *torch_recipe_of(const array *a);
PyObject *torch_empty_as(const place *where, PyObject *like, PyObject *recipe);

typedef struct device_block {
    void *data;
    dl_managed *tensor; /* that owns it, if one does */
} device_block;

bool torch_allocate(const place *where, size_t bytes, device_block *block);
void torch_free(const device_block *block);

/* fields.c */

bool fields_start(PyObject *module);

/* functions.c */

/* What a problem's `captured`, `numbers` and `d_captured` point at. */
typedef struct captures {
    rapt_captured tensors[RAPT_MAX_CAPTURED];
    rapt_tensor gradients[RAPT_MAX_CAPTURED];
    rapt_number numbers[RAPT_MAX_NUMBERS];
    char names[4096];
} captures;

/* An array that is not given is null. */
bool functions_bind(const char *names, const array *const tensors[RAPT_MAX_CAPTURED],
                    const array *const gradients[RAPT_MAX_CAPTURED], captures *c, rapt_problem *p);
/* Writes all that a plan binds of the problem's functions. */
void functions_describe(const rapt_problem *p, FILE *to);

/* problem.c */

typedef struct call {
    rapt_problem problem;
    rapt_context context;
    place where;
    bool has_workspace;
    PyObject *k, *v;          /* borrowed; set when the call appends to them */
    PyObject *narrowed;       /* a list of the copies of int64 indices, or null */
    PyObject *memo, *options; /* borrowed; the first is mask_memo, or null */
    captures captured;        /* last, since only a call with functions sets it */
} call;

bool read_integer(const char *name, PyObject *value, int64_t *integer);
/* `arguments` are q, k, v, a dict of buffers and a dict of options. In a call on tensors, a result
 * with token and head axes may be True, which is replaced by a new tensor. Whether or not it
 * succeeds, the caller releases `narrowed`. */
bool problem_build(rapt_pass pass, PyObject *const *arguments, call *c);

/* repeat.c. Both take q, k, v and a dict of options, for a forward call whose one result is `out`.
 */

void repeat_keep(PyObject *const *arguments, const call *c, PyObject *out);
/* Returns a new `out`, having filled in `c`. Null with no exception means that the call differs. */
PyObject *repeat_build(PyObject *const *arguments, call *c);

/* run.c */

/* Returns the kernels' names. It changes `c`. */
PyObject *call_run_built(rapt_pass pass, call *c);
/* These take problem_build's arguments. The first returns the kernels' names, the second a tuple
 * of those and the workspace's size. */
PyObject *call_run(rapt_pass pass, PyObject *const *arguments);
PyObject *call_plan(rapt_pass pass, PyObject *const *arguments);
void spare_workspace_free(void);
void call_check_indices(call *c);

/* axes.c and xla.c */

bool axes_start(PyObject *module);
bool xla_start(PyObject *module);

/* store.c */

PyObject *store_by_slot(PyObject *self, PyObject *const *args, Py_ssize_t count);

/* eager.c */

PyObject *eager_start(PyObject *self, PyObject *args);
/* Both take q, k, v and a dict of options. */
PyObject *eager_needs(PyObject *const *arguments);
PyObject *eager_attend(PyObject *const *arguments);
/* Tells PyTorch of a write to a cache, or autograd would trust a saved tensor that is stale. */
bool eager_mark_written(PyObject *cache);

/* plans.c */

typedef struct cached_plan {
    rapt_plan *plan;
    PyObject *kernels; /* a tuple of names */
} cached_plan;

/* The plan stays alive until it is released, even if the cache drops it. */
cached_plan *plan_acquire(const rapt_problem *problem, rapt_pass pass);
void plan_release(cached_plan *plan);
void plans_clear(void);
int plans_count(void);

#endif
