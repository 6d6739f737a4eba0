/* The portable family: it runs on every card, and takes what the other families refuse. */
#include "gpu/families/portable/bias_gradient.h"
#include "gpu/families/portable/gather.h"

#include "core/function/functions.h"
#include "core/tangent.h"
#include "gpu/base/architectures.h"
#include "rules/sequence.h"

enum { MAIN, D_Q, AFTER, PREPARE = RAPT_BIAS_GRADIENT_SLOT, D_BIAS };

enum { BIAS_BLOCKS_PER_PROCESSOR = 8 };

typedef rapt_portable_grid grid;

typedef struct config {
    grid main, d_q;
    bool wide_in, wide_out;
    int splits;
    int d_q_blocks; /* 0 unless dQ is added up by atomics */
    size_t d_q_sums, t_terms, parts, part_stats;
    rapt_tile_map_plan tile_map;
    rapt_gather_plan gather;
    rapt_bias_gradient_plan bias; /* its row terms serve all of backward */
} config;
_Static_assert(sizeof(config) <= sizeof((rapt_choice){0}.config), "the choice holds the config");

static int64_t entries(const rapt_problem *p, const rapt_sequences *side) {
    return side->offsets ? 1 : p->batch;
}

static int64_t query_rows(const rapt_problem *p) {
    return entries(p, &p->queries) * p->len_q * p->heads_q;
}

static bool absent_or_wide(const rapt_tensor *t, int64_t dim) {
    return !t->type || rapt_is_wide(t, (int)dim);
}

static bool inputs_are_wide(const rapt_problem *p, rapt_pass pass) {
    return absent_or_wide(&p->q, p->dim_qk) && absent_or_wide(&p->k, p->dim_qk) &&
           absent_or_wide(&p->v, p->dim_v) &&
           absent_or_wide(rapt_is_backward(pass) ? &p->d_out : &p->qv, p->dim_v) &&
           absent_or_wide(&p->t_q, p->dim_qk) && absent_or_wide(&p->t_k, p->dim_qk) &&
           absent_or_wide(&p->t_v, p->dim_v);
}

static bool is_wide_result(const rapt_tensor *t, int64_t dim) {
    return t->type != RAPT_F32 && absent_or_wide(t, dim);
}

static bool results_are_wide(const rapt_problem *p, rapt_pass pass) {
    if (!rapt_is_backward(pass))
        return is_wide_result(&p->out, p->dim_v) && is_wide_result(&p->t_out, p->dim_v);
    return is_wide_result(&p->d_q, p->dim_qk) && is_wide_result(&p->d_k, p->dim_qk) &&
           is_wide_result(&p->d_v, p->dim_v);
}

static rapt_portable_request request_for(const rapt_problem *p, const rapt_choice *choice,
                                         rapt_portable_role role, rapt_settings *settings) {
    const config *c = (const config *)choice->config;
    return (rapt_portable_request){.target = &choice->target,
                                   .problem = p,
                                   .role = role,
                                   .wide_in = c->wide_in,
                                   .wide_out = c->wide_out,
                                   .settings = settings};
}

static grid grid_of(const rapt_portable_shape *shape) {
    return (grid){rapt_tile_rows(shape), rapt_slices(shape)};
}

static void row_variant(const rapt_problem *p, rapt_variant *v, const char *source,
                        const char *name) {
    rapt_variant_start(v, source, name, RAPT_ROW_KERNEL_THREADS);
    rapt_define(v, "REGULAR", rapt_is_regular(p));
    rapt_name_word(v, "var", !rapt_is_regular(p));
}

/* Splits fill an otherwise idle card. Their number changes the bits, so invariant mode takes only
 * what it is told. Tangents have no partial results. */
static int split_count(const rapt_problem *p, const rapt_target *target,
                       const rapt_portable_shape *shape) {
    enum { LEAST_TILES = 8, MOST_SPLITS = 128 };
    int tiles = rapt_ceil_div((int)p->len_k, rapt_tile_columns(shape));
    if (p->splits) return rapt_min((int)p->splits, tiles);
    if (p->flags & RAPT_INVARIANT || p->t_q.type) return 1;
    int64_t blocks = entries(p, &p->queries) * p->heads_q * rapt_slices(shape) *
                     rapt_portable_tiles(p, false, rapt_tile_rows(shape));
    tiles = (int)rapt_expected_length(&p->keys, p->len_k) / rapt_tile_columns(shape);
    if (2 * blocks > target->processors) return 1;
    return rapt_clamp(rapt_min(2 * target->processors / (int)blocks, tiles / LEAST_TILES), 1,
                      MOST_SPLITS);
}

