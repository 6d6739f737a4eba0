#include "fixture.h"

#include "cpu/families.h"

#include <stdarg.h>
#include <stdio.h>

#define MAX_TESTS 64
#define MAX_BLOCKS 1024

rapt_type tested_type;
const char *tested_family;

typedef struct test {
    const char *name;
    void (*body)(void);
} test;

static test tests[MAX_TESTS];
static int test_count;
static void *blocks[MAX_BLOCKS];
static int block_count;
static uint32_t random_state;

void register_test(const char *name, void (*body)(void)) {
    if (test_count == MAX_TESTS) abort();
    tests[test_count++] = (test){name, body};
}

void fail_test(const char *file, int line, const char *format, ...) {
    fprintf(stderr, "%s:%d: %s, %s: ", file, line, tested_family,
            tested_type == RAPT_F32 ? "fp32" : "bf16");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(1);
}

void check_near(double got, double wanted, const char *file, int line) {
    double rounding = tested_type == RAPT_F32 ? 0x1p-21 : 0x1p-7;
    if (got == wanted || (isfinite(wanted) && fabs(got - wanted) <= rounding * fabs(wanted)))
        return;
    fail_test(file, line, "got %.9g, not %.9g", got, wanted);
}

void *dirty(size_t bytes) {
    EXPECT(block_count < MAX_BLOCKS);
    void *block = blocks[block_count++] = malloc(bytes ? bytes : 1);
    EXPECT(block);
    return memset(block, 0xff, bytes);
}

int32_t *numbers(int count, const int32_t *values) {
    return memcpy(dirty(sizeof *values * count), values, sizeof *values * count);
}

rapt_tensor new_tensor(rapt_type type, int batch, int tokens, int heads, int dim) {
    size_t bytes = (size_t)batch * tokens * heads * dim * rapt_type_size(type);
    return rapt_dense(dirty(bytes), type, tokens, heads, dim);
}

rapt_tensor random_tensor(rapt_type type, int batch, int tokens, int heads, int dim) {
    rapt_tensor t = new_tensor(type, batch, tokens, heads, dim);
    EACH (i, batch * tokens * heads * dim) {
        random_state = random_state * 1664525U + 1013904223U;
        rapt_put(t.data, type, i, ((float)(random_state >> 8) * 0x1p-23f - 1.0f) * 1.7320508f);
    }
    return t;
}

float element(rapt_tensor t, int64_t index) {
    return rapt_load(t.data, t.type, index);
}

void set_elements(rapt_tensor t, int64_t first, int64_t count, float value) {
    for (int64_t i = first; i < first + count; i++) rapt_put(t.data, t.type, i, value);
}

bool same_bits(rapt_tensor a, int64_t a_first, rapt_tensor b, int64_t b_first, int64_t count) {
    int64_t size = rapt_type_size(a.type);
    return !memcmp((char *)a.data + a_first * size, (char *)b.data + b_first * size, count * size);
}

rapt_problem twin_of(const rapt_problem *p) {
    rapt_problem twin = *p;
    int entries = p->queries.offsets ? 1 : (int)p->batch;
    int rows = (int)p->len_q;
    int heads = (int)p->heads_q;
    int dim = (int)p->dim_qk;
    twin.out = new_tensor(tested_type, entries, rows, heads, dim);
    twin.d_q = new_tensor(tested_type, entries, rows, heads, dim);
    twin.lse = new_tensor(RAPT_F32, entries, rows, heads, 1);
    twin.stats = new_tensor(RAPT_F32, entries, rows, heads, 2);
    twin.d_k = new_tensor(tested_type, entries, (int)p->len_k, (int)p->heads_kv, dim);
    twin.d_v = new_tensor(tested_type, entries, (int)p->len_k, (int)p->heads_kv, dim);
    return twin;
}

bool same_results(const rapt_problem *a, const rapt_problem *b) {
    int64_t entries = a->queries.offsets ? 1 : a->batch;
    int64_t rows = entries * a->len_q * a->heads_q;
    int64_t keys = entries * a->len_k * a->heads_kv;
    return same_bits(a->out, 0, b->out, 0, rows * a->dim_qk) &&
           same_bits(a->lse, 0, b->lse, 0, rows) &&
           same_bits(a->d_q, 0, b->d_q, 0, rows * a->dim_qk) &&
           same_bits(a->d_k, 0, b->d_k, 0, keys * a->dim_qk) &&
           same_bits(a->d_v, 0, b->d_v, 0, keys * a->dim_qk);
}

