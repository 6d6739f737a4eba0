/* Chooses and launches Hopper's backward kernels. */
#include "gpu/families/hopper/shares.h"
#include "gpu/families/portable/bias_gradient.h"
#include "rules/dropout.h"

enum { PREPARE, BACKWARD, VALUES_ALONE, FINISH };

/* The most columns of dK, dV and dQ together that a consumer's registers hold. With plain scores,
 * dQ can wait for the others' products instead, and need not count. */
#define MOST_SUM_COLUMNS 320

/* L1 has what shared memory leaves. Up to this size it has twice as much, which speeds the
 * additions to dQ more than further buffers would. */
#define MODEST_SHARED_BYTES (199 * 1024)

typedef struct backward_config {
    int dim_qk, dim_v, tile_q, query_sum_dim;
    rapt_hopper_shares shares;
    int main_share; /* the percentage of the processors that dV alone leaves to the rest */
    bool ordered, swarm, staged_bias, sums_bias;
    size_t counter, rows, query_sums, turns, key_sums, value_sums; /* in the workspace */
    rapt_tile_map_plan tile_map;
    rapt_bias_gradient_plan bias_gradient;
} backward_config;

_Static_assert(sizeof(backward_config) <= sizeof((rapt_choice *)0)->config, "config is too small");

/* The gradients that one launch makes. */
typedef struct wanted {
    bool d_q, d_k, d_v;
} wanted;

static const backward_config *config_of(const rapt_choice *choice) {
    return (const backward_config *)choice->config;
}

bool rapt_hopper_backward_stages_bias(const rapt_choice *choice) {
    return config_of(choice)->staged_bias;
}

bool rapt_hopper_backward_sums_bias(const rapt_choice *choice) {
    return config_of(choice)->sums_bias;
}

/* The columns of dQ that one consumer makes at a time: half of them, or all on alternate steps. */
static int dq_width(int dim_qk) {
    return dim_qk > 96 ? rapt_hopper_round(dim_qk, 64) / 2 : dim_qk;
}

/* Making dS takes as many registers as dQ does, so dK without dQ counts both. */
static int sum_columns(const backward_config *c, wanted want) {
    return (want.d_q || want.d_k) * dq_width(c->dim_qk) + want.d_k * c->dim_qk +
           want.d_v * c->dim_v;
}

/* Whether no option takes registers of its own. */
static bool plain_scores(const rapt_problem *p) {
    rapt_features features = rapt_features_of(p);
    return !RAPT_HAS_DERIVATIVE(features) &&
           !(features & (RAPT_FEATURE(BIAS) | RAPT_FEATURE(DROPOUT) | RAPT_MASK_FEATURES));
}

static bool fits(const rapt_choice *choice, backward_shape shape) {
    return backward_layout_of(shape).total <= choice->target.shared_bytes;
}

static backward_shape smallest_shape(const backward_config *c, wanted want) {
    return (backward_shape){.dim_qk = c->dim_qk,
                            .dim_v = c->dim_v,
                            .tile_q = c->tile_q,
                            .stages = 1,
                            .kv_pairs = 1,
                            .ds_buffers = 2,
                            .staged_bias = c->staged_bias,
                            .needs_v = want.d_q || want.d_k};
}

static int shared_budget(const rapt_choice *choice, wanted want) {
    const backward_config *c = config_of(choice);
    backward_shape two_stages = smallest_shape(c, want);
    two_stages.stages = 2;
    /* Waiting for turns, short steps need all the stages that they can get. */
    bool modest = want.d_q && !(c->ordered && c->tile_q == 64) &&
                  backward_layout_of(two_stages).total <= MODEST_SHARED_BYTES;
    return rapt_min(choice->target.shared_bytes, modest ? MODEST_SHARED_BYTES : INT32_MAX);
}

