/* Chooses and launches Hopper's forward kernel. */
#include "gpu/families/hopper/tiling.h"

enum { FORWARD, TRANSPOSE, ZERO_COUNTER, JOIN };

typedef struct forward_config {
    forward_shape shape;
    int pack_shift, section_bytes;
    bool counted;
    rapt_counter_plan counter;
    size_t transposed, chunk_rows; /* in the workspace */
    size_t chunk_bytes;            /* 0 if the keys are not cut into chunks */
    rapt_tile_map_plan tile_map;
} forward_config;

_Static_assert(sizeof(forward_config) <= sizeof((rapt_choice *)0)->config, "config is too small");

static const forward_config *config_of(const rapt_choice *choice) {
    return (const forward_config *)choice->config;
}

bool rapt_hopper_forward_stages_bias(const rapt_choice *choice) {
    return config_of(choice)->shape.staged_bias;
}

bool rapt_hopper_forward_gathers(const rapt_choice *choice) {
    return config_of(choice)->shape.gathers;
}

static bool copies_values(const forward_config *c) {
    return c->shape.element_bytes == 1 && !c->shape.transposes;
}

static void define_forward(const rapt_problem *p, const forward_config *c, rapt_variant *v) {
    rapt_start_specific(v, "gpu/families/hopper/device/forward.cu", "hopper_forward",
                        (c->shape.consumers + 1 +
                         FORWARD_HAS_WIDENERS(c->shape.widens, c->shape.consumers, c->shape.dim_v,
                                              c->shape.tile_k)) *
                            128);
    rapt_define_scores(v, p, offsetof(forward_arguments, p));
    rapt_define_number(v, "DIM_QK", "_d", c->shape.dim_qk);
    rapt_define_number(v, "DIM_V", "v", c->shape.dim_v);
    rapt_define_number(v, "CONSUMERS", "_w", c->shape.consumers);
    rapt_define_number(v, "TILE_K", "k", c->shape.tile_k);
    rapt_define_number(v, "STAGES", "s", c->shape.stages);
    rapt_define_number(v, "Q_BUFFERS", "q", c->shape.q_buffers);
    rapt_define_number(v, "STAGED_OUT", "o", c->shape.staged_out);
    rapt_define_number(v, "TURNS", "t", c->shape.turns);
    rapt_define_option(v, "STAGED_BIAS", "staged", c->shape.staged_bias);
    rapt_define_option(v, "PAGED", "paged", p->page_table != NULL);
    rapt_define_option(v, "GATHERS", "gathered", c->shape.gathers);
    rapt_define(v, "GATHERED_DIM", c->shape.gathers ? (int)p->dim_qk : 0);
    if (c->shape.gathers && p->dim_qk != c->shape.dim_qk) rapt_name_text(v, "%d", (int)p->dim_qk);
    rapt_define_option(v, "TRANSPOSES", "transposing", c->shape.transposes);
    rapt_define_option(v, "CHUNKED", "chunked", c->chunk_bytes);
    rapt_define_type(v, "CACHE_TYPE", "kv", p->k.type, p->q.type);
    rapt_define_option(v, "DRAFT_MASK", "drafts", p->draft_mask.type);
    rapt_define_option(v, "MAX_LOGIT", "max", p->max_logit.type != RAPT_ABSENT);
    rapt_define_type(v, "SINK_TYPE", "sinks", p->sinks.type, RAPT_ABSENT);
    rapt_name_word(v, "to", p->out.type != p->q.type);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);
    v->shared_bytes = forward_layout_of(c->shape).total;
}

static void choose_transpose(const rapt_problem *p, rapt_choice *choice, forward_config *c) {
    rapt_start_specific(&choice->variants[TRANSPOSE], "gpu/families/hopper/device/transpose.cu",
                        "hopper_transpose", TRANSPOSE_THREADS);
    int64_t blocks = rapt_padded_blocks(p, true, c->shape.tile_k) * p->heads_kv;
    c->transposed =
        rapt_reserve(&choice->workspace, (size_t)blocks * c->shape.tile_k * (size_t)c->shape.dim_v);
}

static int64_t query_rows(const rapt_problem *p) {
    return (p->queries.offsets ? 1 : p->batch) * p->len_q * p->heads_q;
}

static int most_chunks(const forward_config *c, const rapt_problem *p) {
    return chunk_of((int)p->len_k - 1, c->shape.tile_k) + 1;
}

static size_t chunk_row_bytes(const forward_config *c, int64_t rows) {
    return (size_t)rows * (size_t)chunk_row_floats(c->shape.dim_v) * sizeof(float);
}

