/* Chooses and launches the latent backward kernels, which take only lists of keys. */
#include "gpu/families/latent/common.h"
#include "gpu/families/latent/device/backward_arguments.h"
#include "rules/lists.h"

enum { WEIGHTS, SCATTER, FINISH };

typedef struct backward_config {
    rapt_latent_config common;
    scatter_shape shape;
    int chunk_tokens;
    size_t weights, sums; /* in the workspace */
} backward_config;

/* All but the chunk and the workspace. */
static latent_backward_arguments arguments_of(const rapt_problem *p) {
    return (latent_backward_arguments){
        .in = rapt_latent_inputs(p),
        .d_out = rapt_latent_rows(&p->d_out, &p->d_out, 0),
        .out = rapt_latent_rows(&p->out, &p->out, 0),
        .keys = (p->keys.offsets ? 1 : p->batch) * p->len_k,
        .steps = rapt_max(rapt_ceil_div(rapt_list_places(p), LATENT_ROWS), 1),
        .head_tiles = rapt_ceil_div((int)p->heads_q, LATENT_ROWS),
        .joined = p->flags & RAPT_JOIN_D_V && p->d_k.type && p->d_v.type,
    };
}

static int all_tokens(const rapt_problem *p) {
    return (int)((p->queries.offsets ? 1 : p->batch) * p->len_q);
}

static void reserve_workspace(const rapt_problem *p, size_t budget, backward_config *c,
                              rapt_choice *choice) {
    latent_backward_arguments a = arguments_of(p);
    size_t token_bytes = (size_t)a.steps * (size_t)a.head_tiles * 2 * LATENT_PANEL_BYTES;
    int tokens = rapt_max((int)(budget / token_bytes), 1), wave = choice->target.processors;
    c->chunk_tokens = rapt_min(tokens < wave ? tokens : tokens / wave * wave, all_tokens(p));
    c->weights = rapt_reserve(&choice->workspace, (size_t)c->chunk_tokens * token_bytes);
    size_t columns = (size_t)p->dim_qk + (a.joined ? 0 : LATENT_DIM);
    c->sums = rapt_reserve(&choice->workspace, (size_t)a.keys * columns * sizeof(float));
}

rapt_status rapt_latent_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                        rapt_choice *choice) {
    backward_config *c = (backward_config *)choice->config;
    rapt_status status = RAPT_OK;
    int panels = rapt_latent_panels(p);
    scatter_shape *shape = &c->shape;
    shape->slice_panels = panels % 3 ? 2 : 3;
    shape->head_tiles = 2 - rapt_ceil_div((int)p->heads_q, LATENT_ROWS) % 2;
    shape->stages = LATENT_PLACE_SLOTS;
    while (scatter_layout_of(*shape).total > choice->target.shared_bytes) shape->stages--;
    int budget = rapt_ranged_setting(settings, "chunk_mb", 264, 0, 4096, &status);
    reserve_workspace(p, (size_t)budget << 20, c, choice);

    rapt_variant *v = &choice->variants[WEIGHTS];
    rapt_latent_variant(v, "gpu/families/latent/device/weights.cu", "latent_weights", 3, p, false);
    v->shared_bytes = latent_layout_of(weights_shape(panels)).total;

    v = &choice->variants[SCATTER];
    rapt_latent_variant(v, "gpu/families/latent/device/scatter.cu", "latent_scatter",
                        shape->slice_panels + 1, p, false);
    rapt_define_number(v, "SLICE_PANELS", "w", shape->slice_panels);
    rapt_define_number(v, "HEAD_TILES", "h", shape->head_tiles);
    rapt_define_number(v, "STAGES", "s", shape->stages);
    v->shared_bytes = scatter_layout_of(*shape).total;

    rapt_start_specific(&choice->variants[FINISH], "gpu/families/latent/device/finish.cu",
                        "latent_finish", LATENT_FINISH_THREADS);
    return status;
}

static rapt_status launch(const rapt_choice *choice, int slot, int64_t blocks,
                          latent_backward_arguments *a, void *stream) {
    rapt_launch launch = {blocks, 0, true, a, sizeof *a};
    return rapt_gpu_launch(choice->kernels[slot], &launch, stream);
}

rapt_status rapt_latent_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                     void *workspace, void *stream) {
    const backward_config *c = (const backward_config *)choice->config;
    latent_backward_arguments a = arguments_of(p);
    a.weights = (char *)workspace + c->weights;
    a.sums = (float *)((char *)workspace + c->sums);
    int panels = rapt_latent_panels(p), processors = rapt_usable_processors(choice, p);
    int64_t finish_blocks =
        (4 * a.keys + LATENT_FINISH_THREADS - 1) / LATENT_FINISH_THREADS * (panels + LATENT_PANELS);

    a.clears = true;
    RAPT_TRY(launch(choice, FINISH, finish_blocks, &a, stream));
    for (; a.first_token < all_tokens(p); a.first_token += a.tokens) {
        a.tokens = rapt_min(c->chunk_tokens, all_tokens(p) - a.first_token);
        int tiles = a.tokens * a.head_tiles;
        RAPT_TRY(launch(choice, WEIGHTS, rapt_min(tiles, processors), &a, stream));
        tiles = tiles / c->shape.head_tiles * rapt_ceil_div(panels, c->shape.slice_panels);
        RAPT_TRY(launch(choice, SCATTER, rapt_min(tiles, processors), &a, stream));
    }
    a.clears = false;
    return launch(choice, FINISH, finish_blocks, &a, stream);
}
