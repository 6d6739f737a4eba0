/* The CPU back end as core sees it: choosing kernels and sizes, and laying out the workspace. */
#include "core/backend.h"
#include "core/features.h"
#include "core/tangent.h"
#include "cpu/families.h"
#include "cpu/functions.h"
#include "cpu/passes.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_WORKERS 1024

/* What a block's queries and sums, and a stripe of dK and dV, should fit in: a core's L2 cache. */
#define BLOCK_BYTES (640 << 10)
#define STRIPE_BYTES (1 << 20)

static void list_families(char *text, size_t size, const char *separator) {
    size_t used = 0;
    for (const rapt_cpu_family *f = rapt_cpu_families; f->available && used < size; f++) {
        if (!f->available()) continue;
        used += (size_t)snprintf(text + used, size - used, "%s%s", used ? separator : "",
                                 f->narrow->name);
    }
}

/* The best one if the name is empty; null if this processor has none of that name. */
static const rapt_cpu_family *find_family(const char *name) {
    for (const rapt_cpu_family *f = rapt_cpu_families; f->available; f++) {
        if ((!name[0] || strcmp(name, f->narrow->name) == 0) && f->available()) return f;
    }
    return NULL;
}

static rapt_width width_of(const rapt_kernels *k, int dim) {
    rapt_width width = {.dim = dim,
                        .words = rapt_round_up(dim, k->lanes * k->pack) / k->pack,
                        .depth = rapt_round_up(dim, k->depth_step) / k->pack,
                        .rows = rapt_round_up(dim, k->row_step),
                        .columns = rapt_round_up(dim, k->lanes)};
    return width;
}

static rapt_status take_size(rapt_settings *settings, const char *name, int step, int most,
                             int *size) {
    *size = rapt_setting(settings, name, *size);
    RAPT_REQUIRE(*size >= step && *size <= most && *size % step == 0,
                 "kernels sets %s=%d, but it must be a multiple of %d from %d to %d", name, *size,
                 step, step, most);
    return RAPT_OK;
}

static int fit(int64_t wanted, int step, int most) {
    return (int)rapt_least(wanted > step ? wanted : step, most) / step * step;
}

/* The most queries that can share a block. */
static int64_t block_queries(const rapt_problem *p) {
    return p->key_indices.type ? 1 : p->len_q;
}

static rapt_status choose_sizes(const rapt_problem *p, rapt_pass pass, rapt_settings *settings,
                                rapt_cpu_plan *cpu) {
    const rapt_kernels *k = cpu->kernels;
    bool backward = rapt_is_backward(pass);
    cpu->qk = width_of(k, (int)p->dim_qk);
    cpu->v = width_of(k, (int)p->dim_v);
    cpu->tile_rows = backward ? k->backward_rows : k->tile_rows;
    cpu->tile_keys = backward ? k->backward_keys : k->tile_keys;
    RAPT_TRY(take_size(settings, "tile_q", RAPT_CPU_GRANULE, RAPT_CPU_MAX_ROWS, &cpu->tile_rows));
    RAPT_TRY(take_size(settings, "tile_k", RAPT_CPU_GRANULE, RAPT_CPU_MAX_ROWS, &cpu->tile_keys));

    int64_t key_bytes = (int64_t)sizeof(float) * (cpu->qk.columns + cpu->v.columns);
    int64_t row_bytes = backward ? key_bytes * 2 / k->pack + key_bytes / 2 : key_bytes;
    if (rapt_is_tangent(pass)) row_bytes *= 2;
    /* In backward the block shares the cache with a stripe, which only fp32 products notice. */
    int64_t room = backward && k->pack == 1 ? BLOCK_BYTES / 2 : BLOCK_BYTES;
    int most_rows = RAPT_CPU_MAX_ROWS;
    while (most_rows > 128 && most_rows * row_bytes > room) most_rows /= 2;
    cpu->block_rows = fit(most_rows, cpu->tile_rows, RAPT_CPU_MAX_ROWS);
    RAPT_TRY(take_size(settings, "block_q", cpu->tile_rows, RAPT_CPU_MAX_ROWS, &cpu->block_rows));
    int64_t rows = block_queries(p) * rapt_group_size(p);
    cpu->block_rows = fit(rows + cpu->tile_rows - 1, cpu->tile_rows, cpu->block_rows);

    /* One word records which of a stripe's tiles are written. */
    int most_keys = 64 * cpu->tile_keys;
    cpu->stripe_keys = fit(STRIPE_BYTES / key_bytes, cpu->tile_keys, most_keys);
    RAPT_TRY(take_size(settings, "stripe", cpu->tile_keys, most_keys, &cpu->stripe_keys));
    cpu->stripe_keys = fit(p->len_k + cpu->tile_keys - 1, cpu->tile_keys, cpu->stripe_keys);
    return RAPT_OK;
}