/* Spends what shared memory is left, the most useful buffers first. */
static backward_shape choose_shape(const rapt_choice *choice, rapt_settings *settings, wanted want,
                                   rapt_status *status) {
    backward_shape shape = smallest_shape(config_of(choice), want);
    int budget = shared_budget(choice, want);
    const struct {
        int *count, wanted;
    } growth[] = {{&shape.stages, 2},     {&shape.kv_pairs, shape.tile_q / 64},
                  {&shape.stages, 3},     {&shape.stages, 4},
                  {&shape.ds_buffers, 3}, {&shape.kv_pairs, 2}};
    for (size_t i = 0; i < sizeof growth / sizeof *growth; i++) {
        int before = *growth[i].count;
        *growth[i].count = growth[i].wanted;
        if (backward_layout_of(shape).total > budget) *growth[i].count = before;
    }
    shape.stages = rapt_ranged_setting(settings, "stages", shape.stages, 1, 5, status);
    shape.kv_pairs = rapt_ranged_setting(settings, "kv_pairs", shape.kv_pairs, 1, 2, status);
    shape.ds_buffers = rapt_ranged_setting(settings, "ds_buffers", shape.ds_buffers, 2, 4, status);
    return shape;
}

/* As many of dV's steps as there are registers for while dS is made. */
static int early_steps(const rapt_problem *p, backward_shape shape, int dv_steps, bool crowded) {
    if (!shape.needs_v || !dv_steps) return dv_steps;
    if (crowded) return dv_steps / 2;
    if (p->dropout != 0.0f) return 0;
    return shape.tile_q == 64 ? 3 : 1;
}

static rapt_status choose_launch(const rapt_problem *p, rapt_settings *settings,
                                 rapt_choice *choice, int slot, wanted want) {
    rapt_status status = RAPT_OK;
    backward_shape shape = choose_shape(choice, settings, want, &status);
    rapt_variant *v = &choice->variants[slot];
    rapt_start_specific(v, "gpu/families/hopper/device/backward.cu", "hopper_backward",
                        (BACKWARD_CONSUMERS + 1) * 128);
    rapt_define_scores(v, p, offsetof(backward_arguments, p));
    rapt_define_option(v, "WANTS_DQ", "dq", want.d_q);
    rapt_define_option(v, "WANTS_DK", "dk", want.d_k);
    rapt_define_option(v, "WANTS_DV", "dv", want.d_v);
    rapt_define_number(v, "DIM_QK", "_d", shape.dim_qk);
    rapt_define_number(v, "DIM_V", "v", shape.dim_v);
    rapt_define_number(v, "TILE_Q", "_q", shape.tile_q);
    rapt_define_number(v, "STAGES", "s", shape.stages);
    rapt_define_number(v, "KV_PAIRS", "k", shape.kv_pairs);
    rapt_define_number(v, "DS_BUFFERS", "b", shape.ds_buffers);
    rapt_define(v, "DQ_WIDTH", dq_width(shape.dim_qk));

    bool narrow =
        rapt_max(shape.dim_qk, shape.dim_v) <= (plain_scores(p) ? 80 : 64) && shape.tile_q == 64;
    bool crowded = want.d_v && sum_columns(config_of(choice), want) > MOST_SUM_COLUMNS;
    bool ordered = want.d_q && config_of(choice)->ordered;
    bool may_split_dq = want.d_q && want.d_k && !want.d_v && !ordered && shape.stages == 1 &&
                        dq_width(shape.dim_qk) == 128 && plain_scores(p);
    int dk_first =
        want.d_k && !may_split_dq && (shape.stages == 1 || shape.dim_qk > 160 || crowded);
    dk_first = rapt_ranged_setting(settings, "dk_first", dk_first, 0, want.d_k, &status);
    rapt_define(v, "DQ_SPLIT", may_split_dq && !dk_first);
    rapt_define(v, "CROWDED", crowded);
    rapt_define_number(v, "HELD", "h",
                       rapt_ranged_setting(settings, "hold", narrow ? 2 : 0, 0, 2, &status));
    rapt_define_number(v, "DK_FIRST", "f", dk_first);
    int dv_steps = want.d_v ? shape.tile_q / 16 : 0;
    rapt_define_number(v, "EARLY_STEPS", "e",
                       rapt_ranged_setting(settings, "early_steps",
                                           early_steps(p, shape, dv_steps, crowded), 0, dv_steps,
                                           &status));
    rapt_define_option(v, "BESIDE", "beside", slot == VALUES_ALONE);
    rapt_define_option(v, "ORDERED", "ordered", ordered);
    rapt_define_option(v, "STAGED_BIAS", "staged", shape.staged_bias);
    v->shared_bytes = backward_layout_of(shape).total;
    return status;
}

