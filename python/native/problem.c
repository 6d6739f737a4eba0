/* Turns Python's arguments into a rapt_problem. The library sees only pointers and strides, so
 * every shape is checked here; types and values are the library's to check. */
#include "fields.h"

typedef struct builder {
    call *call;
    rapt_pass pass;
    PyObject *value[FIELDS]; /* borrowed; null when not given */
    array array[FIELDS];     /* of the values that are arrays */
    PyObject *buffers;
    bool heads_first;
    int64_t size[AXIS_KINDS]; /* -1 leaves the axis out */
} builder;

static bool collect(builder *b, PyObject *given, PyObject *names) {
    if (!PyDict_Check(given)) return fail_type("the keywords", "a dict", given);
    PyObject *name;
    PyObject *value;
    for (Py_ssize_t at = 0; PyDict_Next(given, &at, &name, &value);) {
        PyObject *index = PyDict_GetItemWithError(names, name);
        if (!index) {
            PyErr_Format(PyExc_TypeError, "unknown option %R", name);
            return false;
        }
        if (value != Py_None) b->value[PyLong_AsLong(index)] = value;
    }
    return true;
}

static bool is_forward(const builder *b) {
    return b->pass == RAPT_FORWARD || b->pass == RAPT_FORWARD_TANGENT;
}

static void *member(builder *b, size_t offset) {
    return (char *)b->call + offset;
}

/* ---- Numbers and text ---- */

static bool read_flag(const char *name, PyObject *value, bool *flag) {
    int truth = PyUnicode_Check(value) ? -1 : PyObject_IsTrue(value);
    *flag = truth > 0;
    return truth >= 0 || fail_type(name, "a bool", value);
}

bool read_integer(const char *name, PyObject *value, int64_t *integer) {
    int overflow = 0;
    *integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*integer == -1 && PyErr_Occurred()) return fail_type(name, "an int", value);
    return !overflow || fail(PyExc_ValueError, "%s does not fit 64 bits", name);
}

static bool read_pair(const char *name, const char *wanted, PyObject *value, PyObject *pair[2]) {
    bool tuple = PyTuple_Check(value);
    if (!tuple && !PyList_Check(value)) return fail_type(name, wanted, value);
    if (PySequence_Size(value) != 2) return fail(PyExc_ValueError, "%s must be %s", name, wanted);
    for (int n = 0; n < 2; n++) pair[n] = (tuple ? PyTuple_GetItem : PyList_GetItem)(value, n);
    return true;
}

static bool bind_window(rapt_problem *p, PyObject *value) {
    PyObject *side[2] = {NULL, NULL};
    if (!read_pair("window", "a pair (left, right)", value, side)) return false;
    if (side[0] != Py_None) {
        p->flags |= RAPT_HAS_WINDOW_LEFT;
        if (!read_integer("window's left side", side[0], &p->window_left)) return false;
    }
    if (side[1] == Py_None) return true;
    p->flags |= RAPT_HAS_WINDOW_RIGHT;
    return read_integer("window's right side", side[1], &p->window_right);
}

static bool bind_block_size(rapt_problem *p, PyObject *value) {
    PyObject *side[2] = {value, value};
    if (!PyIndex_Check(value) &&
        !read_pair("block_size", "an int or a pair (queries, keys)", value, side)) {
        return false;
    }
    if (!read_integer("block_size", side[0], &p->block_q) ||
        !read_integer("block_size", side[1], &p->block_k)) {
        return false;
    }
    return (p->block_q > 0 && p->block_k > 0) ||
           fail(PyExc_ValueError, "block_size must be positive");
}

static bool bind_align(rapt_problem *p, PyObject *value) {
    if (!PyUnicode_Check(value)) return fail_type("align", "a str", value);
    if (PyUnicode_CompareWithASCIIString(value, "top_left") == 0) {
        p->flags |= RAPT_TOP_LEFT;
    } else if (PyUnicode_CompareWithASCIIString(value, "bottom_right") != 0) {
        PyErr_Format(PyExc_ValueError, "align is %R; it must be 'bottom_right' or 'top_left'",
                     value);
        return false;
    }
    return true;
}