static rapt_status choose_workers(const rapt_problem *p, rapt_settings *settings,
                                  rapt_cpu_plan *cpu) {
    cpu->workers = rapt_setting(settings, "workers", 0);
    RAPT_REQUIRE(cpu->workers >= 0 && cpu->workers <= MAX_WORKERS,
                 "kernels sets workers=%d, but it must be from 0 to %d", cpu->workers, MAX_WORKERS);
    cpu->all_workers = cpu->workers > 0;
    if (cpu->all_workers) return RAPT_OK;
    double queries = (double)p->len_q;
    double keys = (double)p->len_k;
    double most_work = (queries * keys + (queries + keys) * RAPT_WORK_PER_ELEMENT) *
                       (double)(p->batch * p->heads_q) * (double)(p->dim_qk + p->dim_v);
    cpu->workers = rapt_threads_worth(most_work, rapt_min(rapt_cpu_processors(), MAX_WORKERS));
    return RAPT_OK;
}

static size_t lay_out_workspace(const rapt_problem *p, rapt_pass pass, rapt_cpu_plan *cpu) {
    size_t total = 0;
    bool backward = rapt_is_backward(pass);
    cpu->scratch_bytes = rapt_worker_bytes(p, pass, cpu);
    cpu->scratch_at = rapt_reserve(&total, cpu->scratch_bytes * (size_t)cpu->workers);
    cpu->shares_at = rapt_reserve(&total, sizeof(rapt_share) * (size_t)p->batch);
    int64_t partials = backward ? rapt_backward_capacity(p, cpu, cpu->workers) : 0;
    if (pass == RAPT_FORWARD) partials = rapt_forward_capacity(p, cpu, cpu->workers);
    cpu->partials_at = rapt_reserve(&total, sizeof(float) * (size_t)partials);
    int64_t rows = rapt_batch_entries(p, &p->queries) * p->len_q * p->heads_q;
    bool d_q_waits = p->d_q.type && !p->key_indices.type && p->len_k > cpu->stripe_keys;
    cpu->d_q_at = rapt_reserve(&total, d_q_waits ? sizeof(float) * rows * cpu->qk.columns : 0);
    cpu->captured_at = rapt_reserve(&total, rapt_captured_gradient_bytes(p, cpu));
    return total;
}

static void name_kernels(rapt_plan *plan, const rapt_cpu_plan *cpu) {
    const rapt_problem *p = &plan->problem;
    const char *set = cpu->kernels->name;
    bool backward = rapt_is_backward(plan->pass);
    char tiles[64];
    snprintf(tiles, sizeof tiles, "%s_%s%s_q%d_k%d", set, backward ? "backward" : "forward",
             rapt_is_tangent(plan->pass) ? "_tangent" : "", cpu->tile_rows, cpu->tile_keys);
    /* Any run may turn out to hold sequences short enough for the decode kernel. */
    int most = plan->pass == RAPT_FORWARD ? rapt_decode_most_rows(p) : 0;
    int64_t rows = rapt_is_ragged(&p->queries) ? 1 : block_queries(p);
    bool decodes = most && rows * rapt_group_size(p) <= most;
    bool tiled = !decodes || block_queries(p) * rapt_group_size(p) > most;
    snprintf(plan->kernels, sizeof plan->kernels, "%s%s%s%s", tiled ? tiles : "",
             tiled && decodes ? " " : "", decodes ? set : "", decodes ? "_decode" : "");
}

