/* Writes P and dS for each tile of a piece that the band meets. pipeline.h and scores.h have the
 * warp roles, shared memory and barriers. The stages bring q and k, 64 dims at a time, and then
 * d_out and v. */
#define SCORES (WIDE_TILE / 2)
#define LONGEST_RUN 1
#include "gpu/families/wide/device/scores.h"

RAPT_INLINE int steps_of(int64_t dim) {
    return rapt_ceil_div((int)dim, WIDE_STEP);
}

RAPT_INLINE void load_pair(const wide_mapped *by_query, const wide_mapped *by_key, int steps,
                           const tile_record *t, rapt_ring *ring) {
    rapt_corner queries = query_corner(by_query, t), keys = key_corner(by_key, t, t->first_column);
    RAPT_NO_UNROLL
    for (int step = 0; step < steps; step++, rapt_ring_advance(ring, STAGES)) {
        if (!claim_stage(*ring)) continue;
        int stage = stage_at(ring->slot), full = FULL + 8 * ring->slot;
        queries.at[0] = keys.at[0] = step * WIDE_STEP;
        rapt_box_load(stage, &by_query->map, queries, full, RAPT_EVICT_LAST);
        rapt_box_load(stage + SECOND_OPERAND, &by_key->map, keys, full, RAPT_EVICT_LAST);
    }
}

RAPT_INLINE void load(const wide_scores_arguments *a) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); tile++) {
        load_pair(&a->q, &a->k, steps_of(a->p.dim_qk), record_of(tile), &ring);
        load_pair(&a->d_out, &a->v, steps_of(a->p.dim_v), record_of(tile), &ring);
    }
}

RAPT_INLINE void keep_plane(const float *x, const wide_mapped *kept, int entry, int warp) {
    reclaim_staging();
    RAPT_EACH (panel, 2) stage_panel(x + panel * SCORES / 2, warp, panel);
    keep(kept, warp, kept_panel{entry, 0}, kept_panel{entry, 1});
}

RAPT_INLINE void take_tile(const wide_scores_arguments *a, const tile_record *t, int warp,
                           rapt_ring *ring) {
    const rapt_problem *p = &a->p;
    const own_rows rows = read_rows(a, t);

    /* 1. Make P. */
    float s[SCORES] = {}, derivatives[SCORES];
    multiply(s, BOTH_ALONG, warp / 4, steps_of(p->dim_qk), ring);
    weigh(s, derivatives, p, t, &rows, t->first_column);
    keep_plane(s, &a->kept, t->entry + WIDE_P, warp);
    derive(s, derivatives);

    /* 2. Make dS. */
    float d_probs[SCORES] = {};
    multiply(d_probs, BOTH_ALONG, warp / 4, steps_of(p->dim_v), ring);
    find_ds(s, d_probs, &rows);
    keep_plane(s, &a->kept, t->entry + WIDE_DS, warp);
}

RAPT_INLINE void consume(const wide_scores_arguments *a, int warp) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); free_record(tile++))
        take_tile(a, record_of(tile), warp, &ring);
}

RAPT_KERNEL(scores, wide_scores_arguments, WIDE_THREADS, 1)