static bool read_text(const char *name, PyObject *value, const char **text) {
    if (!PyUnicode_Check(value)) return fail_type(name, "a str", value);
    Py_ssize_t length = 0;
    *text = PyUnicode_AsUTF8AndSize(value, &length);
    return *text && (strlen(*text) == (size_t)length ||
                     fail(PyExc_ValueError, "%s holds a null character", name));
}

static bool bind_captured(builder *b) {
    const char *names = "";
    PyObject *given = b->value[ARG_captured_names];
    if (given && !read_text("captured_names", given, &names)) return false;
    const array *tensors[RAPT_MAX_CAPTURED], *gradients[RAPT_MAX_CAPTURED];
    for (int i = 0; i < RAPT_MAX_CAPTURED; i++) {
        tensors[i] = b->value[ARG_captured_0 + i] ? &b->array[ARG_captured_0 + i] : NULL;
        gradients[i] = b->value[ARG_d_captured_0 + i] ? &b->array[ARG_d_captured_0 + i] : NULL;
    }
    return functions_bind(names, tensors, gradients, &b->call->captured, &b->call->problem);
}

static bool bind_real(builder *b, const field *f, PyObject *value) {
    double real = PyFloat_AsDouble(value);
    if (real == -1.0 && PyErr_Occurred()) return fail_type(f->name, "a number", value);
    if (real != 0.0 && (float)real == 0.0f) {
        return fail(PyExc_ValueError, "%s is too small for fp32: %g", f->name, real);
    }
    *(float *)member(b, f->offset) = (float)real;
    b->call->problem.flags |= f->detail;
    return true;
}

/* ---- Arrays ---- */

static bool holds_indices(const field *f) {
    if (f->kind == TENSOR) return f->detail == INT32;
    return f->kind == WORDS &&
           (f->detail == PER_SEQUENCE || f->detail == BOUNDS || f->detail == PAGE_ROWS);
}

/* Reads an int32 copy of an int64 array. A value that does not fit saturates, and so stays bad. */
static bool read_narrowed(builder *b, int index) {
    call *c = b->call;
    if (!c->narrowed && !(c->narrowed = PyList_New(0))) return false;
    PyObject *wide = PyObject_CallMethod(b->value[index], "clip", "ii", INT32_MIN, INT32_MAX);
    if (!wide) return false;
    PyObject *narrow = c->where.torch ? PyObject_CallMethod(wide, "int", NULL)
                                      : PyObject_CallMethod(wide, "astype", "s", "int32");
    bool kept = narrow && PyList_Append(c->narrowed, narrow) == 0;
    Py_DECREF(wide);
    Py_XDECREF(narrow);
    return kept && array_read(narrow, fields[index].name, false, &c->where, &b->array[index]);
}

static bool read_array(builder *b, int index) {
    const field *f = &fields[index];
    array *a = &b->array[index];
    unsigned role = f->role[b->pass];
    bool written = role & WRITTEN || (role == CACHED && b->value[ARG_k_new]);
    if (!array_read(b->value[index], f->name, written, &b->call->where, a)) return false;
    if (a->element == ELEMENT_I64 && holds_indices(f)) return read_narrowed(b, index);
    if ((index == ARG_k || index == ARG_v) && !array_as_rows(a, index == ARG_v)) return false;
    for (int n = 0; written && n < a->axes; n++) {
        if (a->shape[n] > 1 && a->stride[n] == 0 && array_count(a)) {
            return fail(PyExc_ValueError, "%s is written, so it cannot be an expanded view",
                        f->name);
        }
    }
    return true;
}

static bool bind_integer_seed(const char *name, PyObject *value, uint64_t *seed) {
    PyObject *integer = PyNumber_Index(value);
    if (!integer) return fail_type(name, "an int or an int64 array", value);
    /* Signed, as an int64 array gives it back, or unsigned. */
    int overflow = 0;
    *seed = (uint64_t)PyLong_AsLongLongAndOverflow(integer, &overflow);
    if (overflow) *seed = PyLong_AsUnsignedLongLong(integer);
    Py_DECREF(integer);
    return !PyErr_Occurred() || fail(PyExc_ValueError, "%s does not fit 64 bits", name);
}

