#include "gpu/families/portable/gather.h"

#include "gpu/families/portable/device/gather_shape.h"
#include "gpu/side/device/arguments.h"
#include "rules/dropout.h"
#include "rules/lists.h"

#include <string.h>

/* Forward leaves the last slot to the kernel that joins its splits. */
enum { BY_QUERY, BY_KEY, FINISH };

/* From this block size on, it costs less to add up dQ for each block than dK and dV for each key.
 */
#define LEAST_SHARED_BLOCK 16

/* The queries that one block searches. Every query may list the first keys, so they need many. */
#define SEARCHED_QUERIES 4096

/* The most floats of sums that a lane can hold beside its scores. */
#define MOST_LANE_SUMS 144

static int round_up(int x, int step) {
    return rapt_ceil_div(x, step) * step;
}

/* Equal strides on a narrower v tell a view from two tensors that are planned with no data. */
static bool is_v_in_k(const rapt_problem *p) {
    bool view = p->dim_v < p->dim_qk && p->v.data == p->k.data &&
                !memcmp(p->v.stride, p->k.stride, sizeof p->k.stride);
    return rapt_is_fp8_rows(p->k.type) ||
           (view && !(p->flags & (RAPT_ANY_LAYOUT | RAPT_INVARIANT)));
}

static int shared_bytes(const rapt_portable_request *r, const rapt_portable_shape *s) {
    return rapt_gather_map_of(*s, is_v_in_k(r->problem), r->target->lanes).bytes;
}

/* Pads the head dims so that warps share them evenly. Returns whether the tiling suits the card. */
static bool derive(const rapt_portable_request *r, rapt_portable_shape *s) {
    int step = s->chunk ? s->chunk : 16 * s->column_warps;
    s->dim_qk = round_up((int)r->problem->dim_qk, step);
    s->dim_v = round_up((int)r->problem->dim_v, step);
    int columns = rapt_tile_columns(s) / 16, pair = 32 * s->row_warps * s->column_warps;
    s->patch_rows = columns % 4 ? 2 - columns % 2 : 4;
    s->patch_columns =
        (s->chunk ? s->chunk : s->dim_qk | s->dim_v) % 32 || s->dim_qk < pair ? 1 : 2;
    int summed = (s->d_out_type ? s->dim_qk : 0) + (s->key_rows || !s->d_out_type ? s->dim_v : 0);
    return 16 * s->row_blocks * summed <= MOST_LANE_SUMS * s->column_warps * r->target->lanes &&
           shared_bytes(r, s) <= r->target->shared_bytes;
}

static rapt_status take_settings(const rapt_portable_request *r, rapt_portable_shape *s) {
    RAPT_TRY(rapt_portable_take_grid(r, 4, s));
    s->chunk = rapt_setting(r->settings, "chunk", s->chunk);
    RAPT_REQUIRE(s->chunk >= 0 && s->chunk <= 256 && s->chunk % (16 * s->column_warps) == 0,
                 "kernels sets chunk=%d, but it must be a multiple of %d, up to 256", s->chunk,
                 16 * s->column_warps);
    derive(r, s);
    return RAPT_OK;
}

/* The first tiling that fits, of those with no more rows than one list's heads or one block's keys.
 * It depends on no length, so neither do a row's bits. */
static rapt_status shape_for(const rapt_portable_request *r, rapt_portable_shape *s) {
    static const struct {
        int row_warps, column_warps, row_blocks, column_blocks, chunk;
    } tilings[] = {{2, 2, 2, 1, 0},   {4, 2, 1, 1, 0},   {2, 2, 1, 1, 0}, {1, 4, 1, 1, 0},
                   {1, 4, 2, 1, 128}, {1, 4, 1, 1, 128}, {1, 4, 1, 1, 64}};
    const rapt_problem *p = r->problem;
    *s = rapt_portable_options(r);
    s->regular = false;
    s->stages = 1;
    int rows = round_up(s->key_rows ? (int)p->key_block : rapt_group_size(p), 16);
    /* Only plain scores in 16 bits leave the registers for two blocks of rows. */
    bool plain = s->q_type != RAPT_F32 && !s->masked && !s->dropout &&
                 r->target->device == RAPT_CUDA && !(rapt_features_of(p) & RAPT_STEP_FEATURES);
    for (size_t i = !plain; i < sizeof tilings / sizeof *tilings; i++) {
        s->row_warps = tilings[i].row_warps;
        s->column_warps = tilings[i].column_warps;
        s->row_blocks = tilings[i].row_blocks;
        s->column_blocks = tilings[i].column_blocks;
        s->chunk = tilings[i].chunk;
        if (derive(r, s) && rapt_tile_rows(s) <= rows) break;
    }
    return r->settings ? take_settings(r, s) : RAPT_OK;
}

