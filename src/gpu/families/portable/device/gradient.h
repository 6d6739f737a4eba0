/* What the backward kernels share: recomputing a tile's probabilities and its scores' gradient. */
#ifndef RAPT_PORTABLE_GRADIENT_H
#define RAPT_PORTABLE_GRADIENT_H

#include "gpu/families/portable/device/product.h"
#include "gpu/families/portable/device/scores.h"

/* The rows or the columns of a tile: q and dO, or k and v. */
typedef struct side {
    source qk, v;
} side;

typedef struct panels {
    panel qk, v;
} panels;

RAPT_INLINE side side_of(const rapt_problem *p, const work *w, bool keys, int head) {
    side made;
    if (keys) {
        int kv_head = KEY_ROWS ? w->head : head / rapt_group_size(p);
        made.qk = key_source(p, w, &p->k, p->dim_qk, kv_head);
        made.v = key_source(p, w, &p->v, p->dim_v, kv_head);
    } else {
        made.qk = query_source(w, &p->q, Q_TYPE, p->dim_qk, head);
        made.v = query_source(w, &p->d_out, D_OUT_TYPE, p->dim_v, head);
    }
    return made;
}

RAPT_INLINE panels row_panels(void) {
    panels made = {panel_of(shared_map().rows_qk, TILE_ROWS, DIM_QK),
                   panel_of(shared_map().rows_v, TILE_ROWS, DIM_V)};
    return made;
}

RAPT_INLINE panels column_panels(int stage) {
    panels made = {panel_of(shared_map().columns_qk + stage, TILE_COLUMNS, CHUNK ? CHUNK : DIM_QK),
                   panel_of(shared_map().columns_v + stage, TILE_COLUMNS, CHUNK ? SLICE_V : DIM_V)};
    return made;
}

RAPT_INLINE void load_side(const rapt_problem *p, panels to, side from, int first_row, int dim) {
    load_panel(p, to.qk, &from.qk, first_row, dim);
    load_panel(p, to.v, &from.v, first_row, dim);
}

RAPT_INLINE void stage_terms(const rapt_portable_arguments *a, const work *w, step at, int stage) {
    RAPT_EACH (pass, rapt_ceil_div(TILE_QUERIES, THREADS)) {
        int i = pass * THREADS + rapt_thread();
        int query = first_query(w, at) + i;
        if (i >= TILE_QUERIES) continue;
        const rapt_row_terms *from = terms_at(a, w->batch, at.head, w->queries.start + query);
        int to = stage + i * (int)sizeof(rapt_row_terms);
        rapt_copy_async(shared_map().terms + to, from, inside(w->queries, query));
        if (!TANGENT) continue;
        rapt_copy_async(shared_map().t_terms + to, a->t_terms + (from - a->terms),
                        inside(w->queries, query));
    }
}

/* Both of a tile's products, for heads too wide to keep. It ends with a barrier. */
RAPT_INLINE void stream_tile(const rapt_problem *p, const work *w, step at, rapt_sum *s,
                             rapt_sum *d) {
    side rows = side_of(p, w, KEY_ROWS, at.head);
    side columns = side_of(p, w, !KEY_ROWS, at.head);
    stream_dots(p, s, &rows.qk, w->row, &columns.qk, at.column);
    stream_dots(p, d, &rows.v, w->row, &columns.v, at.column);
    rapt_barrier();
}

RAPT_INLINE const rapt_row_terms *staged_terms(int stage) {
    return (const rapt_row_terms *)rapt_shared(shared_map().terms + stage);
}

RAPT_INLINE bool has_huge_row(const rapt_row_terms *terms) {
    bool huge = false;
    RAPT_EACH (pass, rapt_ceil_div(TILE_QUERIES, RAPT_LANES)) {
        float reference = terms[(pass * RAPT_LANES + rapt_lane()) % TILE_QUERIES].reference;
        huge |= rapt_abs(reference) > RAPT_HUGE_SCORE && reference != RAPT_INFINITY;
    }
    return rapt_any(huge);
}

/* Scores on their way to probabilities: exp2 of each times `slope`, plus its row's exponent unless
 * that is `included`. */
typedef struct exponents {
    float slope;
    bool included;
} exponents;

/* All the steps that branch. What follows is straight code, where the compiler can overlap the
 * exponentials with the product dO.v. */