static bool is_packed(const builder *b, rapt_axis entries) {
    return ((entries == QUERY_ENTRIES || entries == SCORE_ENTRIES) && b->value[ARG_q_offsets]) ||
           (entries == KEY_ENTRIES && b->value[ARG_k_offsets]) ||
           (entries == NEW_ENTRIES && b->value[ARG_new_offsets]);
}

static layout layout_of(const builder *b, const field *f) {
    layout l = {.broadcast = f->axes[0] == BATCH};
    bool heads_first = b->heads_first || !has_rows(f);
    for (int n = 0; n < 4; n++) {
        int axis = heads_first && (n == 1 || n == 2) ? 3 - n : n;
        if (b->size[f->axes[axis]] < 0) continue;
        l.size[l.axes] = b->size[f->axes[axis]];
        l.axis[l.axes++] = axis;
    }
    return l;
}

/* Whether the value is True, which asks for a new tensor. */
static bool is_asked_for(const builder *b, int index) {
    return b->value[index] == Py_True && b->call->where.torch && has_rows(&fields[index]) &&
           fields[index].role[b->pass] & WRITTEN;
}

/* Allocates a result in the layout and type that rapt/_buffers.py would give it, several times as
 * fast. The dict of buffers takes it. */
static bool allocate_rows(builder *b, int index) {
    const field *f = &fields[index];
    layout l = layout_of(b, f);
    const array *like = &b->array[index == ARG_d_k ? ARG_k : index == ARG_d_v ? ARG_v : ARG_q];
    int outer = like->axes - 3;
    bool swapped = !b->heads_first;
    PyObject *dtype = torch_dtype(RAPT_F32);
    if (f->detail != FP32) {
        swapped = b->heads_first && like->stride[outer] > 0 &&
                  like->stride[outer] < like->stride[outer + 1];
        dtype = is_forward(b) ? b->value[ARG_out_dtype] : NULL;
        if (!dtype && like->element_size == 1) dtype = torch_dtype(RAPT_BF16);
    }
    PyObject *tensor = torch_empty(&b->call->where, like->object, &l, swapped ? outer : -1, dtype);
    bool stored = tensor && PyDict_SetItem(b->buffers, field_names[index], tensor) == 0;
    b->value[index] = tensor;
    Py_XDECREF(tensor);
    return stored;
}

/* All heads may share a list. */
static bool bind_lists(builder *b) {
    array *a = &b->array[ARG_key_indices];
    rapt_tensor *lists = &b->call->problem.key_indices;
    if (a->element != ELEMENT_I32) return array_fail_element(a, "int32 or int64");
    a->element = RAPT_I32;
    layout l = layout_of(b, &fields[ARG_key_indices]);
    int heads = l.axes - (b->heads_first ? 3 : 2);
    bool shared = a->axes == l.axes && a->shape[heads] == 1;
    if (shared) l.size[heads] = 1;
    if (!array_bind(a, &l, lists, lists->stride)) return false;
    if (shared) lists->stride[2] = 0;
    if (is_packed(b, QUERY_ENTRIES)) lists->stride[0] = 0;
    /* The library would take a width of 0 beside a stride for a forgotten one. */
    if (!b->size[INDICES]) lists->stride[3] = 0;
    return true;
}

static bool bind_tensor(builder *b, int index) {
    const field *f = &fields[index];
    if (index == ARG_key_indices) return bind_lists(b);
    if (is_asked_for(b, index) && !(allocate_rows(b, index) && read_array(b, index))) return false;
    layout l = layout_of(b, f);
    rapt_tensor *tensor = member(b, f->offset);
    if (!array_bind(&b->array[index], &l, tensor, tensor->stride)) return false;
    if (is_packed(b, f->axes[0])) tensor->stride[0] = 0;
    return true;
}

static bool bind_dropout_state(builder *b, const array *a) {
    if (!array_check_words(a, ELEMENT_I64, 2)) return false;
    rapt_problem *p = &b->call->problem;
    if (is_forward(b)) {
        p->dropout_state = a->data;
    } else {
        /* It already holds the sums of whatever seed and offset forward was given. */
        p->dropout_seed = p->dropout_offset = 0;
        p->dropout_seed_at = a->data;
        p->dropout_offset_at = p->dropout_seed_at + 1;
    }
    return true;
}

