/* A bounded cache of plans. The key is the whole problem, sizes and strides included, with each
 * address reduced to its alignment, so a hit is always the plan that a miss would have made. */
#include "native.h"

enum { SETS = 128, WAYS = 4, ALIGNMENT_THAT_MATTERS = 64 };

typedef struct plan_key {
    rapt_problem problem;
    uint64_t pass, v_is_k, functions; /* the last is a hash, to spread their plans over the sets */
} plan_key;

typedef struct entry {
    cached_plan shared; /* first, so that the two pointers convert */
    int references;     /* the cache's and each running call's */
    plan_key key;
    char overrides[];
} entry;

/* The most recently used entry of a set comes first. */
static entry *cache[SETS][WAYS];

/* Replaces an address by the largest power of two, up to `limit`, that divides it. */
static void keep_alignment(plan_key *key, size_t offset, uintptr_t limit) {
    uintptr_t address;
    memcpy(&address, (char *)&key->problem + offset, sizeof address);
    if (!address) return;
    address |= limit;
    address &= -address;
    memcpy((char *)&key->problem + offset, &address, sizeof address);
}

static bool is_moderate(float x) {
    return x >= 0x1p-20f && x <= 0x1p20f;
}

static void make_key(const rapt_problem *problem, rapt_pass pass, plan_key *key) {
    memcpy(&key->problem, problem, sizeof *problem);
    key->pass = pass;
    key->v_is_k = problem->v.data == problem->k.data;
#define RAPT_TENSOR(id, member, ...)                                                               \
    keep_alignment(key, offsetof(rapt_problem, member.data), ALIGNMENT_THAT_MATTERS);
#define RAPT_ARRAY(member, ...) keep_alignment(key, offsetof(rapt_problem, member), 1);
#define RAPT_HOST_POINTER(member, ...) keep_alignment(key, offsetof(rapt_problem, member), 1);
#include "core/fields.def"
    key->problem.dropout_seed = key->problem.dropout_offset = 0;
    /* A schedule of these must not plan at each step. Only extreme values sway a plan. */
    bool is_usual = is_moderate(problem->softcap) || problem->softcap == 0.0f;
    if (is_usual && is_moderate(problem->scale)) key->problem.scale = 1.0f;
    if (problem->dropout > 0.0f && problem->dropout < 1.0f) key->problem.dropout = 0.5f;
    key->problem.shared_prefix = problem->shared_prefix != 0;
    key->problem.kernels = NULL;
}

static entry **set_of(const plan_key *key) {
    /* No step waits for the one before, other than to add. */
    uint64_t hash = 0;
    for (size_t at = 0; at < sizeof *key; at += sizeof hash) {
        uint64_t word;
        memcpy(&word, (const char *)key + at, sizeof word);
        hash += word * (at * at + 1);
    }
    return cache[((hash ^ hash >> 32) * 0x9E3779B97F4A7C15U >> 48) % SETS];
}

void plan_release(cached_plan *plan) {
    entry *e = (entry *)plan;
    if (!e || --e->references) return;
    /* Never wait for one of the library's locks under the GIL: its holder may be logging. */
    PyThreadState *thread = PyEval_SaveThread();
    rapt_plan_destroy(plan->plan);
    PyEval_RestoreThread(thread);
    Py_XDECREF(plan->kernels);
    PyMem_Free(e);
}

static PyObject *kernel_names(const rapt_plan *plan) {
    PyObject *text = PyUnicode_FromString(rapt_plan_kernels(plan));
    PyObject *list = text ? PyUnicode_Split(text, NULL, -1) : NULL;
    PyObject *names = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(text);
    Py_XDECREF(list);
    return names;
}

static entry *create(const rapt_problem *problem, rapt_pass pass, const char *overrides) {
    size_t length = strlen(overrides) + 1;
    entry *e = PyMem_Calloc(1, sizeof *e + length);
    if (!e) return (entry *)PyErr_NoMemory();
    memcpy(e->overrides, overrides, length);
    e->references = 1;

    PyThreadState *thread = PyEval_SaveThread();
    rapt_status status = rapt_plan_create(problem, pass, &e->shared.plan);
    PyEval_RestoreThread(thread);
    if (!problem_ok(status)) {
        PyMem_Free(e);
        return NULL;
    }
    e->shared.kernels = kernel_names(e->shared.plan);
    if (e->shared.kernels) return e;
    plan_release(&e->shared);
    return NULL;
}

/* Puts an entry first in its set, and returns the one that was at `way`. */
static entry *move_to_front(entry **set, int way, entry *e) {
    entry *displaced = set[way];
    for (; way > 0; way--) set[way] = set[way - 1];
    set[0] = e;
    return displaced;
}

static bool matches(const entry *e, const plan_key *key, const char *overrides) {
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): problems start as zero bytes. */
    return e && memcmp(&e->key, key, sizeof *key) == 0 && strcmp(e->overrides, overrides) == 0;
}

/* `overrides` has whatever text tells this plan from others with the same key. */
static cached_plan *acquire(const rapt_problem *problem, rapt_pass pass, const char *overrides,
                            uint64_t functions) {
    /* A model's layers make the same call one after another, which then needs no hash. */
    static entry **latest = cache[0];
    plan_key key;
    make_key(problem, pass, &key);
    key.functions = functions;
    if (matches(*latest, &key, overrides)) {
        (*latest)->references++;
        return &(*latest)->shared;
    }
    entry **set = latest = set_of(&key);
    for (int way = 0; way < WAYS; way++) {
        entry *e = set[way];
        if (matches(e, &key, overrides)) {
            move_to_front(set, way, e);
            e->references++;
            return &e->shared;
        }
    }
    entry *e = create(problem, pass, overrides);
    if (!e) return NULL;
    memcpy(&e->key, &key, sizeof key);
    e->references++;
    plan_release((cached_plan *)move_to_front(set, WAYS - 1, e));
    return &e->shared;
}

cached_plan *plan_acquire(const rapt_problem *problem, rapt_pass pass) {
    const char *overrides = problem->kernels ? problem->kernels : getenv("RAPT_KERNELS");
    if (!overrides) overrides = "";
    if (!problem->score_mod && !problem->mask_mod) return acquire(problem, pass, overrides, 0);
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (!stream) return (cached_plan *)PyErr_NoMemory();
    fprintf(stream, "%zu:%s", strlen(overrides), overrides);
    functions_describe(problem, stream);
    PyObject *bytes = fclose(stream) ? PyErr_NoMemory() : PyBytes_FromString(text);
    cached_plan *plan = bytes ? acquire(problem, pass, text, (uint64_t)PyObject_Hash(bytes)) : NULL;
    Py_XDECREF(bytes);
    free(text);
    return plan;
}

void plans_clear(void) {
    for (int set = 0; set < SETS; set++) {
        for (int way = 0; way < WAYS; way++) {
            entry *e = cache[set][way];
            cache[set][way] = NULL;
            plan_release((cached_plan *)e);
        }
    }
}

int plans_count(void) {
    int count = 0;
    for (int set = 0; set < SETS; set++) {
        for (int way = 0; way < WAYS; way++) count += cache[set][way] != NULL;
    }
    return count;
}
