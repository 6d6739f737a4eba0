/* One call, from Python's arguments to the library and back. */
#include "native.h"

static bool run_with_workspace(const rapt_plan *plan, call *c) {
    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_run(plan, &c->problem, &c->context);
    PyEval_RestoreThread(thread);
    /* Only a refusal promises that nothing was written. */
    bool appended = c->problem.k_new.type && status != RAPT_INVALID_ARGUMENT;
    if (appended && c->where.torch && !(eager_mark_written(c->k) && eager_mark_written(c->v)))
        return false;
    return problem_ok(status);
}

/* One workspace is kept between calls on the CPU. A large block from malloc is mapped afresh each
 * time, and its page faults can cost more than the attention. */
enum { LARGEST_SPARE = 256 << 20 };

typedef struct host_block {
    void *data;
    size_t bytes;
} host_block;

static host_block spare;

void spare_workspace_free(void) {
    free(spare.data);
    spare = (host_block){0};
}

static bool run_in_host_memory(const rapt_plan *plan, call *c) {
    size_t bytes = c->context.workspace_size;
    host_block block = spare;
    if (block.bytes >= bytes) {
        spare = (host_block){0};
    } else {
        block = (host_block){malloc(bytes), bytes};
    }
    if (!block.data) return fail(PyExc_MemoryError, "no room for a workspace of %zu bytes", bytes);
    c->context.workspace = block.data;
    bool ran = run_with_workspace(plan, c);
    if (block.bytes > spare.bytes && block.bytes <= LARGEST_SPARE) {
        spare_workspace_free();
        spare = block;
    } else {
        free(block.data);
    }
    return ran;
}

static bool run_in_workspace(const rapt_plan *plan, call *c) {
    size_t bytes = rapt_plan_workspace(plan);
    if (c->has_workspace || !bytes) return run_with_workspace(plan, c);
    c->context.workspace_size = bytes;
    if (c->where.device == RAPT_CPU) return run_in_host_memory(plan, c);

    /* PyTorch reuses a block only in the order of its stream, so it can go back once the kernels
     * are queued. */
    device_block block;
    if (!torch_allocate(&c->where, bytes, &block)) return false;
    c->context.workspace = block.data;
    bool ran = run_with_workspace(plan, c);
    torch_free(&block);
    return ran;
}

/* Returns the buffer that the memo has for this run, or None. The numbers are all that a tile map
 * depends on besides tensors and mask_mod, and the stream, which orders the buffer's zeroing. */
static PyObject *memo_buffer(const rapt_plan *plan, const call *c) {
    const rapt_problem *p = &c->problem;
    Py_ssize_t bytes = (Py_ssize_t)rapt_plan_mask_memo(plan);
    if (!bytes || !c->where.torch) return Py_NewRef(Py_None);
    const int64_t numbers[] = {p->device,
                               p->device_index,
                               (intptr_t)c->context.stream,
                               p->batch,
                               p->heads_q,
                               p->len_q,
                               p->len_k,
                               p->len_new,
                               p->block_q,
                               p->block_k,
                               p->queries.position,
                               p->keys.position,
                               (int64_t)(p->flags & RAPT_TOP_LEFT)};
    return PyObject_CallMethod(c->memo, "_buffer_for", "OnNi", c->options, bytes,
                               PyBytes_FromStringAndSize((const char *)numbers, sizeof numbers),
                               c->where.device == RAPT_CPU ? -1 : c->where.index);
}

static bool bind_memo(PyObject *buffer, call *c) {
    array a = {0};
    if (buffer != Py_None && !array_read(buffer, "mask_memo", true, &c->where, &a)) return false;
    c->problem.mask_memo = a.data;
    c->problem.mask_memo_size = a.data ? array_count(&a) : 0;
    return true;
}

static bool run_plan(const rapt_plan *plan, call *c) {
    if (c->where.torch && !torch_lend(&c->where, &c->context)) return false;
    if (!c->memo) return run_in_workspace(plan, c);
    PyObject *buffer = memo_buffer(plan, c);
    bool ran = buffer && bind_memo(buffer, c) && run_in_workspace(plan, c);
    Py_XDECREF(buffer);
    return ran;
}

/* On the CPU it costs no wait to look, so a bad index never passes in silence. */
void call_check_indices(call *c) {
    if (c->problem.device == RAPT_CPU && !c->problem.faults) c->problem.flags |= RAPT_CHECK_INDICES;
}

static cached_plan *plan_of(rapt_pass pass, call *c) {
    call_check_indices(c);
    return plan_acquire(&c->problem, pass);
}

PyObject *call_run_built(rapt_pass pass, call *c) {
    cached_plan *p = plan_of(pass, c);
    PyObject *kernels = p && run_plan(p->plan, c) ? Py_NewRef(p->kernels) : NULL;
    plan_release(p);
    return kernels;
}

PyObject *call_run(rapt_pass pass, PyObject *const *arguments) {
    call c;
    PyObject *kernels = problem_build(pass, arguments, &c) ? call_run_built(pass, &c) : NULL;
    Py_XDECREF(c.narrowed);
    return kernels;
}

PyObject *call_plan(rapt_pass pass, PyObject *const *arguments) {
    call c;
    cached_plan *p = problem_build(pass, arguments, &c) ? plan_of(pass, &c) : NULL;
    Py_XDECREF(c.narrowed);
    if (!p) return NULL;
    PyObject *answer = Py_BuildValue("On", p->kernels, (Py_ssize_t)rapt_plan_workspace(p->plan));
    plan_release(p);
    return answer;
}