static bool bind_workspace(call *c, const array *a) {
    c->has_workspace = true;
    c->context.workspace = a->data;
    c->context.workspace_size = (size_t)array_count(a) * (size_t)a->element_size;
    return array_is_contiguous(a) || fail(PyExc_ValueError, "workspace must be contiguous");
}

/* A seed may be a number too. */
static bool is_array(const builder *b, int index) {
    const field *f = &fields[index];
    if (f->kind != WORDS || f->detail != SEED_WORD) return f->kind < FLAG;
    PyObject *value = b->value[index];
    return !PyLong_Check(value) &&
           (torch_is_tensor(value) || PyObject_HasAttrString(value, "ctypes"));
}

static bool bind_words(builder *b, int index) {
    const field *f = &fields[index];
    const array *a = &b->array[index];
    rapt_problem *p = &b->call->problem;
    if (!is_array(b, index)) {
        uint64_t *seed = index == ARG_seed ? &p->dropout_seed : &p->dropout_offset;
        return bind_integer_seed(f->name, b->value[index], seed);
    }
    if (f->detail == STATE_WORDS) return bind_dropout_state(b, a);
    memcpy(member(b, f->offset), (const void *)&a->data, sizeof a->data);
    switch (f->detail) {
    case PAGE_ROWS:
        return true; /* measure_pages has checked it */
    case SEED_WORD:
        return array_check_words(a, ELEMENT_I64, 1);
    case ORIGIN_WORDS:
        return array_check_words(a, ELEMENT_I32, 2);
    case FAULT_WORD:
        return array_check_words(a, ELEMENT_I32, 1);
    default:
        return array_check_words(a, ELEMENT_I32, p->batch + (f->detail == BOUNDS));
    }
}

static bool bind_field(builder *b, int index) {
    const field *f = &fields[index];
    PyObject *value = b->value[index];
    rapt_problem *p = &b->call->problem;
    bool on = false;
    switch (f->kind) {
    case TENSOR:
        return bind_tensor(b, index);
    case WORDS:
        return bind_words(b, index);
    case WORKSPACE:
        return bind_workspace(b->call, &b->array[index]);
    case FLAG:
        if (!read_flag(f->name, value, &on)) return false;
        if (on) p->flags |= f->detail;
        return true;
    case INTEGER:
        return read_integer(f->name, value, member(b, f->offset));
    case REAL:
        return bind_real(b, f, value);
    case ALIGN:
        return bind_align(p, value);
    case WINDOW:
        return bind_window(p, value);
    case TEXT:
        return read_text(f->name, value, (const char **)member(b, f->offset));
    case MEMO:
        b->call->memo = value;
        return PyObject_HasAttrString(value, "_buffer_for") ||
               fail_type(f->name, "a rapt.MaskMemo", value);
    case NAMES:
        return bind_captured(b);
    case CAPTURED:
        return b->value[ARG_captured_names] || bind_captured(b);
    default:
        return true; /* it has shaped the other arguments */
    }
}

/* ---- Sizes ---- */

typedef struct rows {
    int64_t entries; /* -1 when there is no batch axis */
    int64_t tokens, heads, dim;
} rows;

static bool measure_rows(const builder *b, int index, rows *r) {
    const array *a = &b->array[index];
    if (a->axes != 3 && a->axes != 4) {
        return array_fail_shape(a,
                                b->heads_first
                                    ? "be (batch, heads, tokens, dim) or (heads, tokens, dim)"
                                    : "be (batch, tokens, heads, dim) or (tokens, heads, dim)",
                                0, NULL);
    }
    const int64_t *last = a->shape + a->axes - 3;
    *r = (rows){a->axes == 4 ? a->shape[0] : -1, last[b->heads_first], last[!b->heads_first],
                last[2]};
    return true;
}

/* The size that a tensor's batch axis must have: a packed tensor may keep one of size 1. */
static bool batch_axis(const builder *b, int index, int offsets, const rows *r, int64_t *size) {
    int64_t batch = b->call->problem.batch;
    *size = r->entries < 0 ? -1 : b->value[offsets] ? 1 : batch;
    if (r->entries >= 0 || b->value[offsets] || batch == 1) return true;
    return fail(PyExc_ValueError, "%s has no batch axis, so %lld sequences need %s",
                fields[index].name, (long long)batch, fields[offsets].name);
}

