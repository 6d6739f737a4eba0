/* A program from before the structs had their optional fields. It has its own declarations, not
 * rapt.h's, and each struct ends where readable memory does. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { F32 = 1, CAUSAL = 1, FORWARD = 0, CPU = 0, TOKENS = 4 };

typedef struct tensor {
    void *data;
    int type;
    int64_t stride[4];
} tensor;

typedef struct problem {
    size_t struct_size;
    int device, device_index;
    uint64_t flags;
    int64_t batch, len_q, len_k, heads_q, heads_kv, dim_qk, dim_v;
    tensor q, k, v, out;
} problem;

typedef struct context {
    size_t struct_size;
    void *workspace;
    size_t workspace_size;
} context;

typedef struct device_info {
    size_t struct_size;
    char name[128];
} device_info;

const char *rapt_last_error(void);
int rapt_plan_create(const problem *p, int pass, void **plan);
void rapt_plan_destroy(void *plan);
size_t rapt_plan_workspace(const void *plan);
int rapt_run(const void *plan, const problem *p, const context *c);
int rapt_device_describe(int device, int32_t index, device_info *info);

static void require(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "%s failed (%s)\n", what, rapt_last_error());
    exit(EXIT_FAILURE);
}

static void *before_a_guard_page(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0, "mapping");
    return pages + page - size;
}

static tensor column(float *data) {
    return (tensor){data, F32, {0, 1, 0, 1}};
}

int main(void) {
    float zeros[TOKENS] = {0}, v[TOKENS] = {0, 2, 4, 6}, out[TOKENS];
    problem *p = before_a_guard_page(sizeof *p);
    *p = (problem){.struct_size = sizeof *p,
                   .flags = CAUSAL,
                   .batch = 1,
                   .len_q = TOKENS,
                   .len_k = TOKENS,
                   .heads_q = 1,
                   .dim_qk = 1,
                   .q = column(zeros),
                   .k = column(zeros),
                   .v = column(v),
                   .out = column(out)};
    void *plan;
    require(rapt_plan_create(p, FORWARD, &plan) == 0, "planning");
    context *c = before_a_guard_page(sizeof *c);
    *c = (context){sizeof *c, malloc(rapt_plan_workspace(plan)), rapt_plan_workspace(plan)};
    require(rapt_run(plan, p, c) == 0, "running");
    for (int i = 0; i < TOKENS; i++) require(fabsf(out[i] - (float)i) < 1e-6f, "the running mean");
    free(c->workspace);
    rapt_plan_destroy(plan);

    device_info *info = before_a_guard_page(sizeof *info);
    info->struct_size = sizeof *info;
    require(rapt_device_describe(CPU, 0, info) == 0 && info->name[0], "describing");
    require(info->struct_size == sizeof *info, "keeping struct_size");
    return EXIT_SUCCESS;
}
