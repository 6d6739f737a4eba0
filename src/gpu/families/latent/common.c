#include "gpu/families/latent/common.h"

int rapt_latent_panels(const rapt_problem *p) {
    return (int)(p->dim_qk + (p->qv.type ? p->dim_v : 0)) / 64;
}

void rapt_latent_variant(rapt_variant *v, const char *source, const char *name, int warpgroups,
                         const rapt_problem *p, bool boxes) {
    rapt_start_specific(v, source, name, 128 * warpgroups);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_option(v, "PAGED", "paged", p->page_table != NULL);
    rapt_define_option(v, "LISTS", "lists", p->key_indices.type);
    rapt_define_option(v, "SPLIT", "qv", p->qv.type);
    rapt_define_option(v, "BOXES", "boxes", boxes);
    rapt_define_type(v, "CACHE_TYPE", "kv", p->k.type, p->q.type);
    rapt_define_number(v, "PANELS", "_p", rapt_latent_panels(p));
}

static latent_source source_of(const rapt_tensor *t, int first, int outer_axis) {
    return (latent_source){(const char *)t->data + 2 * (size_t)first, 2 * t->stride[outer_axis],
                           2 * t->stride[outer_axis + 1]};
}

latent_rows rapt_latent_rows(const rapt_tensor *latent, const rapt_tensor *rotary, int first) {
    return (latent_rows){source_of(latent, 0, RAPT_TOKEN_AXIS),
                         source_of(rotary, first, RAPT_TOKEN_AXIS),
                         2 * latent->stride[RAPT_BATCH_AXIS], 2 * rotary->stride[RAPT_BATCH_AXIS]};
}

/* With qv, q and k are the rotary columns alone. */
latent_inputs rapt_latent_inputs(const rapt_problem *p) {
    int rotary = p->qv.type ? 0 : LATENT_DIM;
    return (latent_inputs){
        .p = *p,
        .queries = rapt_latent_rows(p->qv.type ? &p->qv : &p->q, &p->q, rotary),
        .keys = {.latent = source_of(&p->v, 0, RAPT_BATCH_AXIS),
                 .rotary = source_of(&p->k, rotary, RAPT_BATCH_AXIS)},
        .heads = rapt_divisor_of((int)p->heads_q),
        .page_size = rapt_divisor_of(p->page_table ? (int)p->page_size : 1),
    };
}