static int64_t part_width(const rapt_problem *p) {
    return (p->dim_v + 7) / 8 * 8;
}

static rapt_status choose_forward(const rapt_problem *p, rapt_settings *settings,
                                  rapt_choice *choice) {
    config *c = (config *)choice->config;
    rapt_portable_request request = request_for(p, choice, RAPT_MAKES_OUT, settings);
    rapt_portable_shape shape;
    if (!rapt_gathers(p)) RAPT_TRY(rapt_portable_shape_for(&request, &shape));
    c->splits =
        rapt_gathers(p) ? rapt_gather_splits(&request) : split_count(p, &choice->target, &shape);
    if (c->splits > 1) {
        request.split = true;
        request.wide_out = c->wide_out = false;
        size_t part_bytes = (size_t)query_rows(p) * c->splits * sizeof(float);
        c->parts = rapt_reserve(&choice->workspace, part_bytes * part_width(p));
        c->part_stats = rapt_reserve(&choice->workspace, part_bytes * 2);
        row_variant(p, &choice->variants[AFTER], "gpu/families/portable/device/combine.cu",
                    "portable-combine");
    }
    if (rapt_gathers(p)) return rapt_gather_choose(&request, choice, &c->gather);
    if (request.split) RAPT_TRY(rapt_portable_shape_for(&request, &shape));
    c->main = grid_of(&shape);
    rapt_portable_variant(&request, &shape, &choice->variants[MAIN]);
    return RAPT_OK;
}

