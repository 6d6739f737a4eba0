/* Forward. A block owns TILE_ROWS queries of one head and SLICE_V dims of their output, and each
 * warp 16 x ROW_BLOCKS of those rows. Every thread loads.
 *
 * Shared memory (shape.h) holds Q, one tile of K, one of V, and that tile's bias, mask and dropout
 * cells. A step has two barriers. After the first, K has arrived and V is free: V and the rest load
 * while Q K^T runs. After the second, they have arrived and K is free: the next K loads while the
 * softmax and P V run.
 *
 * A row's arithmetic depends on nothing but its own scores, in key tiles that count from the start
 * of its sequence, so every call is batch-invariant. Splits take those tiles in turn.
 *
 * With TANGENT each panel has its tangent too, and t_out's sums follow out's in one array. With
 * FP8_TYPE, fp8.h takes the loads and both products. */
#include "gpu/families/portable/device/fp8.h"
#include "gpu/families/portable/device/store.h"
#include "gpu/families/portable/device/tangent.h"
#include "rules/descale.h"

#define SLICES (DIM_V / SLICE_V)
#define OUT_BLOCKS (SLICE_V / 16)
#define OUT_SUMS (ROW_BLOCKS * OUT_BLOCKS)

/* A row keeps its reference until a score passes it by this much, so few steps rescale. In fp16 a
 * weight over 1, times a score's tangent, could overflow where the tangent alone does not. */
#define SLACK (PARTS > 1 || (TANGENT && Q_TYPE == RAPT_F16) ? 0.0f : 5.5f)

typedef struct row_state {
    float reference;
    float sum, t_sum, t_error, peak; /* over this lane's columns */
    lift lifted;                     /* with FP8_TYPE */
} row_state;

RAPT_INLINE bool is_huge(float reference) {
    return rapt_abs(reference) > RAPT_HUGE_SCORE && reference != -RAPT_INFINITY;
}

/* Raises the references that have fallen behind. Returns whether the warp has a huge one. */
RAPT_INLINE bool follow_maximum(row_state *rows, rapt_sum *out, rapt_sum *s, float scale,
                                const float *v_descales, bool huge) {
    float top[OWN_ROWS];
    bool rises = false;
    RAPT_EACH (y, OWN_ROWS) {
        top[y] = *score(s, y, 0);
        RAPT_EACH (x, OWN_COLUMNS - 1) top[y] = rapt_maximum(top[y], *score(s, y, x + 1));
        top[y] = rapt_rounded_product(top[y], scale);
        if (MAX_LOGIT) rows[y].peak = rapt_maximum(rows[y].peak, top[y]);
        if (TOKEN_DESCALES) top[y] = -RAPT_INFINITY;
        RAPT_EACH (x, TOKEN_DESCALES ? OWN_COLUMNS : 0) {
            float lifted = rapt_fma(*score(s, y, x), scale, rapt_descale_lift(v_descales[x]));
            top[y] = rapt_maximum(top[y], lifted);
        }
        rises |= top[y] > rows[y].reference + SLACK;
    }
    if (!rapt_any(rises)) return huge;
    RAPT_EACH (y, OWN_ROWS) {
        float highest = rapt_row_max(top[y]);
        float shrink = 1.0f;
        if (highest > rows[y].reference + SLACK) {
            shrink = rapt_exp(rows[y].reference - highest);
            rows[y].reference = highest;
        }
        rows[y].sum = rapt_rounded_product(rows[y].sum, shrink);
        scale_row(out, OUT_BLOCKS, y, shrink);
        if (TANGENT) rows[y].t_sum *= shrink;
        if (TANGENT) rows[y].t_error *= shrink;
        if (TANGENT) scale_row(out + OUT_SUMS, OUT_BLOCKS, y, shrink);
        huge |= is_huge(rows[y].reference);
    }
    return rapt_any(huge);
}

