/* rapt.store: from Python's arguments to a rapt_store_problem, and the call. */
#include "native.h"

/* The arguments. A value's comes right after the key's. */
enum {
    ROWS = 0,
    CACHES = 2,
    SLOTS = 4,
    DESCALES = 5,
    TOKEN_DESCALES = 7,
    FAULTS = 9,
    THREADS,
    ARGUMENTS
};

static const char *const names[THREADS] = {
    "k",         "v",         "k_cache",         "v_cache",         "slots",
    "k_descale", "v_descale", "k_token_descale", "v_token_descale", "faults"};

static bool is_written(int n) {
    return n == CACHES || n == CACHES + 1 || n >= TOKEN_DESCALES;
}

static bool measure(const array *a, rapt_store_problem *p) {
    const array *k = &a[ROWS], *v = &a[ROWS + 1], *cache = &a[CACHES];
    if (k->axes != 3 || (v->object && v->axes != 3)) {
        return array_fail_shape(k->axes != 3 ? k : v, "be (tokens, heads, dim)", 0, NULL);
    }
    if ((cache->axes != 3 && cache->axes != 4) || !array_count(cache)) {
        return array_fail_shape(
            cache, "be (pages, page size, heads, dim) or (slots, heads, dim), and not be empty", 0,
            NULL);
    }
    p->tokens = k->shape[0];
    p->heads = k->shape[1];
    p->dim_k = k->shape[2];
    p->dim_v = v->object ? v->shape[2] : 0;
    p->page_count = cache->shape[0];
    p->page_size = cache->axes == 4 ? cache->shape[1] : 1;
    return true;
}

static bool bind(const array *a, const layout *l, rapt_tensor *tensor) {
    return !a->object || array_bind(a, l, tensor, tensor->stride);
}

/* `a` starts at the keys' first argument or at the values'. */
static bool bind_half(const array *a, bool values, bool paged, rapt_store_problem *p) {
    int64_t dim = values ? p->dim_v : p->dim_k;
    const layout rows = {3, {p->tokens, p->heads, dim}, {1, 2, 3}, false};
    const layout pages = {4, {p->page_count, p->page_size, p->heads, dim}, {0, 1, 2, 3}, false};
    const layout slots = {3, {p->page_count, p->heads, dim}, {0, 2, 3}, false};
    const layout heads = {1, {p->heads}, {2}, true};
    layout token_heads = paged ? pages : slots;
    token_heads.axes--;
    return bind(&a[ROWS], &rows, values ? &p->v : &p->k) &&
           bind(&a[CACHES], paged ? &pages : &slots, values ? &p->v_cache : &p->k_cache) &&
           bind(&a[DESCALES], &heads, values ? &p->v_descale : &p->k_descale) &&
           bind(&a[TOKEN_DESCALES], &token_heads,
                values ? &p->v_token_descale : &p->k_token_descale);
}

static bool bind_words(const array *a, rapt_store_problem *p) {
    const array *slots = &a[SLOTS], *faults = &a[FAULTS];
    if (slots->element == ELEMENT_I64) {
        p->wide_slots = slots->data;
    } else if (slots->element == ELEMENT_I32) {
        p->slots = slots->data;
    } else {
        return array_fail_element(slots, "int32 or int64");
    }
    p->faults = faults->object ? faults->data : NULL;
    return array_check_words(slots, slots->element, p->tokens) &&
           (!faults->object || array_check_words(faults, ELEMENT_I32, 1));
}

static bool build(PyObject *const *args, place *where, rapt_store_problem *p) {
    array a[THREADS];
    for (int n = 0; n < THREADS; n++) {
        a[n].object = NULL;
        if (args[n] == Py_None && n != ROWS && n != CACHES && n != SLOTS) continue;
        if (!array_read(args[n], names[n], is_written(n), where, &a[n])) return false;
    }
    if (!a[ROWS + 1].object != !a[CACHES + 1].object) {
        return fail(PyExc_ValueError, "v and v_cache must be given together");
    }
    if (!array_as_rows(&a[CACHES], false)) return false;
    p->device = device_of(where);
    p->device_index = index_of(where);
    if (p->device == RAPT_CPU && !a[FAULTS].object) p->flags = RAPT_CHECK_INDICES;
    bool paged = a[CACHES].axes == 4;
    return measure(a, p) && bind_half(a, false, paged, p) && bind_half(a + 1, true, paged, p) &&
           bind_words(a, p);
}

PyObject *store_by_slot(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    (void)self;
    place where = {0};
    rapt_store_problem problem = {.struct_size = sizeof problem};
    rapt_context context = {.struct_size = sizeof context};
    if (!check_count(count, ARGUMENTS) || !build(args, &where, &problem) ||
        (args[THREADS] != Py_None && !read_integer("threads", args[THREADS], &context.threads)) ||
        (where.torch && !torch_lend(&where, &context))) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_store(&problem, &context);
    PyEval_RestoreThread(thread);
    for (int n = 0; where.torch && status != RAPT_INVALID_ARGUMENT && n < FAULTS; n++) {
        if (is_written(n) && args[n] != Py_None && !eager_mark_written(args[n])) return NULL;
    }
    return problem_ok(status) ? Py_NewRef(Py_None) : NULL;
}
