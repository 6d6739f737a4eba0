/* What PyTorch lends: views of its tensors, its stream, its allocator and its threads. All of it
 * is found at run time, so one binary serves every version. */
#include "native.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

typedef void (*torch_range_task)(int64_t begin, int64_t end, void *data);

static struct {
    PyObject *tensor, *out_of_memory, *float32, *bfloat16, *new_empty_strided;
    PyObject *dtype_name, *empty_cpu, *empty_cuda;
    const dl_exchange *exchange;
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, torch_range_task task,
                            void *data);
    int32_t (*thread_count)(uint32_t *count);
    int32_t (*current_device)(int32_t *index);
    int32_t (*cuda_allocate)(uint64_t bytes, void **memory);
    int32_t (*cuda_free)(void *memory);
} torch;

/* OpenMP's threads do not survive a fork, and it would wait for them for ever. */
static void leave_torch_threads(void) {
    torch.parallel_for = NULL;
}

static void find_torch_threads(void) {
    void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    *(void **)&torch.thread_count = dlsym(library, "torch_get_num_threads");
    if (torch.thread_count && pthread_atfork(NULL, NULL, leave_torch_threads) == 0) {
        *(void **)&torch.parallel_for = dlsym(library, "torch_parallel_for");
    }
}

static void find_cuda_allocator(void) {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    *(void **)&torch.current_device = dlsym(library, "aoti_torch_get_current_device_index");
    *(void **)&torch.cuda_free = dlsym(library, "aoti_torch_cuda_caching_allocator_raw_delete");
    if (torch.cuda_free) {
        *(void **)&torch.cuda_allocate =
            dlsym(library, "aoti_torch_cuda_caching_allocator_raw_alloc");
    }
}

/* What PyTorch's compiler allocates with. They skip the dispatcher, and with it half of a small
 * call's time in PyTorch; but they are private, so they may be missing. */
static void find_quick_tensors(void) {
    PyObject *guards = PyImport_ImportModule("torch._C._dynamo.guards");
    torch.empty_cpu = guards ? PyObject_GetAttrString(guards, "_empty_strided_cpu") : NULL;
    if (torch.empty_cpu) torch.empty_cuda = PyObject_GetAttrString(guards, "_empty_strided_cuda");
    Py_XDECREF(guards);
    PyErr_Clear();
}

bool torch_start(PyObject *module) {
    PyObject *tensor = PyObject_GetAttrString(module, "Tensor");
    PyObject *capsule = NULL;
    if (!tensor || !(capsule = PyObject_GetAttrString(tensor, "__dlpack_c_exchange_api__")) ||
        !(torch.new_empty_strided = PyObject_GetAttrString(tensor, "new_empty_strided")) ||
        !(torch.dtype_name = PyUnicode_InternFromString("dtype")) ||
        !(torch.out_of_memory = PyObject_GetAttrString(module, "OutOfMemoryError")) ||
        !(torch.float32 = PyObject_GetAttrString(module, "float32")) ||
        !(torch.bfloat16 = PyObject_GetAttrString(module, "bfloat16"))) {
        return false;
    }
    torch.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!torch.exchange) return false;
    while (torch.exchange->major != DL_MAJOR_VERSION && torch.exchange->previous) {
        torch.exchange = torch.exchange->previous;
    }
    if (torch.exchange->major != DL_MAJOR_VERSION || !torch.exchange->view) {
        return fail(PyExc_ImportError, "this PyTorch speaks DLPack %u; Rapt needs version %d",
                    torch.exchange->major, DL_MAJOR_VERSION);
    }
    torch.tensor = tensor;
    find_torch_threads();
    find_cuda_allocator();
    find_quick_tensors();
    return true;
}

bool torch_dispatches_plainly(void) {
    /* The keys that this thread adds to each call and takes from it, as differences from the
     * default. They are private, so they may be missing. */
    static _Thread_local const uint64_t *keys;
    static const uint64_t unknown[] = {1, 1};
    if (!keys) {
        void *library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
        keys = library ? dlsym(library, "_ZN3c104impl26raw_local_dispatch_key_setE") : NULL;
        if (!keys) keys = unknown;
    }
    return !keys[0] && !keys[1];
}

bool torch_is_tensor(PyObject *object) {
    return torch.tensor && PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor);
}

bool torch_view(PyObject *object, dl_tensor *view) {
    return torch.exchange->view(object, view) == 0;
}

PyObject *torch_dtype(rapt_type type) {
    return type == RAPT_F32 ? torch.float32 : torch.bfloat16;
}

