/* The further panels and products that TANGENT gives forward and backward (rules/tangent.h). Each
 * product's operands are loaded once, for it and for its tangent. */
#ifndef RAPT_PORTABLE_TANGENT_H
#define RAPT_PORTABLE_TANGENT_H

#include "gpu/families/portable/device/gradient.h"
#include "rules/tangent.h"

/* As side_of. dO has no tangent, so the queries' `v` is not to be read. */
RAPT_INLINE side tangent_side_of(const rapt_problem *p, const work *w, bool keys, int head) {
    int kv_head = KEY_ROWS ? w->head : head / rapt_group_size(p);
    side made = {keys ? key_source(p, w, &p->t_k, p->dim_qk, kv_head)
                      : query_source(w, &p->t_q, Q_TYPE, p->dim_qk, head),
                 key_source(p, w, &p->t_v, p->dim_v, kv_head)};
    return made;
}

RAPT_INLINE panels moved_to(panels like, int qk, int v) {
    like.qk.base = qk;
    like.v.base = v;
    return like;
}

RAPT_INLINE panels tangent_row_panels(void) {
    return moved_to(row_panels(), shared_map().t_rows_qk, shared_map().t_rows_v);
}

RAPT_INLINE panels tangent_column_panels(int stage) {
    panels made = moved_to(column_panels(stage), shared_map().t_columns_qk + stage,
                           shared_map().t_columns_v + stage);
    if (!D_OUT_TYPE) made.v.width = SLICE_V;
    return made;
}

/* As load_side, for backward. */
RAPT_INLINE void load_tangents(const rapt_problem *p, const work *w, panels to, bool keys, int head,
                               int first_row, int dim) {
    side from = tangent_side_of(p, w, keys, head);
    load_panel(p, to.qk, &from.qk, first_row, dim);
    if (keys && !CHUNK) load_panel(p, to.v, &from.v, first_row, dim);
}

/* Adds a step of a product and of its tangent. The side that has no tangent passes null. */
RAPT_INLINE void multiply_dual_step(rapt_sum *sums, rapt_sum *t_sums, int columns,
                                    const factor *left, const factor *t_left, view right,
                                    const panel *t_right, int step) {
    RAPT_EACH (j, columns) {
        factor b = right_factor(right, j, step);
        RAPT_EACH (i, ROW_BLOCKS) multiply_factors(&sums[i * columns + j], &left[i], &b);
        RAPT_EACH (i, t_left ? ROW_BLOCKS : 0)
            multiply_factors(&t_sums[i * columns + j], &t_left[i], &b);
        if (!t_right) continue;
        view other = {*t_right, right.first, right.across};
        b = right_factor(other, j, step);
        RAPT_EACH (i, ROW_BLOCKS) multiply_factors(&t_sums[i * columns + j], &left[i], &b);
    }
}

/* As add_dots, with the products' tangents too. */
RAPT_INLINE void add_dual_dots(rapt_sum *dots, rapt_sum *t_dots, panel rows, const panel *t_rows,
                               panel columns, const panel *t_columns) {
    RAPT_EACH (step, rows.width / 16) {
        factor a[ROW_BLOCKS], t_a[ROW_BLOCKS];
        RAPT_EACH (i, ROW_BLOCKS) {
            a[i] = left_factor(rows_from(rows, warp_row()), i, step);
            if (t_rows) t_a[i] = left_factor(rows_from(*t_rows, warp_row()), i, step);
        }
        multiply_dual_step(dots, t_dots, COLUMN_BLOCKS, a, t_rows ? t_a : NULL,
                           rows_from(columns, warp_column()), t_columns, step);
    }
}

/* Adds the tangents of q.k, for heads too wide to keep. */
RAPT_INLINE void stream_tangent_dots(const rapt_problem *p, const work *w, step at, rapt_sum *t) {
    side rows = side_of(p, w, KEY_ROWS, at.head), columns = side_of(p, w, !KEY_ROWS, at.head);
    side t_rows = tangent_side_of(p, w, KEY_ROWS, at.head);
    side t_columns = tangent_side_of(p, w, !KEY_ROWS, at.head);
    stream_dots(p, t, &t_rows.qk, w->row, &columns.qk, at.column);
    stream_dots(p, t, &rows.qk, w->row, &t_columns.qk, at.column);
}