/* Turns scores, which still lack `scale`, into exp(score - reference), and adds them up. */
RAPT_INLINE void exponentiate(row_state *rows, rapt_sum *s, float scale, bool huge) {
    float slope[OWN_ROWS];
    float offset[OWN_ROWS];
    RAPT_EACH (y, OWN_ROWS) {
        slope[y] = scale * RAPT_LOG2E;
        offset[y] = rows[y].reference == -RAPT_INFINITY ? 0.0f : -RAPT_LOG2E * rows[y].reference;
    }
    if (PARTS > 1 || huge) {
        RAPT_EACH (y, OWN_ROWS) {
            bool exact =
                PARTS > 1 ? rows[y].reference != -RAPT_INFINITY : is_huge(rows[y].reference);
            float times = exact ? scale : 1.0f;
            float less = exact ? rows[y].reference : 0.0f;
            RAPT_EACH (x, OWN_COLUMNS)
                *score(s, y, x) = rapt_rounded_product(*score(s, y, x), times) - less;
            slope[y] = exact ? RAPT_LOG2E : slope[y];
            offset[y] = exact ? 0.0f : offset[y];
        }
    }
    RAPT_EACH (x, OWN_COLUMNS) {
        RAPT_EACH (y, OWN_ROWS) {
            *score(s, y, x) = rapt_exp2(rapt_fma(*score(s, y, x), slope[y], offset[y]));
            rows[y].sum += *score(s, y, x);
        }
    }
}

RAPT_INLINE void multiply_latent(const rapt_problem *p, const work *w, const source *v, step at,
                                 rapt_sum *latent) {
    source qv = query_source(w, &p->qv, Q_TYPE, p->dim_v, w->head);
    clear_sums(latent, SCORE_BLOCKS);
    stream_dots(p, latent, &qv, w->row, v, at.column);
}

/* Applies each key's factors to the products, and returns V's for the weights. */
RAPT_INLINE void descale_products(const rapt_problem *p, const source *k, int kv_head, step at,
                                  rapt_sum *s, rapt_sum *latent, float *v_descales) {
    RAPT_EACH (x, OWN_COLUMNS) {
        int column = at.column + own_column(x);
        rapt_place place = {-1, 0};
        if (has_row(k, column)) place = rapt_key_place(p, k->entry, k->span.start + column);
        float k_descale = rapt_token_descale(&p->k_token_descale, place, kv_head);
        v_descales[x] = rapt_token_descale(&p->v_token_descale, place, kv_head);
        RAPT_EACH (y, OWN_ROWS) {
            *score(s, y, x) = rapt_rounded_product(*score(s, y, x), k_descale);
            if (LATENT) *score(latent, y, x) *= v_descales[x];
        }
    }
}

RAPT_INLINE void report_peak(const rapt_problem *p, const work *w, const row_state *rows) {
    float peak = -RAPT_INFINITY;
    RAPT_EACH (y, OWN_ROWS) {
        if (w->row + own_row(y) < w->queries.length) peak = rapt_maximum(peak, rows[y].peak);
    }
    peak = rapt_lanes_max(peak, RAPT_LANES);
    int64_t at = rapt_row_offset(&p->max_logit, w->batch, 0, w->head);
    if (rapt_lane() == 0) rapt_atomic_max((float *)p->max_logit.data + at, peak);
}

/* Finishes a row of t_out from the finished row of out, and returns its t_lse. */
RAPT_INLINE float finish_tangent(rapt_sum *out, int y, const row_state *row, float gain) {
    float t_lse = rapt_row_total(row->t_sum) * gain;
    float mean = rapt_fma(rapt_row_total(row->t_error), gain, t_lse);
    RAPT_EACH (x, OUT_BLOCKS * RAPT_LANE_COLUMNS) {
        float *t_out = own(out + OUT_SUMS, OUT_BLOCKS, y, x);
        *t_out = rapt_fma(-mean, *own(out, OUT_BLOCKS, y, x), *t_out * gain);
    }
    return t_lse;
}