static rapt_status choose_kernel(const rapt_portable_request *r, rapt_variant *v,
                                 rapt_portable_grid *grid) {
    const rapt_problem *p = r->problem;
    rapt_portable_shape s;
    RAPT_TRY(shape_for(r, &s));
    bool forward = r->role == RAPT_MAKES_OUT;
    const char *name = forward      ? "portable-gather-fwd"
                       : s.key_rows ? "portable-gather-dkv"
                                    : "portable-gather-dq";
    rapt_portable_describe(r, &s,
                           forward ? "gpu/families/portable/device/gather_forward.cu"
                                   : "gpu/families/portable/device/gather_backward.cu",
                           name, v);
    rapt_name_word(v, "fused", s.fused);
    rapt_define_option(v, "V_IN_K", "vink", is_v_in_k(p));
    v->shared_bytes = shared_bytes(r, &s);
    *grid = s.key_rows
                ? (rapt_portable_grid){rapt_tile_rows(&s), 1}
                : (rapt_portable_grid){1, rapt_ceil_div(rapt_group_size(p), rapt_tile_rows(&s))};
    return RAPT_OK;
}

int rapt_gather_splits(const rapt_portable_request *r) {
    enum { LEAST_TILES = 2, MOST_SPLITS = 128 };
    const rapt_problem *p = r->problem;
    rapt_portable_request untuned = *r;
    rapt_portable_shape s;
    untuned.settings = NULL;
    shape_for(&untuned, &s);
    int places = p->key_indices.type ? rapt_list_places(p) : (int)p->len_k;
    int tiles = rapt_max(rapt_ceil_div(places, rapt_tile_columns(&s)), 1);
    if (p->splits) return rapt_min((int)p->splits, tiles);
    int64_t blocks = rapt_entries(p, &p->queries) * p->len_q * p->heads_kv *
                     rapt_ceil_div(rapt_group_size(p), rapt_tile_rows(&s));
    if (p->flags & RAPT_INVARIANT || blocks > r->target->processors) return 1;
    return rapt_clamp(rapt_min(2 * r->target->processors / (int)blocks, tiles / LEAST_TILES), 1,
                      MOST_SPLITS);
}

/* The sums of dQ, dK and dV, in that order, as they lie from `sums` on. Returns their floats. */
static int64_t lay_out_sums(const rapt_problem *p, const rapt_gather_plan *plan, float *sums,
                            rapt_sums_arguments all[3]) {
    int64_t floats = 0;
    for (int n = 0; n < 3; n++) {
        const rapt_tensor *gradients[] = {&p->d_q, &p->d_k, &p->d_v};
        rapt_sums_arguments a = {*gradients[n], .tokens = (int)(n ? p->len_k : p->len_q),
                                 .heads = (int)(n ? p->heads_kv : p->heads_q),
                                 .dim = (int)(n < 2 ? p->dim_qk : p->dim_v),
                                 .scale = n < 2 ? p->scale : rapt_dropout_gain(p)};
        if (a.gradient.type && (n || plan->sums_d_q)) {
            a.rows = rapt_entries(p, n ? &p->keys : &p->queries) * a.tokens * a.heads;
            a.sums = sums ? sums + floats : NULL;
        }
        floats += a.rows * rapt_summed_dim(a.dim);
        all[n] = a;
    }
    return floats;
}