static void choose_prepare(const rapt_problem *p, rapt_choice *choice,
                           rapt_bias_gradient_plan *plan) {
    rapt_variant *v = &choice->variants[PREPARE];
    row_variant(p, v, "gpu/families/portable/device/prepare.cu", "portable-prepare");
    rapt_define_type(v, "Q_TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, RAPT_ABSENT);
    rapt_define_type(v, "D_OUT_TYPE", NULL, p->d_out.type, RAPT_ABSENT);
    rapt_define(v, "OCCUPANCY", rapt_needs_more_registers(&choice->target) ? 3 : 4);
    plan->terms = rapt_reserve(&choice->workspace, (size_t)query_rows(p) * sizeof(rapt_row_terms));
}

/* Deals dBias out to blocks. Sums are cut into parts while that fills the card and `room` floats
 * hold them. Returns the number of blocks. */
static int64_t share_bias(const rapt_problem *p, const rapt_target *target,
                          const rapt_bias_gradient_plan *plan, int64_t room,
                          rapt_bias_arguments *b) {
    const int64_t extents[] = {p->batch, p->len_q, p->heads_q, p->len_k};
    const int tiles[] = {(int)p->batch, rapt_ceil_div((int)p->len_q, plan->tile_queries),
                         (int)p->heads_q, rapt_ceil_div((int)p->len_k, plan->tile_keys)};
    int64_t blocks = 1;
    b->target = (rapt_tensor){.type = RAPT_F32};
    b->part_stride = 1;
    for (int axis = 3; axis >= 0; axis--) {
        if (!p->d_bias.stride[axis]) continue;
        b->target.stride[axis] = b->part_stride;
        b->part_stride *= extents[axis];
        blocks *= b->shares[axis] = tiles[axis];
    }
    int64_t most = BIAS_BLOCKS_PER_PROCESSOR * target->processors / blocks;
    if (most > room / b->part_stride) most = room / b->part_stride;
    b->parts = 1;
    for (int axis = 0; axis < 4; axis++) {
        if (p->d_bias.stride[axis]) continue;
        b->parts *= b->shares[axis] = rapt_clamp((int)most / b->parts, 1, tiles[axis]);
    }
    return blocks * b->parts;
}

static bool scatters(const rapt_problem *p) {
    return p->d_captured && p->functions->program->scatter_count;
}

const char *rapt_bias_gradient_refusal(const rapt_problem *p) {
    if (!scatters(p) || !(p->flags & RAPT_DETERMINISTIC)) return NULL;
    return "a captured tensor's gradient is added up in no fixed order, so it is not deterministic";
}

rapt_status rapt_bias_gradient_choose(const rapt_problem *p, rapt_choice *choice,
                                      rapt_bias_gradient_plan *plan) {
    if (!p->d_bias.type && !scatters(p)) return RAPT_OK;
    choose_prepare(p, choice, plan);
    rapt_portable_request request = {
        .target = &choice->target, .problem = p, .role = RAPT_MAKES_D_BIAS};
    rapt_portable_shape shape;
    RAPT_TRY(rapt_portable_shape_for(&request, &shape));
    plan->tile_queries = rapt_tile_rows(&shape);
    plan->tile_keys = rapt_tile_columns(&shape);
    rapt_portable_variant(&request, &shape, &choice->variants[D_BIAS]);
    if (!p->d_bias.type) return RAPT_OK;
    rapt_bias_arguments b;
    share_bias(p, &choice->target, plan, INT32_MAX, &b);
    plan->part_floats = b.parts > 1 ? b.parts * (int)b.part_stride : 0;
    plan->parts = rapt_reserve(&choice->workspace, plan->part_floats * sizeof(float));
    return RAPT_OK;
}

/* The sums of dQ pad each sequence to 16 rows, which very short ones cannot afford. */
static bool may_fuse(const rapt_problem *p) {
    return p->d_q.type && !(p->flags & RAPT_DETERMINISTIC) &&
           entries(p, &p->queries) * p->len_q >= 16 * p->batch;
}

static rapt_status choose_keys(const rapt_problem *p, rapt_settings *settings,
                               rapt_choice *choice) {
    config *c = (config *)choice->config;
    rapt_portable_request request = request_for(p, choice, RAPT_MAKES_D_KV, settings);
    request.fused = may_fuse(p) && rapt_setting(settings, "fused", 1);
    rapt_portable_shape shape;
    RAPT_TRY(rapt_portable_shape_for(&request, &shape));
    c->main = grid_of(&shape);
    rapt_portable_variant(&request, &shape, &choice->variants[MAIN]);
    if (!shape.fused) return RAPT_OK;

    c->d_q_blocks = shape.dim_qk / 16;
    int64_t groups = entries(p, &p->queries) * p->heads_q * rapt_portable_tiles(p, false, 16);
    c->d_q_sums =
        rapt_reserve(&choice->workspace, (size_t)groups * c->d_q_blocks * 256 * sizeof(float));
    rapt_variant *finish = &choice->variants[AFTER];
    row_variant(p, finish, "gpu/families/portable/device/finish.cu", "portable-finish");
    rapt_define_type(finish, "D_Q_TYPE", NULL, p->d_q.type, RAPT_ABSENT);
    finish->shared_bytes = RAPT_ROW_KERNEL_TILE * RAPT_FINISH_PITCH * sizeof(float);
    return RAPT_OK;
}

/* Settings go to the kernel of dK and dV or, without one, to that of dQ. */
static rapt_status choose_backward(const rapt_problem *p, rapt_settings *settings,
                                   rapt_choice *choice) {
    config *c = (config *)choice->config;
    bool has_keys = p->d_k.type || p->d_v.type;
    RAPT_TRY(rapt_bias_gradient_choose(p, choice, &c->bias));
    if (!choice->variants[PREPARE].source && (has_keys || p->d_q.type))
        choose_prepare(p, choice, &c->bias);
    if (rapt_gathers(p)) {
        rapt_portable_request request = request_for(p, choice, RAPT_MAKES_D_Q, settings);
        return rapt_gather_choose(&request, choice, &c->gather);
    }
    if (p->t_q.type)
        c->t_terms =
            rapt_reserve(&choice->workspace, (size_t)query_rows(p) * sizeof(rapt_row_terms));
    if (has_keys) RAPT_TRY(choose_keys(p, settings, choice));
    if (!p->d_q.type || c->d_q_blocks) return RAPT_OK;

    rapt_portable_request request =
        request_for(p, choice, RAPT_MAKES_D_Q, has_keys ? NULL : settings);
    rapt_portable_shape shape;
    RAPT_TRY(rapt_portable_shape_for(&request, &shape));
    c->d_q = grid_of(&shape);
    rapt_portable_variant(&request, &shape, &choice->variants[D_Q]);
    return RAPT_OK;
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    config *c = (config *)choice->config;
    bool any_layout = p->flags & RAPT_ANY_LAYOUT;
    c->wide_in = !any_layout && inputs_are_wide(p, choice->pass);
    c->wide_out = !any_layout && results_are_wide(p, choice->pass);
    if (!rapt_gathers(p)) c->tile_map = rapt_tile_map_choose(p, choice);
    return rapt_is_backward(choice->pass) ? choose_backward(p, settings, choice)
                                          : choose_forward(p, settings, choice);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    const config *c = (const config *)choice->config;
    if (c->wide_in && !inputs_are_wide(p, choice->pass))
        return "an input's rows are no longer contiguous and aligned to 16 bytes";
    if (c->wide_out && !results_are_wide(p, choice->pass))
        return "a result's rows are no longer contiguous and aligned to 16 bytes";
    return rapt_gather_misfit(&c->gather, p);
}

/* How many heads' walked tensors, with the sums of dQ, fill half the L2 cache. */
static int64_t heads_in_cache(const rapt_problem *p, const rapt_target *target, bool key_rows) {
    int64_t row_bytes = (p->dim_qk + p->dim_v) * rapt_type_size(p->k.type);
    int64_t bytes = key_rows ? rapt_expected_length(&p->queries, p->len_q) * 2 * row_bytes
                             : rapt_expected_length(&p->keys, p->len_k) * row_bytes;
    int64_t heads = rapt_max((int)(target->l2_bytes / 2 / bytes), 1);
    return key_rows ? heads : heads * rapt_group_size(p);
}

/* Launches a kernel that finds its rows by find_work. */
static rapt_status launch_rows(const rapt_choice *choice, int slot, grid g,
                               rapt_portable_arguments *a, void *stream) {
    const rapt_problem *p = &a->problem;
    bool key_rows = slot == MAIN && rapt_is_backward(choice->pass);
    int64_t heads = key_rows ? p->heads_kv : p->heads_q;
    int64_t units = entries(p, key_rows ? &p->keys : &p->queries) * heads;
    int64_t section = slot <= D_Q ? heads_in_cache(p, &choice->target, key_rows) : heads;
    a->section = (int)(section < units ? section : units);
    a->tiles = rapt_portable_tiles(p, key_rows, g.tile_rows);
    a->slices = g.slices;
    rapt_launch launch = {
        .blocks = units * a->tiles * g.slices, .argument = a, .argument_size = sizeof *a};
    return rapt_gpu_launch(choice->kernels[slot], &launch, stream);
}

static rapt_tensor part_tensor(const rapt_problem *p, void *data, int splits, int64_t width) {
    rapt_tensor t = rapt_dense(data, RAPT_F32, p->len_q, p->heads_q * splits, width);
    if (p->queries.offsets) t.stride[RAPT_BATCH_AXIS] = 0;
    return t;
}

static rapt_status run_forward(const rapt_choice *choice, rapt_portable_arguments *a,
                               char *workspace, void *stream) {
    const config *c = (const config *)choice->config;
    const rapt_problem *p = &a->problem;
    a->splits = c->splits;
    if (c->splits > 1) {
        a->parts = part_tensor(p, workspace + c->parts, c->splits, part_width(p));
        a->part_stats = part_tensor(p, workspace + c->part_stats, c->splits, 2);
    }
    grid all = {c->main.tile_rows, c->main.slices * c->splits};
    RAPT_TRY(rapt_gathers(p) ? rapt_gather_run(choice, &c->gather, a, workspace, stream)
                             : launch_rows(choice, MAIN, all, a, stream));
    if (c->splits == 1) return RAPT_OK;
    return launch_rows(choice, AFTER, (grid){RAPT_ROW_KERNEL_TILE, 1}, a, stream);
}

/* Works out the row terms, and then dBias or the captured tensors' gradients. */
static rapt_status begin_backward(const rapt_choice *choice, const rapt_bias_gradient_plan *plan,
                                  rapt_portable_arguments *a, char *workspace, void *stream) {
    const rapt_problem *p = &a->problem;
    a->terms = (rapt_row_terms *)(workspace + plan->terms);
    RAPT_TRY(launch_rows(choice, PREPARE, (grid){RAPT_ROW_KERNEL_TILE, 1}, a, stream));
    if (scatters(p)) return launch_rows(choice, D_BIAS, (grid){plan->tile_queries, 1}, a, stream);
    if (!p->d_bias.type) return RAPT_OK;

    rapt_bias_arguments b = {.common = *a};
    rapt_launch launch = {.argument = &b, .argument_size = sizeof b};
    launch.blocks = share_bias(p, &choice->target, plan, plan->part_floats, &b);
    b.target.data = workspace + plan->parts;
    if (b.parts == 1) b.target = p->d_bias;
    RAPT_TRY(rapt_gpu_launch(choice->kernels[D_BIAS], &launch, stream));
    if (b.parts == 1) return RAPT_OK;
    b.adding = true;
    launch.blocks = rapt_ceil_div((int)b.part_stride, choice->variants[D_BIAS].threads);
    return rapt_gpu_launch(choice->kernels[D_BIAS], &launch, stream);
}

rapt_status rapt_bias_gradient_run(const rapt_choice *choice, const rapt_bias_gradient_plan *plan,
                                   const rapt_problem *problem, const rapt_tile_map *map,
                                   void *workspace, void *stream) {
    if (!problem->d_bias.type && !scatters(problem)) return RAPT_OK;
    rapt_portable_arguments a = {.problem = *problem, .tile_map = *map};
    return begin_backward(choice, plan, &a, workspace, stream);
}

static rapt_status run_backward(const rapt_choice *choice, rapt_portable_arguments *a,
                                char *workspace, void *stream) {
    const config *c = (const config *)choice->config;
    if (!choice->variants[PREPARE].source) return RAPT_OK;
    if (a->problem.t_q.type) {
        a->t_terms = (rapt_row_terms *)(workspace + c->t_terms);
        rapt_portable_arguments twin = {.problem = rapt_twin_problem(&a->problem),
                                        .terms = a->t_terms};
        RAPT_TRY(launch_rows(choice, PREPARE, (grid){RAPT_ROW_KERNEL_TILE, 1}, &twin, stream));
    }
    if (c->d_q_blocks) {
        a->d_q_sums = (float *)(workspace + c->d_q_sums);
        a->d_q_groups = rapt_portable_tiles(&a->problem, false, 16);
        a->d_q_blocks = c->d_q_blocks;
    }
    RAPT_TRY(begin_backward(choice, &c->bias, a, workspace, stream));
    if (rapt_gathers(&a->problem)) return rapt_gather_run(choice, &c->gather, a, workspace, stream);
    if (c->main.tile_rows) RAPT_TRY(launch_rows(choice, MAIN, c->main, a, stream));
    if (c->d_q.tile_rows) RAPT_TRY(launch_rows(choice, D_Q, c->d_q, a, stream));
    if (!c->d_q_blocks) return RAPT_OK;
    grid finish = {RAPT_ROW_KERNEL_TILE, rapt_ceil_div((int)a->problem.dim_qk, RAPT_FINISH_DIMS)};
    return launch_rows(choice, AFTER, finish, a, stream);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *problem, void *workspace,
                       void *stream) {
    const config *c = (const config *)choice->config;
    rapt_portable_arguments a = {.problem = *problem};
    if (!rapt_gathers(problem))
        RAPT_TRY(rapt_tile_map_run(choice, c->tile_map, problem, workspace, stream, &a.tile_map));
    return rapt_is_backward(choice->pass) ? run_backward(choice, &a, workspace, stream)
                                          : run_forward(choice, &a, workspace, stream);
}

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    (void)target;
    if (rapt_is_tangent(pass)) return rapt_tangent_features(pass);
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_HOOK_FEATURES | RAPT_FEATURE(BIAS) |
                         RAPT_MASK_FEATURES | RAPT_FEATURE(SINKS) | RAPT_FEATURE(DROPOUT) |
                         RAPT_FEATURE(FP32) | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC) |
                         RAPT_FEATURE(INVARIANT) | RAPT_FEATURE(ANY_LAYOUT) |
                         RAPT_FEATURE(KEY_INDICES);
    if (pass == RAPT_BACKWARD)
        return both | RAPT_FEATURE(WIDE_D_OUT) | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(D_BIAS) |
               RAPT_FEATURE(D_CAPTURED);
    return both | RAPT_FEATURE(FP8) | RAPT_FEATURE(FP8_FNUZ) | RAPT_FEATURE(FP8_CACHE) |
           RAPT_FEATURE(DESCALE) | RAPT_FEATURE(TOKEN_DESCALE) | RAPT_FEATURE(FAST_ACCUMULATE) |
           RAPT_FEATURE(QV) | RAPT_FEATURE(DRAFT_MASK) | RAPT_FEATURE(PAGES) |
           RAPT_FEATURE(CACHE_INDEX) | RAPT_FEATURE(MAX_LOGIT) | RAPT_FEATURE(SPLITS) |
           RAPT_FEATURE(FP8_ROWS);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target, (void)pass;
    return rapt_bias_gradient_refusal(p);
}

const rapt_family rapt_portable_family = {.name = "portable",
                                          .takes = takes,
                                          .refusal = refusal,
                                          .choose = choose,
                                          .misfit = misfit,
                                          .run = run,
                                          .tangents = &rapt_portable_family};