static void choose_side_kernels(const rapt_problem *p, const backward_config *c,
                                rapt_choice *choice) {
    rapt_variant *v = &choice->variants[PREPARE];
    rapt_start_specific(v, "gpu/families/hopper/device/prepare.cu", "hopper_prepare",
                        PREPARE_ROW_THREADS * c->tile_q);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, RAPT_ABSENT);
    rapt_define_number(v, "DIM_V", "_v", rapt_hopper_round(p->dim_v, 32));
    rapt_define_number(v, "TILE_Q", "q", c->tile_q);
    rapt_define_option(v, "SWARM", "swarm", c->swarm);
    if (c->shares.splits == 1 && (c->ordered || !p->d_q.type)) return;

    v = &choice->variants[FINISH];
    rapt_start_specific(v, "gpu/families/hopper/device/finish.cu", "hopper_finish", FINISH_THREADS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
}

static bool sums_queries(const rapt_problem *p, const backward_config *c) {
    return p->d_q.type && !(c->ordered && p->len_k <= BACKWARD_TILE_K);
}

static int sum_blocks(const rapt_problem *p, const backward_config *c) {
    if (c->swarm) return swarm_first_block((int)p->len_q, (int)p->len_k, c->tile_q) + 1;
    return (int)rapt_padded_blocks(p, false, c->tile_q);
}

static void reserve_workspace(const rapt_problem *p, backward_config *c, size_t *total) {
    const rapt_hopper_shares *s = &c->shares;
    size_t row_entries = (size_t)(rapt_padded_blocks(p, false, c->tile_q) * p->heads_q);
    size_t entries = (size_t)(sum_blocks(p, c) * p->heads_q);
    size_t units = (size_t)(p->batch * p->heads_kv);
    size_t sums = s->lag ? entries / units * rapt_hopper_summed_units(s->lag, (int)units) : entries;
    if (!sums_queries(p, c)) sums = 0;
    size_t blocks = (size_t)(rapt_padded_blocks(p, true, BACKWARD_TILE_K) * p->heads_kv);
    if ((size_t)s->split_units < units) blocks = blocks / units * s->split_units;
    size_t parts = blocks * s->splits * BACKWARD_TILE_K * sizeof(float);
    c->counter = rapt_reserve(total, BACKWARD_COUNTERS * sizeof(uint32_t));
    c->rows = rapt_reserve(total, row_entries * 2 * c->tile_q * sizeof(float));
    c->turns = rapt_reserve(total, (c->ordered ? 2 * entries : units) * sizeof(int));
    c->query_sums =
        rapt_reserve(total, sums * c->tile_q * (size_t)c->query_sum_dim * sizeof(float));
    c->key_sums = rapt_reserve(total, p->d_k.type ? parts * (size_t)c->dim_qk : 0);
    c->value_sums = rapt_reserve(total, p->d_v.type ? parts * (size_t)c->dim_v : 0);
}

