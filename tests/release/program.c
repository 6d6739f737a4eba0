/* A program written for Rapt 0.1.0, which calls each of its functions. Every struct that may grow
 * ends where readable memory does. usage: program PACK */
#include <rapt.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { TOKENS = 4 };

#define REQUIRE(condition) require(condition, #condition)
#define GUARDED(type, ...)                                                                         \
    memcpy(before_a_guard_page(sizeof(type)), &(type){sizeof(type), __VA_ARGS__}, sizeof(type))

static void require(int condition, const char *text) {
    if (condition) return;
    fprintf(stderr, "%s is false (%s)\n", text, rapt_last_error());
    exit(EXIT_FAILURE);
}

static void *before_a_guard_page(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return pages + page - size;
}

static rapt_tensor column(float *data) {
    return rapt_dense(data, RAPT_F32, TOKENS, 1, 1);
}

static int holds(const float *got, float a, float b, float c, float d) {
    return fabsf(got[0] - a) + fabsf(got[1] - b) + fabsf(got[2] - c) + fabsf(got[3] - d) < 1e-5f;
}

static void in_turn(void *calls, int64_t count, void (*task)(void *data, int64_t i), void *data) {
    (void)calls;
    for (int64_t i = 0; i < count; i++) task(data, i);
}

static void plan_and_run(const rapt_problem *p, rapt_pass pass) {
    rapt_plan *plan;
    REQUIRE(rapt_plan_create(p, pass, &plan) == RAPT_OK && *rapt_plan_kernels(plan));
    size_t size = rapt_plan_workspace(plan);
    rapt_context *c = GUARDED(rapt_context, malloc(size), size, .parallel_for = in_turn);
    REQUIRE(rapt_run(plan, p, c) == RAPT_OK);
    free(c->workspace);
    rapt_plan_destroy(plan);
}

/* With scores of zero, a row's output is the mean of the values that it sees. */
static void attend(void) {
    float zeros[TOKENS] = {0}, ones[TOKENS] = {1, 1, 1, 1}, v[TOKENS] = {0, 2, 4, 6};
    float out[TOKENS], lse[TOKENS], d_v[TOKENS];
    rapt_problem *p =
        GUARDED(rapt_problem, .flags = RAPT_CAUSAL | RAPT_HAS_WINDOW_LEFT, .window_left = 1,
                .batch = 1, .len_q = TOKENS, .len_k = TOKENS, .heads_q = 1, .dim_qk = 1,
                .q = column(zeros), .k = column(zeros), .v = column(v), .out = column(out),
                .lse = column(lse), .kernels = "family=generic");
    plan_and_run(p, RAPT_FORWARD);
    REQUIRE(holds(out, 0, 1, 3, 5) && holds(lse, 0, logf(2), logf(2), logf(2)));

    rapt_problem *back = memcpy(before_a_guard_page(sizeof *p), p, sizeof *p);
    back->d_out = column(ones);
    back->d_v = column(d_v);
    plan_and_run(back, RAPT_BACKWARD);
    REQUIRE(holds(d_v, 1.5f, 1, 1, 0.5f));

    /* Two pages in reverse order, and a third that is not there. */
    uint32_t faults = 0;
    int32_t pages[] = {1, 0};
    p->k.stride[0] = p->v.stride[0] = p->page_size = p->page_count = p->page_table_stride = 2;
    p->page_table = pages;
    p->faults = &faults;
    plan_and_run(p, RAPT_FORWARD);
    REQUIRE(holds(out, 4, 5, 3, 1) && !faults);
    pages[1] = 2;
    plan_and_run(p, RAPT_FORWARD);
    REQUIRE(faults == RAPT_FAULT_PAGE);

    rapt_plan *plan;
    p->heads_kv = 2;
    REQUIRE(rapt_plan_create(p, RAPT_FORWARD, &plan) == RAPT_INVALID_ARGUMENT);
}

static void merge(void) {
    float parts[2][TOKENS] = {{0, 2, 4, 6}, {2, 2, 2, 2}}, lses[2][TOKENS] = {{0}}, out[TOKENS];
    rapt_merge_problem *p =
        GUARDED(rapt_merge_problem, .parts = 2, .batch = 1, .len_q = TOKENS, .heads = 1, .dim = 1,
                .part_out = column(*parts), .part_lse = column(*lses), .part_out_stride = TOKENS,
                .part_lse_stride = TOKENS, .out = column(out));
    REQUIRE(rapt_merge(p, NULL) == RAPT_OK && holds(out, 1, 2, 3, 4));
}

static void count_line(void *count, const char *line) {
    *(int *)count += *line != '\0';
}

int main(int argc, char **argv) {
    attend();
    merge();
    int32_t count, lines = 0;
    rapt_device_info *info = GUARDED(rapt_device_info, .processors = 0);
    REQUIRE(rapt_device_count(RAPT_CPU, &count) == RAPT_OK && count == 1 && *rapt_version());
    REQUIRE(rapt_device_describe(RAPT_CPU, 0, info) == RAPT_OK && info->memory_bytes > 0);
    rapt_set_log(count_line, &lines);
    REQUIRE(argc == 2 && rapt_pack_load(argv[1]) == RAPT_OK && lines == 1);
    return EXIT_SUCCESS;
}