static bool measure_pages(builder *b, const rows *k) {
    rapt_problem *p = &b->call->problem;
    const array *table = &b->array[ARG_page_table];
    if (table->element != ELEMENT_I32) return array_fail_element(table, "int32 or int64");
    if (table->axes != 2 || (!b->value[ARG_cache_index] && table->shape[0] != p->batch)) {
        return array_fail_shape(table, "have two axes, and a row for each sequence", 0, NULL);
    }
    if (table->shape[1] > 1 && table->stride[1] != 1) {
        return fail(PyExc_ValueError, "page_table's rows must be contiguous");
    }
    p->page_table_stride = table->shape[0] > 1 ? table->stride[0] : table->shape[1];
    if (!table->shape[1]) p->page_table_stride = 0;
    if (!p->page_table_stride) p->flags |= RAPT_SHARED_PAGE_TABLE;
    p->page_size = k->tokens;
    p->page_count = k->entries;
    if (b->value[ARG_cache_index]) p->cache_entries = table->shape[0];
    return !__builtin_mul_overflow(table->shape[1], k->tokens, &p->len_k) ||
           fail(PyExc_ValueError, "page_table's rows hold too many tokens");
}

static bool measure_keys(builder *b, const rows *k) {
    rapt_problem *p = &b->call->problem;
    p->len_k = k->tokens;
    if (!b->value[ARG_page_table] && !b->value[ARG_cache_index]) {
        return batch_axis(b, ARG_k, ARG_k_offsets, k, &b->size[KEY_ENTRIES]);
    }
    if (k->entries < 0) {
        return array_fail_shape(&b->array[ARG_k], "have a first axis of pages or cache entries", 0,
                                NULL);
    }
    b->size[KEY_ENTRIES] = k->entries;
    if (b->value[ARG_page_table]) return measure_pages(b, k);
    p->cache_entries = k->entries;
    return true;
}

static bool measure_inputs(builder *b) {
    rapt_problem *p = &b->call->problem;
    rows q = {0};
    rows k = {0};
    rows v = {0};
    if (!measure_rows(b, ARG_q, &q) || !measure_rows(b, ARG_k, &k) || !measure_rows(b, ARG_v, &v)) {
        return false;
    }
    p->batch = q.entries < 0 ? 1 : q.entries;
    if (b->value[ARG_q_offsets]) {
        const array *offsets = &b->array[ARG_q_offsets];
        if (offsets->axes != 1 || offsets->shape[0] < 1) {
            return array_fail_shape(offsets, "be (batch + 1)", 0, NULL);
        }
        p->batch = offsets->shape[0] - 1;
    }
    /* Rapt would read these zeros as "the same as q's". */
    if (k.heads == 0 && q.heads) return array_fail_shape(&b->array[ARG_k], "have a head", 0, NULL);
    if (v.dim == 0) return array_fail_shape(&b->array[ARG_v], "have a positive dim", 0, NULL);
    b->size[BATCH] = p->batch;
    b->size[LEN_Q] = p->len_q = q.tokens;
    b->size[HEADS_Q] = p->heads_q = q.heads;
    b->size[HEADS_KV] = p->heads_kv = k.heads;
    b->size[DIM_QK] = p->dim_qk = q.dim;
    b->size[DIM_V] = p->dim_v = v.dim;
    b->size[STORED_KEYS] = k.tokens;
    b->size[TWO] = 2;
    if (!batch_axis(b, ARG_q, ARG_q_offsets, &q, &b->size[QUERY_ENTRIES]) || !measure_keys(b, &k)) {
        return false;
    }
    b->size[LEN_K] = p->len_k;
    b->size[SCORE_ENTRIES] = b->size[QUERY_ENTRIES];
    b->size[ONE] = -1;
    return true;
}

static int64_t blocks(int64_t tokens, int64_t block) {
    return tokens / block + (tokens % block != 0);
}