/* Each block needs room for one tile's fold. With more room, few tiles can share their chunks. */
static void choose_chunks(const rapt_problem *p, rapt_choice *choice, forward_config *c) {
    int64_t tiles = rapt_padded_blocks(p, false, 1) * p->heads_q;
    int64_t blocks = tiles < choice->target.processors ? tiles : choice->target.processors;
    c->chunk_bytes = chunk_row_bytes(c, blocks * c->shape.consumers * HOPPER_GROUP_ROWS);
    size_t shared = chunk_row_bytes(c, query_rows(p) * most_chunks(c, p));
    if (shared > c->chunk_bytes && shared <= RAPT_MAX_SPLIT_BYTES) c->chunk_bytes = shared;
    c->chunk_rows = rapt_reserve(&choice->workspace, c->chunk_bytes);
    rapt_start_specific(&choice->variants[JOIN], "gpu/families/hopper/device/join.cu",
                        "hopper_join", JOIN_THREADS);
}

rapt_status rapt_hopper_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                       rapt_choice *choice) {
    forward_config *c = (forward_config *)choice->config;
    forward_shape *shape = &c->shape;
    rapt_status status = RAPT_OK;
    bool fp8 = p->q.type == RAPT_E4M3;
    RAPT_TRY(rapt_hopper_choose_tiling(choice, p, settings, shape));
    int most_shift = rapt_hopper_widest_pack_shift(p);
    c->pack_shift = rapt_ranged_setting(settings, "pack_shift", most_shift, 0, most_shift, &status);
    c->section_bytes = rapt_ranged_setting(settings, "section_mb", 24, 0, 1024, &status) << 20;
    c->counted = rapt_ranged_setting(settings, "counted", rapt_work_differs(p), 0, 1, &status);
    if (c->counted) c->counter = rapt_counter_choose(choice, ZERO_COUNTER, "hopper_zero_counter");
    if (p->flags & RAPT_INVARIANT && !fp8 && p->dropout == 0.0f) choose_chunks(p, choice, c);
    c->tile_map = rapt_tile_map_choose(p, choice);

    rapt_variant *v = &choice->variants[FORWARD];
    define_forward(p, c, v);
    bool carries = fp8 && !(p->flags & RAPT_FAST_ACCUMULATE);
    int carry_keys =
        carries ? rapt_ranged_setting(settings, "carry_keys", 1024, 256, 1 << 20, &status) : 0;
    rapt_define_number(v, "CARRY_STEPS", "a", carry_keys / shape->tile_k);
    if (copies_values(c)) choose_transpose(p, choice, c);
    return status;
}

static rapt_status transpose_values(const rapt_choice *choice, const rapt_problem *p,
                                    void *workspace, void *stream, tensor_map *map) {
    const forward_config *c = config_of(choice);
    transpose_arguments a = {*p, (uint8_t *)workspace + c->transposed,
                             (int)rapt_padded_blocks(p, true, c->shape.tile_k), c->shape.tile_k};
    uint64_t block_bytes = (uint64_t)p->dim_v * c->shape.tile_k;
    uint64_t head_bytes = block_bytes * (uint64_t)a.block_count;
    rapt_tensor_map_shape shape = {
        .base = a.blocks,
        .element_bytes = 1,
        .rank = 5,
        .extent = {c->shape.tile_k, (uint64_t)p->dim_v, (uint64_t)a.block_count,
                   (uint64_t)p->heads_kv, 1},
        .stride_bytes = {0, c->shape.tile_k, block_bytes, head_bytes, head_bytes},
        .box = {MAP_PANEL_BYTES, (uint32_t)p->dim_v, 1, 1, 1},
        .swizzle_bytes = MAP_PANEL_BYTES,
        .promotion_bytes = 128,
    };
    RAPT_TRY(rapt_tensor_map_encode(&shape, map));
    rapt_launch launch = {a.block_count * p->heads_kv, 0, true, &a, sizeof a};
    return rapt_gpu_launch(choice->kernels[TRANSPOSE], &launch, stream);
}

/* A tile's keys start as late as they can, which saves a step on windows. */
static void place_keys(const forward_config *c, const rapt_problem *p, forward_arguments *a) {
    int tile_k = c->shape.tile_k;
    a->piece_keys = tile_k;
    a->key_alignment = c->shape.element_bytes == 1 ? tile_k : 16;
    if (p->page_table) a->page_size = rapt_divisor_of((int)p->page_size);
    if (p->page_table && !c->shape.gathers) {
        a->piece_keys = p->keys.starts ? 1 : (int)rapt_common_divisor(p->page_size, tile_k);
        if (a->key_alignment % a->piece_keys) a->key_alignment = tile_k;
    }
    if (p->flags & RAPT_INVARIANT || rapt_is_masked(p)) a->key_alignment = tile_k;
}

static gathered_tensor gathered(rapt_view view, map_axes *axes) {
    int size = rapt_type_size(view.tensor->type);
    *axes = rapt_map_axes(view);
    return (gathered_tensor){view.tensor->data, view.tensor->stride[RAPT_HEAD_AXIS] * size,
                             (uint32_t)rapt_map_end_bytes(view)};
}