RAPT_INLINE void write_results(const rapt_portable_arguments *a, const work *w,
                               const row_state *rows, rapt_sum *out) {
    const rapt_problem *p = &a->problem;
    int dim = w->part % SLICES * SLICE_V;
    int head = SPLIT ? w->head * a->splits + w->part / SLICES : w->head;
    head_terms terms = head_terms_of(p, w);
    RAPT_EACH (y, OWN_ROWS) {
        float sum = rapt_row_total(rows[y].sum);
        int row = w->row + own_row(y);
        int token = w->queries.start + row;
        bool saves = dim == 0 && rapt_lane_column() == 0 && row < w->queries.length;
        if (!SPLIT) {
            rapt_row_result result = finish_output(terms, rows[y].reference, sum);
            scale_row(out, OUT_BLOCKS, y, result.gain);
            if (TANGENT) {
                float t_lse = finish_tangent(out, y, &rows[y], result.gain);
                if (saves) rapt_save_t_lse(p, w->batch, token, head, t_lse);
            }
            if (saves) rapt_save_row(p, w->batch, token, head, result.stats);
        } else if (saves) {
            float *pair = (float *)a->part_stats.data +
                          rapt_row_offset(&a->part_stats, w->batch, token, head);
            pair[0] = rows[y].reference;
            pair[1] = sum;
        }
    }
    store_sums(destination_of(SPLIT ? &a->parts : &p->out, w, head, p->dim_v, dim), out,
               OUT_BLOCKS);
    if (TANGENT)
        store_sums(destination_of(&p->t_out, w, head, p->dim_v, dim), out + OUT_SUMS, OUT_BLOCKS);
}

RAPT_INLINE void load_keys(const rapt_problem *p, panel to, const source *k, const source *t_k,
                           int column) {
    load_input(p, to, k, column, 0, KEYS);
    if (TANGENT) load_panel(p, tangent_column_panels(0).qk, t_k, column, 0);
}