static bool measure_options(builder *b) {
    rapt_problem *p = &b->call->problem;
    if (b->value[ARG_k_new]) {
        rows fresh = {0};
        if (!measure_rows(b, ARG_k_new, &fresh) ||
            !batch_axis(b, ARG_k_new, ARG_new_offsets, &fresh, &b->size[NEW_ENTRIES])) {
            return false;
        }
        b->size[LEN_NEW] = p->len_new = fresh.tokens;
    }
    if (b->value[ARG_rotary_cos]) {
        const array *table = &b->array[ARG_rotary_cos];
        if (table->axes != 2) return array_fail_shape(table, "be (positions, pairs)", 0, NULL);
        b->size[ROTARY_ROWS] = p->rotary_rows = table->shape[0];
        b->size[ROTARY_PAIRS] = table->shape[1];
        p->rotary_dim = 2 * table->shape[1];
    }
    if (b->value[ARG_draft_mask]) {
        const array *mask = &b->array[ARG_draft_mask];
        if (mask->axes < 2) return array_fail_shape(mask, "end in (queries, drafts)", 0, NULL);
        b->size[DRAFTS] = p->draft_width = mask->shape[mask->axes - 1];
    }
    if (b->value[ARG_key_indices]) {
        const array *lists = &b->array[ARG_key_indices];
        b->size[INDICES] = p->index_count = lists->axes ? lists->shape[lists->axes - 1] : 0;
    }
    if (b->value[ARG_block_size]) {
        if (!bind_block_size(p, b->value[ARG_block_size])) return false;
        b->size[BLOCKS_Q] = blocks(p->len_q, p->block_q);
        b->size[BLOCKS_K] = blocks(p->len_k, p->block_k);
    }
    return true;
}

static bool check_pairs(const builder *b) {
    static const int pairs[][2] = {
        {ARG_k_new, ARG_v_new}, {ARG_rotary_cos, ARG_rotary_sin}, {ARG_block_mask, ARG_block_size}};
    for (size_t n = 0; n < COUNT(pairs); n++) {
        if (!b->value[pairs[n][0]] != !b->value[pairs[n][1]]) {
            return fail(PyExc_ValueError, "%s and %s must be given together",
                        fields[pairs[n][0]].name, fields[pairs[n][1]].name);
        }
    }
    return true;
}

bool problem_build(rapt_pass pass, PyObject *const *arguments, call *c) {
    /* The arrays and the sizes are written before they are read; clearing them would be a good part
     * of a small call's time. */
    builder b;
    b.call = c;
    b.pass = pass;
    b.heads_first = false;
    memset((void *)b.value, 0, sizeof b.value);
    memset(c, 0, offsetof(call, captured));
    c->problem.struct_size = sizeof c->problem;
    c->context.struct_size = sizeof c->context;

    for (int f = ARG_q; f <= ARG_v; f++) b.value[f] = arguments[f];
    b.buffers = arguments[3];
    if (!collect(&b, b.buffers, buffer_names) || !collect(&b, arguments[4], option_names) ||
        !check_pairs(&b)) {
        return false;
    }
    PyObject *heads_first = b.value[ARG_heads_first];
    if (heads_first && !read_flag("heads_first", heads_first, &b.heads_first)) return false;
    int given[FIELDS], count = 0;
    for (int f = 0; f < FIELDS; f++) {
        if (!b.value[f]) continue;
        given[count++] = f;
        if (is_array(&b, f) && !is_asked_for(&b, f) && !read_array(&b, f)) return false;
    }
    if (!measure_inputs(&b) || !measure_options(&b)) return false;
    for (int n = 0; n < count; n++) {
        if (!bind_field(&b, given[n])) return false;
    }
    /* The library would take a len_new of 0 beside other strides for a forgotten one. */
    if (!c->problem.len_new) c->problem.k_new.stride[0] = c->problem.k_new.stride[1] = 0;
    /* The passes share their options, and only forward has a use for this one. */
    if (pass != RAPT_FORWARD) c->problem.splits = 0;
    if (c->problem.k_new.type) {
        c->k = arguments[ARG_k];
        c->v = arguments[ARG_v];
    }
    c->options = arguments[4];
    /* As with any array, a plan need only know that it is given. A run asks the memo for it. */
    static uint8_t given_memo;
    if (c->memo) c->problem.mask_memo = &given_memo;
    c->problem.device = device_of(&c->where);
    c->problem.device_index = index_of(&c->where);
    return true;
}
