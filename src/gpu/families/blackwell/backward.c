/* Chooses and launches Blackwell's backward kernels. */
#include "gpu/families/blackwell/passes.h"
#include "gpu/families/portable/bias_gradient.h"

enum { PREPARE, BACKWARD, FINISH };

typedef struct backward_config {
    int dim_qk, section_bytes;
    bool counted;
    size_t counter, rows, query_sums; /* in the workspace */
    rapt_bias_gradient_plan bias_gradient;
} backward_config;

static int64_t entries_of(const rapt_problem *p) {
    return rapt_padded_blocks(p, false, BLACKWELL_TILE) * p->heads_q;
}

static void choose_side_kernels(const rapt_problem *p, backward_config *c, rapt_choice *choice) {
    size_t entries = (size_t)entries_of(p);
    rapt_variant *v = &choice->variants[PREPARE];
    rapt_start_specific(v, "gpu/families/blackwell/device/prepare.cu", "blackwell_prepare",
                        BLACKWELL_SIDE_THREADS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);
    c->counter = rapt_reserve(&choice->workspace, sizeof(uint32_t));
    c->rows = rapt_reserve(&choice->workspace, entries * (size_t)BLACKWELL_ROWS_BYTES);
    if (!p->d_q.type) return;

    v = &choice->variants[FINISH];
    rapt_start_specific(v, "gpu/families/blackwell/device/finish.cu", "blackwell_finish",
                        BLACKWELL_SIDE_THREADS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    c->query_sums = rapt_reserve(&choice->workspace,
                                 entries * BLACKWELL_TILE * (size_t)c->dim_qk * sizeof(float));
}

rapt_status rapt_blackwell_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                           rapt_choice *choice) {
    backward_config *c = (backward_config *)choice->config;
    rapt_status status = RAPT_OK;
    int dim_v = rapt_blackwell_panel_dim(p->dim_v, 2);
    c->dim_qk = rapt_blackwell_panel_dim(p->dim_qk, 2);
    bool roomy =
        blackwell_backward_layout_of(c->dim_qk, dim_v, 3).total <= choice->target.shared_bytes;
    int stages =
        rapt_ranged_setting(settings, "stages", 2 + roomy, 2, BLACKWELL_MOST_STAGES, &status);
    c->section_bytes = rapt_ranged_setting(settings, "section_mb", 24, 0, 1024, &status) << 20;
    c->counted = rapt_ranged_setting(settings, "counted", rapt_work_differs(p), 0, 1, &status);
    choose_side_kernels(p, c, choice);

    rapt_variant *v = &choice->variants[BACKWARD];
    rapt_start_specific(v, "gpu/families/blackwell/device/backward.cu", "blackwell_backward",
                        BLACKWELL_THREADS);
    rapt_define_scores(v, p, offsetof(blackwell_backward_arguments, p));
    rapt_define_number(v, "DIM_QK", "_d", c->dim_qk);
    rapt_define_number(v, "DIM_V", "v", dim_v);
    rapt_define_number(v, "STAGES", "_s", stages);
    v->shared_bytes = blackwell_backward_layout_of(c->dim_qk, dim_v, stages).total;
    return status ? status : rapt_bias_gradient_choose(p, choice, &c->bias_gradient);
}

/* A section's Q, dO and sums of dQ should stay in L2. */
static ticket_schedule schedule_of(const backward_config *c, const rapt_problem *p) {
    int64_t token_bytes = (2 * (p->dim_qk + p->dim_v) + 4 * p->dim_qk) * rapt_group_size(p);
    return (ticket_schedule){
        .tickets = (int)(rapt_padded_blocks(p, true, BLACKWELL_TILE) * p->heads_kv),
        .units = (int)p->heads_kv,
        .splits = 1,
        .block_tokens = BLACKWELL_TILE,
        .section_tokens = rapt_work_differs(p) ? (int)(c->section_bytes / token_bytes) : 0,
        .last_block_first = p->window_left < p->window_right,
    };
}

rapt_status rapt_blackwell_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                        void *workspace, void *stream) {
    const backward_config *c = (const backward_config *)choice->config;
    char *base = workspace;
    blackwell_side_arguments side = {
        .p = *p,
        .w = {.rows = (float *)(base + c->rows),
              .query_sums = p->d_q.type ? (float *)(base + c->query_sums) : NULL,
              .blocks = (int)rapt_padded_blocks(p, false, BLACKWELL_TILE),
              .dim = c->dim_qk},
        .counter = (uint32_t *)(base + c->counter)};
    blackwell_backward_arguments a = {.schedule = schedule_of(c, p), .w = side.w, .p = *p};
    if (c->counted) a.schedule.counter = side.counter;
    const rapt_map_boxes maps[] = {
        {rapt_query_view(p, &p->q, p->dim_qk), BLACKWELL_TILE, true, &a.q, &a.q_axes},
        {rapt_key_view(p, &p->k, p->dim_qk), BLACKWELL_TILE, true, &a.k, &a.k_axes},
        {rapt_key_view(p, &p->v, p->dim_v), BLACKWELL_TILE, true, &a.v, &a.v_axes},
        {rapt_query_view(p, &p->d_out, p->dim_v), BLACKWELL_TILE, true, &a.d_out, &a.d_out_axes},
    };
    RAPT_TRY(rapt_maps_make(maps, sizeof maps / sizeof *maps));

    const rapt_launch each_entry = {entries_of(p), 0, true, &side, sizeof side};
    const rapt_launch persistent = {rapt_min(rapt_usable_processors(choice, p), a.schedule.tickets),
                                    0, true, &a, sizeof a};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[PREPARE], &each_entry, stream));
    RAPT_TRY(rapt_gpu_launch(choice->kernels[BACKWARD], &persistent, stream));
    if (p->d_q.type) RAPT_TRY(rapt_gpu_launch(choice->kernels[FINISH], &each_entry, stream));
    return rapt_bias_gradient_run(choice, &c->bias_gradient, p, &(rapt_tile_map){0}, workspace,
                                  stream);
}