rapt_status rapt_hopper_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                        rapt_choice *choice) {
    backward_config *c = (backward_config *)choice->config;
    rapt_status status = RAPT_OK;
    wanted want = {p->d_q.type, p->d_k.type, p->d_v.type};
    c->dim_qk = rapt_hopper_round(p->dim_qk, 16);
    c->dim_v = rapt_hopper_round(p->dim_v, 16);
    c->query_sum_dim = rapt_hopper_round(c->dim_qk, dq_width(c->dim_qk));

    bool narrow = c->dim_qk <= 64 && c->dim_v <= 64;
    bool roomy = narrow && plain_scores(p);
    c->tile_q =
        64 * rapt_ranged_setting(settings, "query_blocks", 1 + roomy, 1, 1 + narrow, &status);

    c->swarm = rapt_is_swarm(p);
    bool must_order = want.d_q && (p->flags & RAPT_DETERMINISTIC || c->swarm);
    /* In order there is nothing to clear or convert, which pays only when few tiles take turns. */
    bool short_keys = p->len_k <= 2 * BACKWARD_TILE_K;
    bool orders = must_order || (want.d_q && short_keys && !rapt_is_masked(p));
    c->ordered = rapt_ranged_setting(settings, "ordered", orders, must_order, want.d_q, &status);

    backward_shape with_bias = smallest_shape(c, want);
    with_bias.staged_bias = true;
    with_bias.stages = 2;
    bool stages_bias = rapt_hopper_stages_bias(p) && fits(choice, with_bias);
    c->staged_bias =
        rapt_ranged_setting(settings, "staged_bias", stages_bias, 0, stages_bias, &status);
    RAPT_TRY(status);

    bool wide = want.d_v && sum_columns(c, want) > MOST_SUM_COLUMNS;
    bool squeezes = want.d_q && want.d_k && c->dim_qk <= 192 &&
                    c->dim_qk + c->dim_v <= MOST_SUM_COLUMNS && plain_scores(p);
    if (rapt_ranged_setting(settings, "values_alone", wide && !squeezes, wide && !squeezes, wide,
                            &status)) {
        want.d_v = false;
        c->main_share = rapt_ranged_setting(settings, "main_share", 76, 1, 100, &status);
        RAPT_TRY(status);
        RAPT_TRY(
            choose_launch(p, &(rapt_settings){0}, choice, VALUES_ALONE, (wanted){.d_v = true}));
    }
    rapt_hopper_steps steps = {c->tile_q, c->ordered, c->main_share != 0, sums_queries(p, c)};
    c->shares = rapt_hopper_choose_shares(choice, p, steps, settings, &status);
    RAPT_TRY(status);
    RAPT_TRY(choose_launch(p, settings, choice, BACKWARD, want));
    choose_side_kernels(p, c, choice);
    reserve_workspace(p, c, &choice->workspace);
    c->tile_map = rapt_tile_map_choose(p, choice);
    c->sums_bias = rapt_hopper_choose_bias_gradient(p, c->tile_q, settings, choice, &status);
    return status || c->sums_bias ? status
                                  : rapt_bias_gradient_choose(p, choice, &c->bias_gradient);
}

static rapt_status encode_maps(const backward_config *c, const rapt_problem *p,
                               backward_arguments *a) {
    const rapt_map_boxes maps[] = {
        {rapt_query_view(p, &p->q, p->dim_qk), c->tile_q, true, &a->q, &a->q_axes},
        {rapt_key_view(p, &p->k, p->dim_qk), BACKWARD_TILE_K, true, &a->k, &a->k_axes},
        {rapt_key_view(p, &p->v, p->dim_v), BACKWARD_TILE_K, true, &a->v, &a->v_axes},
        {rapt_query_view(p, &p->d_out, p->dim_v), c->tile_q, true, &a->d_out, &a->d_out_axes},
        {rapt_key_view(p, &p->d_k, p->dim_qk), HOPPER_WARP_ROWS, p->d_k.type == p->q.type, &a->d_k,
         &a->d_k_axes},
        {rapt_key_view(p, &p->d_v, p->dim_v), HOPPER_WARP_ROWS, p->d_v.type == p->q.type, &a->d_v,
         &a->d_v_axes},
        {rapt_query_view(p, &p->bias, p->len_k), c->tile_q, c->staged_bias, &a->bias,
         &a->bias_axes},
    };
    return rapt_maps_make(maps, sizeof maps / sizeof *maps);
}

static rapt_status finish(const rapt_choice *choice, finish_arguments *a, void *stream) {
    if (!a->to.type) return RAPT_OK;
    int64_t skipped = a->first_unit / a->p.heads_kv * (a->blocks / a->p.batch);
    int64_t groups = a->block_tokens / HOPPER_GROUP_ROWS;
    rapt_launch launch = {groups * (a->blocks - skipped) * a->heads, 0, true, a, sizeof *a};
    return rapt_gpu_launch(choice->kernels[FINISH], &launch, stream);
}