/* ---- Forward ---- */

/* Turns a row of the products' tangents into the scores', T, times the weights P in `s`. `t_error`
 * adds up rounded P T less T times rounded P. */
RAPT_INLINE void weigh_tangents(const rapt_problem *p, rapt_sum *t, rapt_sum *s,
                                rapt_sum *derivatives, int y, float *t_sum, float *t_error) {
    RAPT_EACH (x, OWN_COLUMNS) {
        float slope = RAPT_DEFINES_DERIVATIVE ? p->scale * *score(derivatives, y, x) : p->scale;
        float *weight = score(s, y, x), *weighed = score(t, y, x), tangent = *weighed * slope;
        *weighed = tangent * *weight;
        *t_sum += *weighed;
        if (PARTS > 1) continue;
        uint32_t pair = rapt_pack(MATRIX_TYPE, *weight, *weighed);
        *weight = rapt_unpack(MATRIX_TYPE, pair, 0);
        *weighed = rapt_unpack(MATRIX_TYPE, pair, 1);
        *t_error += rapt_fma(-tangent, *weight, *weighed);
    }
}

RAPT_INLINE void add_dual_values(rapt_sum *out, rapt_sum *t_out, const rapt_sum *s,
                                 const rapt_sum *t, panel values) {
    panel t_values = tangent_column_panels(0).v;
    RAPT_EACH (step, COLUMN_BLOCKS) {
        factor a[ROW_BLOCKS], t_a[ROW_BLOCKS];
        RAPT_EACH (i, ROW_BLOCKS) {
            a[i] = sum_as_factor(s[i * COLUMN_BLOCKS + step]);
            t_a[i] = sum_as_factor(t[i * COLUMN_BLOCKS + step]);
        }
        multiply_dual_step(out, t_out, SLICE_V / 16, a, t_a, columns_from(values, 0), &t_values,
                           step);
    }
}

/* ---- Backward ---- */

/* Adds the tangents of both of a tile's products, for heads too wide to keep. */
RAPT_INLINE void stream_tile_tangents(const rapt_problem *p, const work *w, step at, rapt_sum *t,
                                      rapt_sum *t_d) {
    source d_out = side_of(p, w, false, at.head).v, t_v = tangent_side_of(p, w, true, at.head).v;
    stream_tangent_dots(p, w, at, t);
    stream_dots(p, t_d, KEY_ROWS ? &t_v : &d_out, w->row, KEY_ROWS ? &d_out : &t_v, at.column);
}

/* As differentiate, given also the tangents of q.k in `t`, and dO.t_v in `t_d`. It leaves P's
 * tangent in `s`. The gradient's tangent goes to `d`, which multiplies q or k as in plain backward,
 * and the gradient to `t_d`, which multiplies their tangents. */
RAPT_INLINE void differentiate_tangent(const rapt_problem *p, int stage, exponents e, rapt_sum *s,
                                       rapt_sum *t, rapt_sum *d, rapt_sum *t_d,
                                       rapt_sum *derivatives) {
    const rapt_row_terms *terms = staged_terms(stage);
    const rapt_row_terms *t_terms =
        (const rapt_row_terms *)rapt_shared(shared_map().t_terms + stage);
    const bool curved = RAPT_DEFINES_DERIVATIVE;
    RAPT_EACH (x, OWN_COLUMNS) {
        RAPT_EACH (y, OWN_ROWS) {
            rapt_row_terms row = terms[own_query(y, x)], t_row = t_terms[own_query(y, x)];
            rapt_dual surplus = {*score(d, y, x) - row.delta, *score(t_d, y, x) - t_row.delta};
            rapt_tangent_terms made = rapt_tangent_terms_of(
                probability_of(*score(s, y, x), e, row), *score(t, y, x) * p->scale,
                t_row.reference, surplus, curved, curved ? *score(derivatives, y, x) : 1.0f,
                curved ? *score(derivatives + SCORE_BLOCKS, y, x) : 0.0f);
            *score(s, y, x) = made.t_prob;
            *score(d, y, x) = made.d_product.tangent;
            *score(t_d, y, x) = made.d_product.value;
        }
    }
}

#endif
