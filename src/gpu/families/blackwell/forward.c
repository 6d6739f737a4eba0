/* Chooses and launches Blackwell's forward kernel. */
#include "gpu/families/blackwell/passes.h"

#include <string.h>

enum { FORWARD, ZERO_COUNTER };

#define MOST_PACKED_HEADS 16

typedef struct forward_config {
    int pack_shift, section_bytes;
    bool staged_out, counted;
    rapt_counter_plan counter;
} forward_config;

static bool fits(const rapt_choice *choice, blackwell_forward_shape shape) {
    return blackwell_forward_layout_of(shape).total <= choice->target.shared_bytes;
}

/* Each buffer in turn grows if there is room, the most useful first. */
static blackwell_forward_shape choose_shape(const rapt_choice *choice, const rapt_problem *p,
                                            rapt_settings *settings, rapt_status *status) {
    int bytes = rapt_type_size(p->q.type), stageable = p->out.type != RAPT_F32;
    blackwell_forward_shape s = {.element_bytes = bytes,
                                 .dim_qk = rapt_ceil_div((int)p->dim_qk, 32) * 32,
                                 .dim_v = rapt_blackwell_panel_dim(p->dim_v, bytes),
                                 .k_stages = 1,
                                 .v_stages = 1};
    int *const growth[] = {&s.k_stages, &s.v_stages, &s.staged_out, &s.k_stages, &s.v_stages};
    for (size_t i = 0; i < sizeof growth / sizeof *growth; i++) {
        ++*growth[i];
        if (!fits(choice, s) || s.staged_out > stageable) --*growth[i];
    }
    s.k_stages =
        rapt_ranged_setting(settings, "k_stages", s.k_stages, 1, BLACKWELL_MOST_STAGES, status);
    s.v_stages =
        rapt_ranged_setting(settings, "v_stages", s.v_stages, 1, BLACKWELL_MOST_STAGES, status);
    s.staged_out = rapt_ranged_setting(settings, "staged_out", s.staged_out, 0, stageable, status);
    return s;
}

rapt_status rapt_blackwell_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                          rapt_choice *choice) {
    forward_config *c = (forward_config *)choice->config;
    rapt_status status = RAPT_OK;
    blackwell_forward_shape shape = choose_shape(choice, p, settings, &status);
    c->staged_out = shape.staged_out;
    /* A warp's rows must be of one head for it to find that head's largest score. */
    int most_shift =
        p->max_logit.type ? 0 : __builtin_ctz((unsigned)rapt_group_size(p) | MOST_PACKED_HEADS);
    c->pack_shift = rapt_ranged_setting(settings, "pack_shift", most_shift, 0, most_shift, &status);
    c->section_bytes = rapt_ranged_setting(settings, "section_mb", 48, 0, 1024, &status) << 20;
    c->counted = rapt_ranged_setting(settings, "counted", rapt_work_differs(p), 0, 1, &status);
    if (c->counted)
        c->counter = rapt_counter_choose(choice, ZERO_COUNTER, "blackwell_zero_counter");

    /* sm_103 makes exponentials twice as fast. */
    int usual = strcmp(choice->target.arch, "sm_103") == 0 ? 0 : 3;
    int polynomial =
        rapt_ranged_setting(settings, "polynomial", usual, 0, BLACKWELL_POLYNOMIAL_PERIOD, &status);

    rapt_variant *v = &choice->variants[FORWARD];
    rapt_start_specific(v, "gpu/families/blackwell/device/forward.cu", "blackwell_forward",
                        BLACKWELL_THREADS);
    rapt_define_scores(v, p, offsetof(blackwell_forward_arguments, p));
    rapt_define_number(v, "DIM_QK", "_d", shape.dim_qk);
    rapt_define_number(v, "DIM_V", "v", shape.dim_v);
    rapt_define_number(v, "K_STAGES", "_k", shape.k_stages);
    rapt_define_number(v, "V_STAGES", "v", shape.v_stages);
    rapt_define_number(v, "STAGED_OUT", "o", shape.staged_out);
    rapt_define_number(v, "POLYNOMIAL", "p", polynomial);
    rapt_define_option(v, "PAGED", "paged", p->page_table != NULL);
    rapt_define_option(v, "MAX_LOGIT", "max", p->max_logit.type);
    rapt_name_word(v, "to", p->out.type != p->q.type);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);
    v->shared_bytes = blackwell_forward_layout_of(shape).total;
    return status;
}

static rapt_status make_maps(const forward_config *c, const rapt_problem *p,
                             blackwell_forward_arguments *a) {
    int heads = 1 << a->pack_shift;
    RAPT_TRY(rapt_map_make(rapt_query_view(p, &p->q, p->dim_qk), heads, BLACKWELL_TILE / heads,
                           &a->q, &a->q_axes));
    if (c->staged_out) {
        RAPT_TRY(rapt_map_make(rapt_query_view(p, &p->out, p->dim_v), heads,
                               BLACKWELL_WARP_ROWS / heads, &a->out, &a->out_axes));
    }
    const rapt_map_boxes cache[] = {
        {rapt_key_view(p, &p->k, p->dim_qk), a->piece_keys, true, &a->k, &a->k_axes},
        {rapt_key_view(p, &p->v, p->dim_v), a->piece_keys, true, &a->v, &a->v_axes},
    };
    return rapt_maps_make(cache, sizeof cache / sizeof *cache);
}

rapt_status rapt_blackwell_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                       void *workspace, void *stream) {
    const forward_config *c = (const forward_config *)choice->config;
    blackwell_forward_arguments a = {.piece_keys = BLACKWELL_TILE, .p = *p};
    a.pack_shift = p->q.stride[RAPT_HEAD_AXIS] ? c->pack_shift : 0;
    a.schedule =
        rapt_query_schedule(p, BLACKWELL_HALVES * BLACKWELL_TILE, a.pack_shift, c->section_bytes);
    if (p->page_table) {
        a.page_size = rapt_divisor_of((int)p->page_size);
        a.piece_keys = p->keys.starts ? 1 : (int)rapt_common_divisor(p->page_size, BLACKWELL_TILE);
    }
    RAPT_TRY(make_maps(c, p, &a));
    int blocks = rapt_min(rapt_usable_processors(choice, p), a.schedule.tickets);
    if (c->counted && a.schedule.tickets > blocks)
        RAPT_TRY(rapt_counter_start(choice, c->counter, &a.schedule, workspace, stream));
    return rapt_gpu_launch(choice->kernels[FORWARD], &(rapt_launch){blocks, 0, true, &a, sizeof a},
                           stream);
}
