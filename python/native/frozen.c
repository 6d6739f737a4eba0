/* The bytes are a header, the problem, what its functions capture if it has any, and its texts. */
#include "frozen.h"

#include "fields.h"

/* Buffer n is at n + 1 times this, which is further than any array reaches. */
#define BUFFER_SPACING ((uintptr_t)1 << 44)

typedef struct header {
    uint64_t problem_size, field_count; /* these tell builds apart */
    int64_t pass, threads;
    rapt_device place;
    int32_t has_captures;
} header;

/* Where a call keeps the address of the argument, or null if that is no array or no text. */
static char *slot_of(call *c, int index) {
    const field *f = &fields[index];
    if (f->kind == TENSOR || f->kind == WORDS || f->kind == TEXT) return (char *)c + f->offset;
    if (f->kind != CAPTURED) return NULL;
    bool is_gradient = index >= ARG_d_captured_0;
    int n = index - (is_gradient ? ARG_d_captured_0 : ARG_captured_0);
    if (n >= c->problem.captured_count) return NULL;
    return is_gradient ? (char *)&c->captured.gradients[n].data
                       : (char *)&c->captured.tensors[n].data;
}

static uintptr_t load(const void *slot) {
    uintptr_t address = 0;
    if (slot) memcpy(&address, slot, sizeof address);
    return address;
}

static void save(void *slot, uintptr_t address) {
    memcpy(slot, &address, sizeof address);
}

static void shift(void *slot, uintptr_t by) {
    if (load(slot)) save(slot, load(slot) + by);
}

/* Shifts the pointers from a call into itself. */
static void shift_captures(call *c, uintptr_t by) {
    rapt_problem *p = &c->problem;
    for (int n = 0; n < p->captured_count; n++) shift((void *)&c->captured.tensors[n].name, by);
    for (int n = 0; n < p->number_count; n++) shift((void *)&c->captured.numbers[n].name, by);
    shift((void *)&p->captured, by);
    shift((void *)&p->d_captured, by);
    shift((void *)&p->numbers, by);
}

static bool number_buffers(call *c, PyObject *names) {
    for (int f = 0; f < FIELDS; f++) {
        char *slot = slot_of(c, f);
        if (!load(slot) || fields[f].kind == TEXT) continue;
        bool is_k = f == ARG_v && PySequence_Contains(names, field_names[f]) == 0;
        Py_ssize_t n = PySequence_Index(names, field_names[is_k ? ARG_k : f]);
        if (n < 0) return fail(PyExc_ValueError, "%s is in no buffer", fields[f].name);
        save(slot, (uintptr_t)(n + 1) * BUFFER_SPACING);
    }
    return true;
}

PyObject *call_freeze(call *c, rapt_pass pass, PyObject *names) {
    if (!number_buffers(c, names)) return NULL;
    shift_captures(c, -(uintptr_t)c);
    const header h = {
        sizeof c->problem,  FIELDS,          pass,
        c->context.threads, c->where.device, c->problem.captured || c->problem.numbers};
    char *bytes = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&bytes, &size);
    if (!stream) return PyErr_NoMemory();
    const char *texts[FIELDS];
    int count = 0;
    for (int f = 0; f < FIELDS; f++) {
        if (fields[f].kind != TEXT || !load(slot_of(c, f))) continue;
        texts[count++] = (const char *)load(slot_of(c, f));
        save(slot_of(c, f), 1);
    }
    (void)fwrite(&h, sizeof h, 1, stream);
    (void)fwrite(&c->problem, sizeof c->problem, 1, stream);
    (void)fwrite(&c->captured, sizeof c->captured, (size_t)h.has_captures, stream);
    for (int n = 0; n < count; n++) (void)fwrite(texts[n], strlen(texts[n]) + 1, 1, stream);
    PyObject *frozen =
        fclose(stream) ? PyErr_NoMemory() : PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
    free(bytes);
    return frozen;
}

static bool take(const char **at, const char *end, void *to, size_t size) {
    if ((size_t)(end - *at) < size) return false;
    memcpy(to, *at, size);
    *at += size;
    return true;
}

bool call_thaw(const char *bytes, size_t size, call *c, rapt_pass *pass) {
    const char *end = bytes + size;
    header h;
    memset(c, 0, offsetof(call, captured));
    if (!take(&bytes, end, &h, sizeof h) || h.problem_size != sizeof c->problem ||
        h.field_count != FIELDS || !take(&bytes, end, &c->problem, sizeof c->problem) ||
        !take(&bytes, end, &c->captured, h.has_captures ? sizeof c->captured : 0)) {
        return false;
    }
    *pass = (rapt_pass)h.pass;
    c->where.device = h.place;
    c->context = (rapt_context){.struct_size = sizeof c->context, .threads = h.threads};
    shift_captures(c, (uintptr_t)c);
    for (int f = 0; f < FIELDS; f++) {
        if (fields[f].kind != TEXT || !load(slot_of(c, f))) continue;
        const char *last = memchr(bytes, 0, (size_t)(end - bytes));
        if (!last) return false;
        save(slot_of(c, f), (uintptr_t)bytes);
        bytes = last + 1;
    }
    return bytes == end;
}

bool call_link(call *c, void *const *buffers, int64_t count) {
    for (int f = 0; f < FIELDS; f++) {
        char *slot = slot_of(c, f);
        if (!load(slot) || fields[f].kind == TEXT) continue;
        uint64_t n = load(slot) / BUFFER_SPACING - 1;
        if (n >= (uint64_t)count) return false;
        /* An empty buffer may be null, which the library would read as "not given". */
        if (buffers[n]) save(slot, (uintptr_t)buffers[n]);
    }
    return true;
}