/* A deterministic call has both kernels, and in each only one block adds to a sum. */
static rapt_status choose_backward(rapt_portable_request r, rapt_choice *choice,
                                   rapt_gather_plan *plan) {
    const rapt_problem *p = r.problem;
    bool has_keys = p->d_k.type || p->d_v.type, ordered = p->flags & RAPT_DETERMINISTIC;
    bool by_key = has_keys && (ordered || p->key_block >= LEAST_SHARED_BLOCK);
    if (by_key) {
        r.role = RAPT_MAKES_D_KV;
        r.fused = plan->sums_d_q =
            p->d_q.type && !ordered && (!r.settings || rapt_setting(r.settings, "fused", 1));
        RAPT_TRY(choose_kernel(&r, &choice->variants[BY_KEY], &plan->by_key));
        r.settings = NULL;
    }
    if (by_key ? p->d_q.type && !plan->sums_d_q : p->d_q.type || has_keys) {
        r.role = RAPT_MAKES_D_Q;
        r.fused = has_keys && !by_key;
        RAPT_TRY(choose_kernel(&r, &choice->variants[BY_QUERY], &plan->by_query));
    }
    if (!has_keys) return RAPT_OK;
    rapt_sums_arguments sums[3];
    plan->sums =
        rapt_reserve(&choice->workspace, (size_t)lay_out_sums(p, plan, NULL, sums) * sizeof(float));
    rapt_variant_start(&choice->variants[FINISH], "gpu/families/portable/device/gather_finish.cu",
                       "portable-gather-finish", RAPT_ROW_KERNEL_THREADS);
    return RAPT_OK;
}

rapt_status rapt_gather_choose(const rapt_portable_request *r, rapt_choice *choice,
                               rapt_gather_plan *plan) {
    plan->v_in_k = is_v_in_k(r->problem);
    if (choice->pass == RAPT_BACKWARD) return choose_backward(*r, choice, plan);
    return choose_kernel(r, &choice->variants[BY_QUERY], &plan->by_query);
}

const char *rapt_gather_misfit(const rapt_gather_plan *plan, const rapt_problem *p) {
    return plan->v_in_k && !is_v_in_k(p) ? "v is no longer the front of k's own rows" : NULL;
}

/* One KV head's blocks run together, so that the L2 cache holds what they gather. */
static rapt_status launch(const rapt_choice *choice, int slot, rapt_portable_grid grid,
                          rapt_gather_arguments a, void *stream) {
    const rapt_problem *p = &a.common.problem;
    if (!grid.tile_rows) return RAPT_OK;
    a.common.section = 1;
    a.common.tiles = rapt_portable_tiles(p, slot == BY_KEY, grid.tile_rows);
    a.common.slices = grid.slices;
    int64_t units = rapt_entries(p, slot == BY_KEY ? &p->keys : &p->queries) * p->heads_kv;
    rapt_launch all = {
        .blocks = units * a.common.tiles * grid.slices, .argument = &a, .argument_size = sizeof a};
    return rapt_gpu_launch(choice->kernels[slot], &all, stream);
}

rapt_status rapt_gather_run(const rapt_choice *choice, const rapt_gather_plan *plan,
                            const rapt_portable_arguments *common, char *workspace, void *stream) {
    const rapt_problem *p = &common->problem;
    rapt_gather_arguments a = {.common = *common};
    rapt_portable_grid by_query = plan->by_query, by_key = plan->by_key;
    if (choice->pass == RAPT_FORWARD) {
        by_query.slices *= common->splits;
        return launch(choice, BY_QUERY, by_query, a, stream);
    }
    rapt_sums_arguments sums[3];
    int64_t floats = lay_out_sums(p, plan, (float *)(workspace + plan->sums), sums);
    RAPT_TRY(
        rapt_gpu_zero(p->device, workspace + plan->sums, (size_t)floats * sizeof(float), stream));
    a.d_q_sums = sums[0].sums;
    a.d_k_sums = sums[1].sums;
    a.d_v_sums = sums[2].sums;
    if (!(p->flags & RAPT_DETERMINISTIC))
        by_key.slices =
            rapt_ceil_div((int)rapt_expected_length(&p->queries, p->len_q), SEARCHED_QUERIES);
    RAPT_TRY(launch(choice, BY_KEY, by_key, a, stream));
    RAPT_TRY(launch(choice, BY_QUERY, by_query, a, stream));
    for (int n = 0; n < 3; n++) {
        int64_t threads = sums[n].rows * (rapt_summed_dim(sums[n].dim) / 16);
        rapt_launch all = {.blocks =
                               (threads + RAPT_ROW_KERNEL_THREADS - 1) / RAPT_ROW_KERNEL_THREADS,
                           .argument = &sums[n],
                           .argument_size = sizeof sums[n]};
        RAPT_TRY(rapt_gpu_launch(choice->kernels[FINISH], &all, stream));
    }
    return RAPT_OK;
}