RAPT_INLINE void forward(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    int splits = SPLIT ? a->splits : 1;
    work w = find_work(a, false, TILE_ROWS, SLICES * splits);
    if (w.idle) return;
    int dim = w.part % SLICES * SLICE_V;
    int split = w.part / SLICES;

    int kv_head = rapt_uniform(w.head / rapt_group_size(p));
    source q = query_source(&w, &p->q, Q_TYPE, p->dim_qk, w.head);
    source k = key_source(p, &w, &p->k, p->dim_qk, kv_head);
    source v = key_source(p, &w, &p->v, p->dim_v, kv_head);
    rapt_portable_map map = shared_map();
    panel q_panel = input_panel(map.rows_qk, TILE_ROWS, DIM_QK, QUERIES);
    panel k_panel = input_panel(map.columns_qk, TILE_COLUMNS, DIM_QK, KEYS);
    panel v_panel = input_panel(map.columns_v, TILE_COLUMNS, SLICE_V, VALUES);
    if (!CHUNK) load_input(p, q_panel, &q, w.row, 0, QUERIES);
    side t_keys = {k, v};
    if (TANGENT) t_keys = tangent_side_of(p, &w, true, w.head);
    panels t_rows = tangent_row_panels(), t_columns = tangent_column_panels(0);
    if (TANGENT && !CHUNK) load_tangents(p, &w, t_rows, false, w.head, w.row, 0);

    sight seen = sight_of(p, &w);
    int stride = splits * TILE_COLUMNS;
    step at = {w.head, seen.any.begin / stride * stride + split * TILE_COLUMNS, false};
    if (SPLIT && at.column + TILE_COLUMNS <= seen.any.begin) at.column += stride;
    at = skip_hidden(a, &w, at, stride, seen.any.end);
    if (!CHUNK && at.column < seen.any.end) load_keys(p, k_panel, &k, &t_keys.qk, at.column);

    stage_intervals(&w, &seen);
    const coordinates *parked = park(&w, &seen);
    float scale = rapt_is_fp8(KV_TYPE) ? rapt_score_scale(p, w.batch, kv_head) : p->scale;
    if (FP8_TYPE) scale *= FP8_FACTOR * FP8_FACTOR;
    bool huge = false;
    row_state rows[OWN_ROWS];
    RAPT_EACH (y, OWN_ROWS) {
        rows[y].reference = rows[y].peak = -RAPT_INFINITY;
        rows[y].sum = rows[y].t_sum = rows[y].t_error = 0.0f;
        rows[y].lifted.factor = TOP_WEIGHT;
        rows[y].lifted.reference = -RAPT_INFINITY;
    }
    rapt_sum out[(1 + TANGENT) * OUT_SUMS];
    clear_sums(out, (1 + TANGENT) * OUT_SUMS);
    factor held[HELD(DIM_QK)];
    if (HOLD) {
        await_loads();
        hold_rows(held, q_panel);
    }

    while (at.column < seen.any.end) {
        rapt_sum s[SCORE_BLOCKS], latent[SCORE_BLOCKS], t[SCORE_BLOCKS],
            derivatives[2 * SCORE_BLOCKS];
        clear_sums(s, SCORE_BLOCKS);
        if (TANGENT) clear_sums(t, SCORE_BLOCKS);
        if (CHUNK) {
            stream_dots(p, s, &q, w.row, &k, at.column);
            if (LATENT) multiply_latent(p, &w, &v, at, latent);
            if (TANGENT) stream_tangent_dots(p, &w, at, t);
        } else {
            await_loads();
        }
        load_input(p, v_panel, &v, at.column, dim, VALUES);
        if (TANGENT) load_panel(p, t_columns.v, &t_keys.v, at.column, dim);
        stage_bias(p, &w, at, 0);
        stage_filters(p, &w, at, 0);
        step next = {w.head, at.column + stride, false};
        next = skip_hidden(a, &w, next, stride, seen.any.end);
        if (FP8_TYPE) add_fp8_dots(s, q_panel, k_panel);
        if (!CHUNK && !TANGENT && !FP8_TYPE) add_dots(s, q_panel, held, k_panel);
        if (!CHUNK && TANGENT) add_dual_dots(s, t, q_panel, &t_rows.qk, k_panel, &t_columns.qk);

        await_loads();
        if (!CHUNK && next.column < seen.any.end)
            load_keys(p, k_panel, &k, &t_keys.qk, next.column);
        float v_descales[OWN_COLUMNS];
        if (TOKEN_DESCALES) descale_products(p, &k, kv_head, at, s, latent, v_descales);
        float unapplied = take_steps(p, STEPS, &w, &parked->seen, at, 0, scale, s, latent,
                                     TANGENT ? derivatives : NULL);
        hide_scores(p, &w, &parked->seen, at, 0, s);
        huge = follow_maximum(rows, out, s, unapplied, v_descales, huge);
        exponentiate(rows, s, unapplied, huge);
        RAPT_EACH (x, TOKEN_DESCALES ? OWN_COLUMNS : 0) {
            RAPT_EACH (y, OWN_ROWS) *score(s, y, x) *= v_descales[x];
        }
        if (DROPOUT) drop(s, &w, at, 0);
        if (TANGENT) {
            RAPT_EACH (y, OWN_ROWS)
                weigh_tangents(p, t, s, derivatives, y, &rows[y].t_sum, &rows[y].t_error);
            add_dual_values(out, out + OUT_SUMS, s, t, v_panel);
        } else if (FP8_TYPE) {
            RAPT_EACH (y, OWN_ROWS) lift_row(&rows[y].lifted, rows[y].reference, out, s, y);
            add_fp8_values(out, s, v_panel);
        } else {
            multiply_scores(out, OUT_BLOCKS, s, columns_from(v_panel, 0));
        }
        at = next;
    }

    await_loads();
    RAPT_EACH (y, FP8_TYPE ? OWN_ROWS : 0)
        scale_row(out, OUT_BLOCKS, y, rapt_divide(FP8_FACTOR, rows[y].lifted.factor));
    if (MAX_LOGIT) report_peak(p, &parked->w, rows);
    write_results(a, &parked->w, rows, out);
}

RAPT_KERNEL(forward, rapt_portable_arguments, THREADS, OCCUPANCY)