rapt_problem new_problem(int batch, int len_q, int len_k, int heads_q, int heads_kv, int dim) {
    static char settings[64];
    snprintf(settings, sizeof settings, "family=%s,workers=3", tested_family);
    rapt_problem p = {.struct_size = sizeof p,
                      .batch = batch,
                      .len_q = len_q,
                      .len_k = len_k,
                      .heads_q = heads_q,
                      .heads_kv = heads_kv,
                      .dim_qk = dim,
                      .kernels = settings};
    p.q = random_tensor(tested_type, batch, len_q, heads_q, dim);
    p.k = random_tensor(tested_type, batch, len_k, heads_kv, dim);
    p.v = random_tensor(tested_type, batch, len_k, heads_kv, dim);
    p.d_out = (rapt_tensor){dirty(4), tested_type, {0}};
    set_elements(p.d_out, 0, 1, 1.0f);
    return twin_of(&p);
}

rapt_problem for_pass(const rapt_problem *p, rapt_pass pass) {
    const rapt_tensor absent = {0};
    rapt_problem one = *p;
    if (!rapt_is_backward(pass)) {
        one.d_out = one.d_lse = one.d_q = one.d_k = one.d_v = one.d_bias = one.d_sinks = absent;
    } else {
        one.max_logit = absent;
        one.splits = 0;
    }
    rapt_tensor *by_query[] = {&one.q, &one.out, &one.lse, &one.stats, &one.d_out, &one.d_q};
    rapt_tensor *by_key[] = {&one.k, &one.v, &one.d_k, &one.d_v};
    EACH (i, p->queries.offsets ? 6 : 0) by_query[i]->stride[0] = 0;
    EACH (i, p->keys.offsets ? 4 : 0) by_key[i]->stride[0] = 0;
    return one;
}

rapt_plan *plan_for(const rapt_problem *p, rapt_pass pass) {
    rapt_problem one = for_pass(p, pass);
    rapt_plan *plan;
    if (rapt_plan_create(&one, pass, &plan)) fail_test(__FILE__, __LINE__, "%s", rapt_last_error());
    return plan;
}

void run_with(const rapt_problem *p, rapt_pass pass, rapt_context context) {
    rapt_problem one = for_pass(p, pass);
    rapt_plan *plan = plan_for(p, pass);
    context.struct_size = sizeof context;
    context.workspace_size = rapt_plan_workspace(plan);
    context.workspace = malloc(context.workspace_size);
    EXPECT(context.workspace);
    memset(context.workspace, 0xff, context.workspace_size);
    rapt_status status = rapt_run(plan, &one, &context);
    free(context.workspace);
    rapt_plan_destroy(plan);
    if (status) fail_test(__FILE__, __LINE__, "%s", rapt_last_error());
}

void run_forward(const rapt_problem *p) {
    run_with(p, RAPT_FORWARD, (rapt_context){0});
}

void run_inference(const rapt_problem *p) {
    rapt_problem plain = *p;
    plain.stats = (rapt_tensor){0};
    run_forward(&plain);
}

void run_both(const rapt_problem *p) {
    run_forward(p);
    run_with(p, RAPT_BACKWARD, (rapt_context){0});
}

static void run_everywhere(const test *t) {
    for (const rapt_cpu_family *f = rapt_cpu_families; f->available; f++) {
        /* Where fp32 has no kernels of its own, the family that lends them covers it. */
        for (int wide = 0; f->available() && wide <= (f->wide == f->narrow); wide++) {
            tested_family = f->narrow->name;
            tested_type = wide ? RAPT_F32 : RAPT_BF16;
            random_state = 1;
            t->body();
            while (block_count) free(blocks[--block_count]);
        }
    }
}

/* Runs the tests whose names begin with the argument, or all. */
int main(int argc, char **argv) {
    int chosen = 0;
    EACH (i, test_count) {
        if (argc < 2 || !strncmp(tests[i].name, argv[1], strlen(argv[1])))
            tests[chosen++] = tests[i];
    }
    if (!chosen) return 2;
    EACH (i, chosen) {
        run_everywhere(&tests[i]);
        printf("ok %s\n", tests[i].name);
    }
    return 0;
}
