/* Chooses and launches the latent forward kernel. */
#include "gpu/families/latent/common.h"
#include "gpu/side/parts.h"

enum { FORWARD, JOIN };

#define JOIN_THREADS 512
#define MOST_TEAM_SIZE 4

typedef struct forward_config {
    rapt_latent_config common;
    rapt_parts_plan parts;
    bool boxes;
} forward_config;

/* Whether no step's keys can span two pages. */
static bool takes_boxes(const rapt_problem *p) {
    if (p->key_indices.type || rapt_is_fp8_rows(p->k.type)) return false;
    return !p->page_table || (p->page_size % LATENT_ROWS == 0 && !p->keys.starts);
}

/* The rows of a typical sequence that see the same keys. */
static int64_t sharing_rows(const rapt_problem *p) {
    int64_t tokens = p->queries.offsets ? p->len_q / p->batch : p->len_q;
    return p->heads_q * (p->key_indices.type || !tokens ? 1 : tokens);
}

rapt_status rapt_latent_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                       rapt_choice *choice) {
    forward_config *c = (forward_config *)choice->config;
    rapt_status status = RAPT_OK;
    bool widens = rapt_is_fp8_rows(p->k.type);
    c->boxes = rapt_ranged_setting(settings, "boxes", takes_boxes(p), 0, takes_boxes(p), &status);

    rapt_variant *v = &choice->variants[FORWARD];
    rapt_latent_variant(v, "gpu/families/latent/device/forward.cu", "latent_forward", 4, p,
                        c->boxes);
    rapt_define_option(v, "MAX_LOGIT", "max", p->max_logit.type);
    v->shared_bytes = latent_layout_of(latent_forward_shape(rapt_latent_panels(p), widens)).total;

    rapt_join_variant(&choice->variants[JOIN], "latent_join", JOIN_THREADS);
    int64_t rows = p->heads_q * (p->key_indices.type ? 1 : p->len_q);
    c->parts =
        rapt_parts_reserve(choice, (size_t)choice->target.processors * rapt_slots_per_block(0),
                           rows < LATENT_ROWS ? (int)rows : LATENT_ROWS, LATENT_DIM);
    return status;
}

/* A team reads its keys from memory once, so it is as large as leaves none of its blocks idle. */
static int team_size_for(const rapt_problem *p, int processors) {
    int64_t tiles = (sharing_rows(p) + LATENT_ROWS - 1) / LATENT_ROWS;
    int size = MOST_TEAM_SIZE;
    while ((tiles < 8 * size && tiles % size) || 32 * (processors % size) > processors) size--;
    return size;
}

static rapt_status encode_maps(const rapt_problem *p, latent_forward_arguments *a) {
    rapt_tensor rotary = p->k;
    rotary.data = (void *)a->in.keys.rotary.base;
    const rapt_map_boxes maps[] = {
        {rapt_key_view(p, &p->v, LATENT_DIM), LATENT_ROWS, true, &a->latent_map, &a->latent_axes},
        {rapt_key_view(p, &rotary, LATENT_ROTARY_DIM), LATENT_ROWS,
         rapt_latent_panels(p) > LATENT_PANELS, &a->rotary_map, &a->rotary_axes}};
    return rapt_maps_make(maps, sizeof maps / sizeof *maps);
}

rapt_status rapt_latent_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                    void *workspace, void *stream) {
    const forward_config *c = (const forward_config *)choice->config;
    int processors = rapt_usable_processors(choice, p);
    int team_size = team_size_for(p, processors);
    latent_forward_arguments a = {.in = rapt_latent_inputs(p),
                                  .slots = rapt_parts_in(&c->parts, workspace),
                                  .team_size = rapt_divisor_of(team_size),
                                  .teams = processors / team_size};
    if (c->boxes) RAPT_TRY(encode_maps(p, &a));
    rapt_launch launch = {(int64_t)a.teams * team_size, 0, true, &a, sizeof a};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[FORWARD], &launch, stream));
    rapt_join_arguments join = {*p, a.slots, a.in.heads, team_size, 0, 0};
    return rapt_join_launch(choice->kernels[JOIN], &join, launch.blocks, stream);
}