/* Multiplies the tickets by as many parts as there are idle blocks, chunks and room for. */
static chunk_workspace share_chunks(const rapt_choice *choice, const rapt_problem *p,
                                    ticket_schedule *s, void *workspace) {
    const forward_config *c = config_of(choice);
    chunk_workspace w = {(float *)((char *)workspace + c->chunk_rows), 1, query_rows(p)};
    int chunks = most_chunks(c, p);
    if (chunk_row_bytes(c, w.query_rows * chunks) > c->chunk_bytes) return w;
    w.parts = rapt_clamp(rapt_usable_processors(choice, p) / s->tickets, 1, chunks);
    s->units *= w.parts;
    s->tickets *= w.parts;
    return w;
}

static rapt_status join_chunks(const rapt_choice *choice, const forward_arguments *f,
                               void *stream) {
    const forward_shape *shape = &config_of(choice)->shape;
    join_arguments a = {f->p, f->chunks, shape->tile_k, shape->dim_v};
    int64_t threads = f->chunks.query_rows * (chunk_row_floats(shape->dim_v) / 4 - 4);
    rapt_launch launch = {(threads + JOIN_THREADS - 1) / JOIN_THREADS, 0, true, &a, sizeof a};
    return rapt_gpu_launch(choice->kernels[JOIN], &launch, stream);
}

static rapt_status run_columns(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                               void *stream) {
    const forward_config *c = config_of(choice);
    forward_arguments a = {.p = *p};
    a.pack_shift = p->q.stride[RAPT_HEAD_AXIS] ? c->pack_shift : 0;
    a.schedule = rapt_query_schedule(p, c->shape.consumers * HOPPER_GROUP_ROWS, a.pack_shift,
                                     c->section_bytes);
    if (c->chunk_bytes) a.chunks = share_chunks(choice, p, &a.schedule, workspace);
    place_keys(c, p, &a);

    int heads = 1 << a.pack_shift;
    RAPT_TRY(rapt_map_make(rapt_query_view(p, &p->q, p->dim_qk), heads, HOPPER_GROUP_ROWS / heads,
                           &a.q, &a.q_axes));
    if (c->shape.staged_out) {
        RAPT_TRY(rapt_map_make(rapt_query_view(p, &p->out, p->dim_v), heads,
                               HOPPER_WARP_ROWS / heads, &a.out, &a.out_axes));
    }
    if (c->shape.staged_bias) {
        RAPT_TRY(rapt_map_make(rapt_query_view(p, &p->bias, p->len_k), 1,
                               c->shape.consumers * HOPPER_GROUP_ROWS, &a.bias, &a.bias_axes));
    }
    if (c->shape.gathers) {
        a.gathered_k = gathered(rapt_key_view(p, &p->k, p->dim_qk), &a.k_axes);
        a.gathered_v = gathered(rapt_key_view(p, &p->v, p->dim_v), &a.v_axes);
    } else {
        int keys = a.piece_keys;
        RAPT_TRY(rapt_map_make(rapt_key_view(p, &p->k, p->dim_qk), 1, keys, &a.k, &a.k_axes));
        RAPT_TRY(copies_values(c)
                     ? transpose_values(choice, p, workspace, stream, &a.v)
                     : rapt_map_make(rapt_key_view(p, &p->v, p->dim_v), 1, keys, &a.v, &a.v_axes));
    }
    RAPT_TRY(rapt_tile_map_run(choice, c->tile_map, p, workspace, stream, &a.tile_map));

    int blocks = FORWARD_BLOCKS(c->shape.consumers) * rapt_usable_processors(choice, p);
    rapt_launch launch = {rapt_min(blocks, a.schedule.tickets), 0, true, &a, sizeof a};
    if (c->counted && a.schedule.tickets > launch.blocks) {
        RAPT_TRY(rapt_counter_start(choice, c->counter, &a.schedule, workspace, stream));
    }
    RAPT_TRY(rapt_gpu_launch(choice->kernels[FORWARD], &launch, stream));
    return a.chunks.parts > 1 ? join_chunks(choice, &a, stream) : RAPT_OK;
}

/* Each launch makes all the scores, and as many columns of the output as its registers hold. */
rapt_status rapt_hopper_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                    void *workspace, void *stream) {
    int width = config_of(choice)->shape.dim_v;
    if (p->dim_v <= width) return run_columns(choice, p, workspace, stream);
    rapt_problem half = *p;
    half.dim_v = width;
    RAPT_TRY(run_columns(choice, &half, workspace, stream));
    half.dim_v = p->dim_v - width;
    half.v.data = (char *)p->v.data + (size_t)width * rapt_type_size(p->v.type);
    half.out.data = (char *)p->out.data + (size_t)width * rapt_type_size(p->out.type);
    return run_columns(choice, &half, workspace, stream);
}
