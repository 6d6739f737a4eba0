/* From a product of a gathered tile to its score. Neighbouring slots have nothing in common, so
 * each score reads its own bias, masks and dropout. */
#ifndef RAPT_PORTABLE_GATHER_SCORES_H
#define RAPT_PORTABLE_GATHER_SCORES_H

#include "gpu/families/portable/device/gather_slots.h"
#include "rules/hook.h"

RAPT_INLINE rapt_scoring scoring_of(const rapt_problem *p, const work *w) {
    rapt_band band = rapt_band_of(p, w->queries, w->keys);
    bool descaled = rapt_is_fp8(KV_TYPE);
    rapt_scoring how = {p,
                        RAPT_DEFINED_STEPS | (LATENT ? RAPT_FEATURE(QV) : 0),
                        descaled ? rapt_score_scale(p, w->batch, w->head) : p->scale,
                        descaled ? rapt_latent_scale(p, w->batch, w->head) : p->scale,
                        w->batch,
                        band.shift,
                        false,
                        band.origin};
    return how;
}

RAPT_INLINE bool is_shown(const rapt_problem *p, const work *w, query_slot q, int column) {
    if (!rapt_interval_has(q.seen, column)) return false;
    if (!MASKED) return true;
    int token = w->queries.start + q.row;
    rapt_band band = rapt_band_of(p, w->queries, w->keys);
    return rapt_masks_keep(p, w->batch, q.head, token, w->keys.start + column) &&
           rapt_draft_keeps(p, rapt_draft_columns(p, band.rows, band.columns), w->batch, token,
                            column) &&
           rapt_function_keeps(p, rapt_point_of(&band, w->batch, q.head, q.row, column));
}

/* Its value is -inf if it is hidden. */
RAPT_INLINE rapt_score score_of(const rapt_scoring *how, const work *w, query_slot q, int column,
                                float product, float latent) {
    const rapt_problem *p = how->problem;
    rapt_score hidden = {-RAPT_INFINITY, 0.0f};
    if (!is_shown(p, w, q, column)) return hidden;
    int64_t at =
        rapt_offset(&p->bias, w->batch, w->queries.start + q.row, q.head, w->keys.start + column);
    rapt_hook_row row = rapt_hook_row_of(how, q.head, q.row, 0);
    return rapt_hook(how, &row, column, 0, product, latent,
                     BIAS_TYPE ? rapt_read(p->bias.data, BIAS_TYPE, at) : 0.0f);
}

RAPT_INLINE bool is_kept(const rapt_problem *p, const work *w, query_slot q, int column) {
    if (!DROPOUT) return true;
    rapt_dropout stream = rapt_dropout_of(p, w->batch, q.head);
    return rapt_dropout_keeps(&stream, w->queries.position + q.row, w->keys.position + column);
}

#endif