rapt_features rapt_cpu_takes(rapt_pass pass) {
    if (rapt_is_tangent(pass)) return rapt_tangent_features(pass);
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_HOOK_FEATURES | RAPT_FEATURE(BIAS) |
                         RAPT_MASK_FEATURES | RAPT_FEATURE(SINKS) | RAPT_FEATURE(DROPOUT) |
                         RAPT_FEATURE(FP32) | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC) |
                         RAPT_FEATURE(INVARIANT) | RAPT_FEATURE(ANY_LAYOUT) |
                         RAPT_FEATURE(JOIN_D_V) | RAPT_FEATURE(KEY_INDICES);
    if (pass == RAPT_BACKWARD)
        return both | RAPT_FEATURE(WIDE_D_OUT) | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(D_BIAS) |
               RAPT_FEATURE(D_SINKS) | RAPT_FEATURE(D_CAPTURED);
    return both | RAPT_FEATURE(FP8) | RAPT_FEATURE(FP8_FNUZ) | RAPT_FEATURE(FP8_CACHE) |
           RAPT_FEATURE(DESCALE) | RAPT_FEATURE(TOKEN_DESCALE) | RAPT_FEATURE(FAST_ACCUMULATE) |
           RAPT_FEATURE(QV) | RAPT_FEATURE(DRAFT_MASK) | RAPT_FEATURE(PAGES) |
           RAPT_FEATURE(CACHE_INDEX) | RAPT_FEATURE(APPEND) | RAPT_FEATURE(ROTARY) |
           RAPT_FEATURE(MAX_LOGIT) | RAPT_FEATURE(PROBS) | RAPT_FEATURE(DROPOUT_MASK) |
           RAPT_FEATURE(SPLITS) | RAPT_FEATURE(SHARED_PREFIX) | RAPT_FEATURE(FP8_ROWS);
}

static rapt_status cpu_plan(rapt_plan *plan, rapt_settings *settings) {
    const rapt_problem *p = &plan->problem;
    char reason[RAPT_REASON_BYTES];
    if (rapt_list_refuses(rapt_cpu_takes(plan->pass), p, reason))
        return rapt_fail(RAPT_UNSUPPORTED, "the CPU cannot run this: %s", reason);
    const rapt_cpu_family *family = find_family(settings->family);
    if (!family) {
        char names[128];
        list_families(names, sizeof names, ", ");
        return rapt_fail(RAPT_UNSUPPORTED, "kernels sets family=%s, but this CPU has only %s",
                         settings->family, names);
    }
    bool narrow = p->q.type == RAPT_BF16 || rapt_is_fp8(p->q.type);
    rapt_cpu_plan cpu = {.kernels = narrow ? family->narrow : family->wide,
                         .features = rapt_features_of(p)};
    RAPT_TRY(choose_sizes(p, plan->pass, settings, &cpu));
    RAPT_TRY(choose_workers(p, settings, &cpu));
    plan->workspace = lay_out_workspace(p, plan->pass, &cpu);
    name_kernels(plan, &cpu);
    plan->state = malloc(sizeof cpu);
    if (!plan->state) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for a plan");
    memcpy(plan->state, &cpu, sizeof cpu);
    return RAPT_OK;
}

static void cpu_destroy(rapt_plan *plan) {
    free(plan->state);
}

static rapt_status cpu_run(const rapt_plan *plan, const rapt_problem *problem,
                           const rapt_context *context) {
    rapt_cpu_run run = {problem, plan->state, context, plan->pass};
    RAPT_TRY(rapt_cpu_check_reads(&run));
    if (plan->pass == RAPT_FORWARD_TANGENT) {
        rapt_cpu_forward_tangent(&run);
    } else {
        (plan->pass == RAPT_FORWARD ? rapt_cpu_forward : rapt_cpu_backward)(&run);
    }
    return RAPT_OK;
}

static rapt_status cpu_merge(const rapt_merge_problem *problem, const rapt_context *context) {
    rapt_cpu_merge(problem, find_family("")->wide, context);
    return RAPT_OK;
}

static rapt_status cpu_store(const rapt_store_problem *problem, const rapt_context *context) {
    rapt_cpu_store(problem, find_family("")->wide, context);
    return RAPT_OK;
}

static rapt_status cpu_count(rapt_device device, int32_t *count) {
    (void)device;
    *count = 1;
    return RAPT_OK;
}

static void read_model_name(char *name, size_t size) {
    snprintf(name, size, "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        const char *value = strstr(line, ": ");
        if (strncmp(line, "model name", strlen("model name")) != 0 || !value) continue;
        snprintf(name, size, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
        break;
    }
    fclose(file);
}

static rapt_status cpu_describe(rapt_device device, int32_t index, rapt_device_info *info) {
    (void)device;
    (void)index;
    read_model_name(info->name, sizeof info->name);
    snprintf(info->arch, sizeof info->arch, "%s", find_family("")->narrow->name);
    list_families(info->families, sizeof info->families, ",");
    snprintf(info->compiler, sizeof info->compiler, "none needed");
    info->processors = rapt_cpu_processors();
    info->memory_bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return RAPT_OK;
}

const rapt_backend rapt_cpu_backend = {cpu_plan,  cpu_destroy, cpu_run,     cpu_merge,
                                       cpu_store, cpu_count,   cpu_describe};