static rapt_status finish_all(const rapt_choice *choice, const backward_arguments *b,
                              void *stream) {
    const backward_config *c = config_of(choice);
    const rapt_problem *p = &b->p;
    finish_arguments a = {.sums = b->w.query_sums,
                          .to = p->d_q,
                          .first_unit =
                              b->w.lag ? backward_unit(p, (int)p->batch, 0) - b->w.lag : 0,
                          .w = b->w,
                          .block_tokens = c->tile_q,
                          .heads = (int)p->heads_q,
                          .blocks = b->w.query_blocks,
                          .parts = 1,
                          .dim = (int)p->dim_qk,
                          .sum_dim = c->query_sum_dim,
                          .factor = p->scale,
                          .p = *p};
    if (!c->ordered) RAPT_TRY(finish(choice, &a, stream));
    if (b->schedule.splits == 1) return RAPT_OK;

    a.sums = b->key_sums;
    a.to = p->d_k;
    a.over_keys = true;
    a.first_unit = b->schedule.whole_units;
    a.block_tokens = BACKWARD_TILE_K;
    a.heads = (int)p->heads_kv;
    a.blocks = (int)rapt_padded_blocks(p, true, BACKWARD_TILE_K);
    a.parts = b->schedule.splits;
    a.sum_dim = c->dim_qk;
    RAPT_TRY(finish(choice, &a, stream));

    a.sums = b->value_sums;
    a.to = p->d_v;
    a.dim = (int)p->dim_v;
    a.sum_dim = c->dim_v;
    a.factor = rapt_dropout_gain(p);
    return finish(choice, &a, stream);
}

/* L2's rate of additions limits the launch that makes dQ, so dV alone runs beside it. */
static rapt_status launch_main(const rapt_choice *choice, backward_arguments *a, char *workspace,
                               void *stream) {
    const backward_config *c = config_of(choice);
    int processors = rapt_usable_processors(choice, &a->p);
    int share = c->main_share ? rapt_ceil_div(processors * c->main_share, 100) : processors;
    rapt_launch launch = {rapt_min(share, a->schedule.tickets), 0, true, a, sizeof *a};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[BACKWARD], &launch, stream));
    if (!c->main_share) return RAPT_OK;
    a->schedule.counter = (uint32_t *)(workspace + c->counter) + 1;
    launch.blocks = rapt_min(processors, a->schedule.tickets);
    return rapt_gpu_launch(choice->kernels[VALUES_ALONE], &launch, stream);
}

rapt_status rapt_hopper_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                     void *workspace, void *stream) {
    const backward_config *c = config_of(choice);
    char *base = workspace;
    uint32_t *counters = (uint32_t *)(base + c->counter);
    backward_arguments a = {
        .schedule = rapt_hopper_backward_schedule(&c->shares, p, counters),
        .w = {.rows = (float *)(base + c->rows),
              .query_sums = p->d_q.type ? (float *)(base + c->query_sums) : NULL,
              .turns = (int *)(base + c->turns),
              .query_blocks = (int)rapt_padded_blocks(p, false, c->tile_q),
              .sum_blocks = sum_blocks(p, c),
              .head_blocks = rapt_ceil_div((int)p->len_q, c->tile_q),
              .query_sum_dim = c->query_sum_dim,
              .lag = rapt_min(c->shares.lag, backward_unit(p, (int)p->batch, 0)),
              .ordered = c->ordered,
              .swarm = c->swarm},
        .head_pieces = rapt_divisor_of(
            rapt_max(rapt_hopper_round(p->len_q, c->tile_q) / HOPPER_GROUP_ROWS, 1)),
        .heads_outermost = c->shares.heads_outermost,
        .key_sums = (float *)(base + c->key_sums),
        .value_sums = (float *)(base + c->value_sums),
        .p = *p,
    };
    RAPT_TRY(encode_maps(c, p, &a));
    RAPT_TRY(rapt_tile_map_run(choice, c->tile_map, p, workspace, stream, &a.tile_map));

    prepare_arguments prepare = {counters, a.w, *p};
    rapt_launch launch = {a.w.sum_blocks * p->heads_q, 0, true, &prepare, sizeof prepare};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[PREPARE], &launch, stream));
    RAPT_TRY(launch_main(choice, &a, base, stream));
    RAPT_TRY(finish_all(choice, &a, stream));
    if (c->sums_bias) return rapt_hopper_run_bias_gradient(choice, &a, stream);
    return rapt_bias_gradient_run(choice, &c->bias_gradient, p, &a.tile_map, workspace, stream);
}
