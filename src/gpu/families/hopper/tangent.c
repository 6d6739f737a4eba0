/* Chooses and launches the kernel of forward's tangent. Backward's is the portable family's. */
#include "core/tangent.h"
#include "gpu/families/hopper/common.h"
#include "gpu/families/hopper/device/tangent_arguments.h"

#include <string.h>

enum { TANGENT, ZERO_COUNTER };

/* The two outputs of a wider head would not fit a consumer's registers. */
#define WIDEST_HEAD 128

/* Each key brings its tangents into the L2 cache too. */
#define SECTION_BYTES (16 << 20)

typedef struct tangent_config {
    tangent_shape shape;
    bool counted;
    rapt_counter_plan counter;
} tangent_config;

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_90") != 0 || pass != RAPT_FORWARD_TANGENT) return 0;
    return RAPT_EXTENT_FEATURES | RAPT_FEATURE(SOFTCAP) | RAPT_FEATURE(ALIBI) |
           RAPT_FEATURE(SINKS) | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    (void)choice;
    const char *primal = rapt_persistent_misfit(p, RAPT_FORWARD);
    rapt_problem twin = rapt_twin_problem(p);
    if (primal || !rapt_persistent_misfit(&twin, RAPT_FORWARD)) return primal;
    return "t_q, t_k, t_v and t_out need contiguous rows, aligned to 16 bytes, at rising addresses";
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target, (void)pass;
    if (p->dim_qk % 8 || p->dim_v % 8 || p->dim_qk > WIDEST_HEAD || p->dim_v > WIDEST_HEAD)
        return "head dims must be multiples of 8, and at most 128 with tangents";
    if (rapt_padded_blocks(p, false, HOPPER_GROUP_ROWS) * p->heads_q > 1 << 30)
        return "there are too many tiles to number";
    return misfit(NULL, p);
}

static tangent_shape choose_shape(const rapt_choice *choice, const rapt_problem *p,
                                  rapt_settings *settings, rapt_status *status) {
    tangent_shape s = {.dim_qk = rapt_hopper_round(p->dim_qk, 16), .dim_v = (int)p->dim_v};
    bool narrow = s.dim_qk <= 64 && s.dim_v <= 64;
    bool roomy = narrow && !(rapt_features_of(p) & RAPT_HOOK_FEATURES);
    s.consumers = rapt_ranged_setting(settings, "consumers", 2, 2, narrow ? 3 : 2, status);
    s.tile_k = rapt_ranged_setting(settings, "tile_k", roomy && s.consumers == 2 ? 128 : 64, 16,
                                   narrow ? 128 : 96, status);
    s.slots = TANGENT_MOST_SLOTS;
    while (tangent_layout_of(s).total > choice->target.shared_bytes) s.slots--;
    s.slots = rapt_ranged_setting(settings, "stages", s.slots, 2, s.slots, status);
    return s;
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    tangent_config *c = (tangent_config *)choice->config;
    rapt_status status = RAPT_OK;
    tangent_shape s = c->shape = choose_shape(choice, p, settings, &status);
    int turns = rapt_ranged_setting(settings, "turns", 1, 0, 1, &status);
    c->counted = rapt_ranged_setting(settings, "counted", rapt_work_differs(p), 0, 1, &status);
    RAPT_TRY(status);
    RAPT_REQUIRE(s.tile_k % 16 == 0, "kernels sets tile_k=%d, which is not a multiple of 16",
                 s.tile_k);
    if (c->counted) c->counter = rapt_counter_choose(choice, ZERO_COUNTER, "hopper_zero_counter");

    rapt_variant *v = &choice->variants[TANGENT];
    rapt_start_specific(v, "gpu/families/hopper/device/tangent.cu", "hopper_tangent",
                        (s.consumers + 1) * 2 * HOPPER_GROUP_ROWS);
    rapt_define_scores(v, p, offsetof(tangent_arguments, p));
    rapt_define(v, "STAGED_BIAS", false);
    rapt_define_number(v, "DIM_QK", "_d", s.dim_qk);
    rapt_define_number(v, "DIM_V", "v", s.dim_v);
    rapt_define_number(v, "CONSUMERS", "_c", s.consumers);
    rapt_define_number(v, "TILE_K", "k", s.tile_k);
    rapt_define_number(v, "SLOTS", "s", s.slots);
    rapt_define_number(v, "TURNS", "t", turns);
    rapt_name_word(v, "to", p->out.type != p->q.type);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);
    v->shared_bytes = tangent_layout_of(s).total;
    return RAPT_OK;
}

/* Side 0 is the problem's tensors, and side 1 its twin's. */
static rapt_status make_maps(const rapt_problem *p, int tile_k, int side, tangent_arguments *a) {
    const rapt_map_boxes maps[] = {
        {rapt_query_view(p, &p->q, p->dim_qk), HOPPER_GROUP_ROWS, true, &a->q.maps[side],
         &a->q.axes[side]},
        {rapt_key_view(p, &p->k, p->dim_qk), tile_k, true, &a->k.maps[side], &a->k.axes[side]},
        {rapt_key_view(p, &p->v, p->dim_v), tile_k, true, &a->v.maps[side], &a->v.axes[side]},
    };
    return rapt_maps_make(maps, sizeof maps / sizeof *maps);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    const tangent_config *c = (const tangent_config *)choice->config;
    const rapt_problem twin = rapt_twin_problem(p);
    tangent_arguments a = {.p = *p};
    a.schedule = rapt_query_schedule(p, c->shape.consumers * HOPPER_GROUP_ROWS, 0, SECTION_BYTES);
    RAPT_TRY(make_maps(p, c->shape.tile_k, 0, &a));
    RAPT_TRY(make_maps(&twin, c->shape.tile_k, 1, &a));
    int blocks = rapt_min(rapt_usable_processors(choice, p), a.schedule.tickets);
    if (c->counted && a.schedule.tickets > blocks)
        RAPT_TRY(rapt_counter_start(choice, c->counter, &a.schedule, workspace, stream));
    return rapt_gpu_launch(choice->kernels[TANGENT], &(rapt_launch){blocks, 0, true, &a, sizeof a},
                           stream);
}

const rapt_family rapt_hopper_tangents = {.name = "hopper",
                                          .takes = takes,
                                          .refusal = refusal,
                                          .choose = choose,
                                          .misfit = misfit,
                                          .run = run};
