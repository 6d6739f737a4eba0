#include "gpu/side/passes.h"

#include "core/function/functions.h"
#include "core/tensors.h"
#include "gpu/side/device/arguments.h"
#include "rules/number.h"
#include "rules/sequence.h"

#include <string.h>

enum { FILL, APPEND, PROBS, SINKS, READS, CAPTURED };

/* A pass that loops over its work needs no more blocks than this for each processor. */
#define BLOCKS_PER_PROCESSOR 8

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t groups(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static int64_t full_grid(const rapt_choice *side) {
    return (int64_t)side->target.processors * BLOCKS_PER_PROCESSOR;
}

rapt_features rapt_side_takes(rapt_features family, rapt_pass pass) {
    if (rapt_is_tangent(pass)) return 0;
    const rapt_features leave = RAPT_FEATURE(JOIN_D_V); /* which no family has to use */
    if (pass == RAPT_BACKWARD)
        return leave | (family & RAPT_FEATURE(SINKS) ? RAPT_FEATURE(D_SINKS) : 0);
    return leave | RAPT_FEATURE(APPEND) | RAPT_FEATURE(ROTARY) | RAPT_FEATURE(PROBS) |
           RAPT_FEATURE(SHARED_PREFIX) |
           (family & RAPT_FEATURE(DROPOUT) ? RAPT_FEATURE(DROPOUT_MASK) : 0);
}

static void start_variant(rapt_variant *variant, const char *source, const char *name) {
    rapt_variant_start(variant, source, name, RAPT_SIDE_THREADS);
    variant->shared_bytes = RAPT_SIDE_SHARED_BYTES;
}

static void choose_append(const rapt_problem *p, rapt_variant *v) {
    start_variant(v, "gpu/side/device/append.cu", "append");
    rapt_name_text(v, "_%s_to", rapt_type_name(p->q.type));
    rapt_define(v, "Q_TYPE", (int)p->q.type);
    rapt_define_type(v, "KV_TYPE", NULL, p->k.type, RAPT_ABSENT);
    rapt_name_word(v, "rotary", p->rotary_cos.type);
    rapt_define_type(v, "TABLE_TYPE", NULL, p->rotary_cos.type, RAPT_ABSENT);
}

/* Its rows are aligned to 16 bytes, so every family can load it. */
static rapt_tensor rotated_queries(const rapt_problem *p, void *workspace) {
    int64_t step = 16 / rapt_type_size(p->q.type);
    rapt_tensor q =
        rapt_dense(workspace, p->q.type, p->len_q, p->heads_q, groups(p->dim_qk, step) * step);
    if (p->queries.offsets) q.stride[RAPT_BATCH_AXIS] = 0;
    return q;
}

/* How many blocks share the rows of one head of one sequence. */
static int64_t sink_parts(const rapt_choice *side, const rapt_problem *p) {
    int64_t pairs = p->batch * p->heads_q;
    return pairs ? least(groups(full_grid(side), pairs), p->len_q / RAPT_SIDE_THREADS + 1) : 1;
}

void rapt_side_choose(const rapt_problem *p, rapt_choice *side) {
    /* Any plan may be run on an empty problem. */
    start_variant(&side->variants[FILL], "gpu/side/device/fill.cu", "fill");
    if (p->k_new.type) choose_append(p, &side->variants[APPEND]);
    if (p->probs.type || p->dropout_mask.type) {
        start_variant(&side->variants[PROBS], "gpu/side/device/probs.cu", "probs");
        rapt_define_functions(&side->variants[PROBS], p, 0);
    }
    if (p->functions && rapt_may_fault(p->functions->program)) {
        start_variant(&side->variants[READS], "gpu/side/device/reads.cu", "reads");
        rapt_define_functions(&side->variants[READS], p, 0);
    }
    if (p->rotary_cos.type) {
        int64_t tokens = rapt_entries(p, &p->queries) * p->len_q;
        int64_t elements = tokens * rotated_queries(p, NULL).stride[RAPT_TOKEN_AXIS];
        rapt_reserve(&side->workspace, (size_t)elements * (size_t)rapt_type_size(p->q.type));
    }
    if (p->d_sinks.type) {
        start_variant(&side->variants[SINKS], "gpu/side/device/sinks.cu", "sink_gradient");
        rapt_reserve(&side->workspace,
                     (size_t)(p->batch * p->heads_q + full_grid(side)) * sizeof(float));
    }
    if (p->d_captured) {
        start_variant(&side->variants[CAPTURED], "gpu/side/device/captured.cu",
                      "captured_gradient");
        size_t at =
            rapt_reserve(&side->workspace, sizeof(double) * (size_t)rapt_gradient_doubles(p));
        memcpy(side->config, &at, sizeof at);
    }
}

static double *gradient_sums(const rapt_choice *side, void *workspace) {
    size_t at;
    memcpy(&at, side->config, sizeof at);
    return (double *)((char *)workspace + at);
}

void rapt_side_bind_sums(const rapt_choice *side, void *workspace, rapt_functions *functions) {
    for (int64_t i = 0, at = 0; workspace && i < RAPT_MAX_CAPTURED;
         at += functions->gradient_elements[i++])
        functions->bindings.tensors[i].sums = gradient_sums(side, workspace) + at;
}

rapt_problem rapt_side_family_problem(const rapt_choice *side, const rapt_problem *problem,
                                      void *workspace) {
    (void)side;
    rapt_problem seen = *problem;
    if (problem->rotary_cos.type) seen.q = rotated_queries(problem, workspace);
    return seen;
}

bool rapt_side_needs_family(const rapt_problem *p) {
    return p->batch && p->len_q && p->len_k;
}

bool rapt_side_precedes_family(const rapt_problem *p) {
    return rapt_is_ragged(&p->queries) || p->len_new;
}

static int64_t fill_blocks(const rapt_problem *p, const rapt_sequences *s, int64_t tokens,
                           bool everywhere) {
    if (!everywhere && !rapt_is_ragged(s)) return 0;
    return groups(rapt_entries(p, s) * tokens, RAPT_FILL_TOKENS);
}

int rapt_side_lendable_fill(const rapt_problem *p) {
    if (p->max_logit.type || p->dropout_state || p->k_new.type) return 0;
    return (int)fill_blocks(p, &p->queries, p->len_q, false);
}

static rapt_status fill(const rapt_choice *side, const rapt_problem *p, void *stream) {
    bool backward = rapt_is_backward(side->pass);
    bool everywhere = !rapt_side_needs_family(p);
    bool gaps = everywhere || rapt_is_ragged(&p->queries) || rapt_is_ragged(&p->keys);
    int64_t queries =
        backward && !p->d_q.type ? 0 : fill_blocks(p, &p->queries, p->len_q, everywhere);
    int64_t keys = p->d_k.type || p->d_v.type ? fill_blocks(p, &p->keys, p->len_k, everywhere) : 0;
    int64_t bias = p->d_bias.type && gaps ? full_grid(side) : 0;
    int64_t blocks = queries + keys + bias;
    if (!blocks && !p->max_logit.type && !p->dropout_state) return RAPT_OK;

    rapt_fill_arguments arguments = {*p, backward, everywhere, (int)queries, (int)keys, (int)bias};
    rapt_launch launch = {blocks ? blocks : 1, 0, true, &arguments, sizeof arguments};
    return rapt_gpu_launch(side->kernels[FILL], &launch, stream);
}

static int64_t piece_blocks(int64_t tokens, int64_t heads, int64_t dim) {
    return groups(tokens * heads * groups(dim, RAPT_PIECE), RAPT_SIDE_THREADS);
}

static rapt_status append(const rapt_choice *side, const rapt_problem *p, void *workspace,
                          void *stream) {
    int64_t new_tokens = rapt_entries(p, &p->new_keys) * p->len_new;
    int64_t rotated_tokens = p->rotary_cos.type ? rapt_entries(p, &p->queries) * p->len_q : 0;
    int64_t keys = piece_blocks(new_tokens, p->heads_kv, p->dim_qk);
    int64_t values = piece_blocks(new_tokens, p->heads_kv, p->dim_v);
    rapt_append_arguments arguments = {*p, rotated_queries(p, workspace), (int)keys, (int)values};
    rapt_launch launch = {keys + values + piece_blocks(rotated_tokens, p->heads_q, p->dim_qk), 0,
                          true, &arguments, sizeof arguments};
    return rapt_gpu_launch(side->kernels[APPEND], &launch, stream);
}

rapt_status rapt_side_before(const rapt_choice *side, const rapt_problem *p, bool family_fills,
                             void *workspace, void *stream) {
    if (p->faults && side->variants[READS].source) {
        rapt_launch launch = {p->batch * p->heads_q, 0, false, p, sizeof *p};
        RAPT_TRY(rapt_gpu_launch(side->kernels[READS], &launch, stream));
    }
    if (rapt_gradient_doubles(p)) {
        RAPT_TRY(rapt_gpu_zero(p->device, gradient_sums(side, workspace),
                               sizeof(double) * (size_t)rapt_gradient_doubles(p), stream));
    }
    if (!family_fills) RAPT_TRY(fill(side, p, stream));
    return p->k_new.type ? append(side, p, workspace, stream) : RAPT_OK;
}

static rapt_status write_probs(const rapt_choice *side, const rapt_problem *p, void *workspace,
                               void *stream) {
    rapt_problem seen = rapt_side_family_problem(side, p, workspace);
    rapt_launch launch = {least(p->len_q * p->heads_q, full_grid(side)), 0, false, &seen,
                          sizeof seen};
    return rapt_gpu_launch(side->kernels[PROBS], &launch, stream);
}

static rapt_status sum_sink_gradient(const rapt_choice *side, const rapt_problem *p, float *sums,
                                     void *stream) {
    rapt_sink_arguments arguments = {*p, NULL, (int)sink_parts(side, p), false};
    arguments.sums = sums;
    rapt_launch launch = {p->batch * p->heads_q * arguments.parts, 0, false, &arguments,
                          sizeof arguments};
    RAPT_TRY(rapt_gpu_launch(side->kernels[SINKS], &launch, stream));
    arguments.finishing = true;
    launch.blocks = (int64_t)rapt_distinct(&p->d_sinks, RAPT_BATCH_AXIS, p->batch) *
                    rapt_distinct(&p->d_sinks, RAPT_HEAD_AXIS, p->heads_q);
    return rapt_gpu_launch(side->kernels[SINKS], &launch, stream);
}

rapt_status rapt_side_after(const rapt_choice *side, const rapt_problem *p, void *workspace,
                            void *stream) {
    if (side->variants[PROBS].source) return write_probs(side, p, workspace, stream);
    for (int i = 0; p->d_captured && i < p->captured_count; i++) {
        rapt_captured_arguments a = {p->functions->bindings.tensors[i], p->d_captured[i],
                                     p->functions->gradient_elements[i]};
        rapt_launch launch = {groups(a.elements, RAPT_SIDE_THREADS), 0, false, &a, sizeof a};
        RAPT_TRY(rapt_gpu_launch(side->kernels[CAPTURED], &launch, stream));
    }
    /* With no batch, the gradient may have no memory at all. */
    return p->d_sinks.data ? sum_sink_gradient(side, p, workspace, stream) : RAPT_OK;
}

void rapt_merge_variant(const rapt_target *target, rapt_variant *variant) {
    (void)target;
    start_variant(variant, "gpu/side/device/merge.cu", "merge");
}

rapt_status rapt_merge_launch(const rapt_kernel *kernel, const rapt_merge_problem *p,
                              void *stream) {
    rapt_merge_arguments arguments = {*p, 1};
    while (arguments.row_threads < least(groups(p->dim, RAPT_PIECE), RAPT_SIDE_THREADS))
        arguments.row_threads *= 2;
    int64_t threads = p->batch * p->len_q * p->heads * arguments.row_threads;
    rapt_launch launch = {groups(threads, RAPT_SIDE_THREADS), 0, false, &arguments,
                          sizeof arguments};
    return rapt_gpu_launch(kernel, &launch, stream);
}

void rapt_store_variant(const rapt_target *target, rapt_variant *variant) {
    (void)target;
    start_variant(variant, "gpu/side/device/store.cu", "store");
}

rapt_status rapt_store_launch(const rapt_kernel *kernel, const rapt_store_problem *p,
                              void *stream) {
    rapt_store_problem arguments = *p;
    int64_t threads = p->tokens * p->heads * (p->v.type ? 2 : 1) * RAPT_STORE_ROW_THREADS;
    rapt_launch launch = {groups(threads, RAPT_SIDE_THREADS), 0, true, &arguments,
                          sizeof arguments};
    return rapt_gpu_launch(kernel, &launch, stream);
}