static PyObject *tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int n = 0; tuple && n < count; n++) {
        PyObject *value = PyLong_FromLongLong(values[n]);
        if (!value || PyTuple_SetItem(tuple, n, value) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static bool is_current_cuda_device(const place *where) {
    int32_t current = -1;
    return where->device == RAPT_CUDA && torch.current_device &&
           torch.current_device(&current) == 0 && current == where->index;
}

static PyObject *empty_strided(const place *where, PyObject *like, PyObject *sizes, PyObject *steps,
                               PyObject *dtype) {
    PyObject *quick = is_current_cuda_device(where) ? torch.empty_cuda : NULL;
    if (where->device == RAPT_CPU) quick = torch.empty_cpu;
    if (quick) {
        PyObject *tensor = PyObject_CallFunctionObjArgs(quick, sizes, steps, dtype, NULL);
        if (tensor) return tensor;
        PyErr_Clear(); /* the public function has the better message */
    }
    PyObject *args = PyTuple_Pack(3, like, sizes, steps);
    PyObject *keywords = args ? Py_BuildValue("{OO}", torch.dtype_name, dtype) : NULL;
    PyObject *tensor = keywords ? PyObject_Call(torch.new_empty_strided, args, keywords) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(keywords);
    return tensor;
}

PyObject *torch_empty(const place *where, PyObject *like, const layout *l, int swapped,
                      PyObject *dtype) {
    int64_t strides[MAX_AXES] = {0};
    uint64_t step = 1;
    for (int n = l->axes - 1; n >= 0; n--) {
        bool moved = swapped >= 0 && (n == swapped || n == swapped + 1);
        int axis = moved ? 2 * swapped + 1 - n : n;
        strides[axis] = (int64_t)step;
        if (l->size[axis]) step *= (uint64_t)l->size[axis];
    }
    PyObject *sizes = tuple_of(l->size, l->axes);
    PyObject *steps = sizes ? tuple_of(strides, l->axes) : NULL;
    PyObject *type = NULL;
    if (steps) type = dtype ? Py_NewRef(dtype) : PyObject_GetAttr(like, torch.dtype_name);
    PyObject *tensor = type ? empty_strided(where, like, sizes, steps, type) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(steps);
    Py_XDECREF(type);
    return tensor;
}

PyObject *torch_recipe_of(const array *a) {
    return Py_BuildValue("NNN", tuple_of(a->shape, a->axes), tuple_of(a->stride, a->axes),
                         PyObject_GetAttr(a->object, torch.dtype_name));
}

PyObject *torch_empty_as(const place *where, PyObject *like, PyObject *recipe) {
    return empty_strided(where, like, PyTuple_GetItem(recipe, 0), PyTuple_GetItem(recipe, 1),
                         PyTuple_GetItem(recipe, 2));
}

typedef struct job {
    void (*task)(void *data, int64_t i);
    void *data;
    int64_t count;
    atomic_int_fast64_t next;
} job;

/* PyTorch deals out fixed ranges; drawing from a counter balances uneven tasks. No GIL. */
static void draw_tasks(int64_t begin, int64_t end, void *data) {
    (void)begin;
    (void)end;
    job *j = data;
    for (int64_t i; (i = atomic_fetch_add(&j->next, 1)) < j->count;) j->task(j->data, i);
}

/* `pool` is the run's context. No GIL. */
static void run_on_torch_threads(void *pool, int64_t count, void (*task)(void *data, int64_t i),
                                 void *data) {
    const rapt_context *context = pool;
    int64_t workers = count < context->threads ? count : context->threads;
    job j = {task, data, count, 0};
    /* If PyTorch could not start its threads, this one does what is left. */
    if (workers <= 1 || torch.parallel_for(0, workers, 1, draw_tasks, &j) != 0) {
        draw_tasks(0, 1, &j);
    }
}

static int32_t dl_device(const place *where) {
    if (where->device == RAPT_CPU) return DL_CPU;
    return where->device == RAPT_CUDA ? DL_CUDA : DL_ROCM;
}

bool torch_lend(const place *where, rapt_context *context) {
    if (where->device != RAPT_CPU) {
        return torch.exchange->current_stream(dl_device(where), where->index, &context->stream) ==
               0;
    }
    uint32_t threads = 0;
    if (device_of(where) != RAPT_CPU) return true;
    if (!torch.thread_count || torch.thread_count(&threads) != 0) return true;
    /* More threads than PyTorch has must come from Rapt's own pool. */
    if (context->threads < 0 || context->threads > threads) return true;
    if (!context->threads) context->threads = threads;
    if (torch.parallel_for) {
        context->parallel_for = run_on_torch_threads;
        context->pool = context;
    }
    return true;
}

static void allocation_failed(void *bytes, const char *kind, const char *message) {
    (void)kind;
    PyErr_Format(torch.out_of_memory, "no room for Rapt's workspace of %zu bytes: %s",
                 *(size_t *)bytes, message);
}

bool torch_allocate(const place *where, size_t bytes, device_block *block) {
    block->tensor = NULL;
    /* The same allocator as a tensor's, at a fraction of the cost. */
    if (torch.cuda_allocate && is_current_cuda_device(where) &&
        torch.cuda_allocate(bytes, &block->data) == 0) {
        return true;
    }
    int64_t length = (int64_t)bytes;
    dl_tensor prototype = {.device_type = dl_device(where),
                           .device_id = where->index,
                           .ndim = 1,
                           .code = DL_UINT,
                           .bits = 8,
                           .lanes = 1,
                           .shape = &length};
    if (torch.exchange->allocate(&prototype, &block->tensor, &bytes, allocation_failed)) {
        return false;
    }
    block->data = (char *)block->tensor->tensor.data + block->tensor->tensor.byte_offset;
    return true;
}

void torch_free(const device_block *block) {
    if (block->tensor) {
        block->tensor->deleter(block->tensor);
    } else {
        torch.cuda_free(block->data);
    }
}