RAPT_INLINE exponents rescore(const rapt_problem *p, const work *w, const sight *seen, step at,
                              int stage, rapt_sum *s, rapt_sum *derivatives) {
    const rapt_row_terms *terms = staged_terms(stage);
    float scale = take_steps(p, STEPS, w, seen, at, stage, p->scale, s, NULL, derivatives);
    hide_scores(p, w, seen, at, stage, s);
    exponents e = {scale * RAPT_LOG2E, PARTS > 1 || has_huge_row(terms)};
    if (!e.included) return e;
    RAPT_EACH (x, OWN_COLUMNS) {
        RAPT_EACH (y, OWN_ROWS) {
            const rapt_row_terms *row = &terms[own_query(y, x)];
            rapt_row_stats stats = {row->reference, row->log_sum};
            *score(s, y, x) =
                rapt_log_probability(rapt_rounded_product(*score(s, y, x), scale), stats);
        }
    }
    e.slope = RAPT_LOG2E;
    return e;
}

RAPT_INLINE float probability_of(float rescored, exponents e, rapt_row_terms row) {
    return rapt_exp2(rapt_fma(rescored, e.slope, e.included ? 0.0f : row.exponent));
}

/* Takes rescore's results, and dO.v in `d`. Leaves in `s` the probabilities that dropout keeps,
 * without its gain, and in `d` the scores' gradient, times `derivatives` unless that is null. */
RAPT_INLINE void differentiate(const rapt_problem *p, const work *w, step at, int stage,
                               exponents e, rapt_sum *s, rapt_sum *d, rapt_sum *derivatives) {
    const rapt_row_terms *terms = staged_terms(stage);
    if (DROPOUT) drop(d, w, at, stage);
    float gain = DROPOUT ? rapt_dropout_gain(p) : 1.0f;
    RAPT_EACH (x, OWN_COLUMNS) {
        RAPT_EACH (y, OWN_ROWS) {
            rapt_row_terms row = terms[own_query(y, x)];
            float prob = probability_of(*score(s, y, x), e, row);
            float gradient = rapt_score_gradient(prob, *score(d, y, x) * gain, row.delta);
            *score(s, y, x) = prob;
            *score(d, y, x) = RAPT_DEFINES_DERIVATIVE && derivatives
                                  ? rapt_chained(gradient, prob, *score(derivatives, y, x))
                                  : gradient;
        }
    }
    if (DROPOUT && KEY_ROWS) drop(s, w, at, stage);
}

#define NOTHING_STAGED ((int64_t)1 << 62) /* beyond any tensor */

/* Loads one tile by itself, and leaves its scores' gradient in `d`. Unless it is null, `given` gets
 * what score_mod was given. `staged` is the offset of the bias in shared memory, which is loaded
 * again only if it differs. */
RAPT_INLINE void find_score_gradients(const rapt_portable_arguments *a, const work *w,
                                      const sight *seen, step at, int64_t *staged, rapt_sum *given,
                                      rapt_sum *d) {
    const rapt_problem *p = &a->problem;
    rapt_sum s[SCORE_BLOCKS];
    clear_sums(s, SCORE_BLOCKS);
    clear_sums(d, SCORE_BLOCKS);
    if (CHUNK) {
        stream_tile(p, w, at, s, d);
    } else {
        rapt_barrier();
        load_side(p, row_panels(), side_of(p, w, false, at.head), w->row, 0);
        load_side(p, column_panels(0), side_of(p, w, true, at.head), at.column, 0);
    }
    int64_t offset = rapt_offset(&p->bias, w->batch, w->queries.start + w->row, at.head,
                                 w->keys.start + at.column);
    if (offset != *staged) stage_bias(p, w, at, 0);
    /* A tile that a sequence's end cuts short serves no other. */
    bool whole = w->row >= 0 && w->row + TILE_ROWS <= w->queries.length && at.column >= 0 &&
                 at.column + TILE_COLUMNS <= w->keys.length;
    *staged = whole ? offset : NOTHING_STAGED;
    stage_intervals(w, seen);
    stage_terms(a, w, at, 0);
    stage_filters(p, w, at, 0);
    await_loads();
    if (!CHUNK) add_dots(s, row_panels().qk, NULL, column_panels(0).qk);
    if (given) {
        RAPT_EACH (i, SCORE_BLOCKS) given[i] = s[i];
        take_steps(p, STEPS & ~RAPT_FEATURE(SCORE_MOD), w, seen, at, 0, p->scale, given, NULL,
                   NULL);
    }
    exponents e = rescore(p, w, seen, at, 0, s, NULL);
    if (!CHUNK) add_dots(d, row_panels().v, NULL, column_panels(0).v);
    differentiate(p, w, at, 0, e, s, d, NULL);
}

#endif
