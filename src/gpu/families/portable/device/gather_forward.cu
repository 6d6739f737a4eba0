/* Forward over gathered keys. A block owns TILE_ROWS heads of one query, and walks its list.
 *
 * Warps form a grid over the tile of scores. Those in one row of the grid share out the dims of the
 * output, so they trade their rows' maxima and then P through shared memory (gather_shape.h). A
 * step has four barriers: its keys have arrived; the maxima are out; P is out; the keys are free.
 * The next step's slots are found while this one's keys are on their way. */
#include "gpu/families/portable/device/gather_panels.h"
#include "gpu/families/portable/device/gather_scores.h"
#include "rules/descale.h"

typedef struct row_state {
    float reference;
    float sum, peak; /* over this lane's columns */
} row_state;

/* What a warp of a row has to tell the others, who read it after a barrier. */
RAPT_INLINE float *told(int warp, int y) {
    return (float *)rapt_shared(gather_map().exchange) + warp * TILE_ROWS + own_row(y);
}

RAPT_INLINE void tell(int y, float value) {
    if (rapt_lane_column() == 0) *told(rapt_warp() % COLUMN_WARPS, y) = value;
}

RAPT_INLINE float descale_of(const rapt_tensor *t, const work *w, slots tile, int x) {
    return TOKEN_DESCALES ? rapt_token_descale(t, tile.keys[own_column(x)].place, w->head) : 1.0f;
}

/* Turns products into scores, and tells each row's largest. */
RAPT_INLINE void find_scores(const rapt_scoring *how, const work *w, slots tile, row_state *rows,
                             rapt_sum *s, rapt_sum *latent) {
    const rapt_problem *p = how->problem;
    RAPT_EACH (y, OWN_ROWS) {
        query_slot q = tile.queries[own_row(y)];
        float top = -RAPT_INFINITY;
        RAPT_EACH (x, OWN_COLUMNS) {
            float v_descale = descale_of(&p->v_token_descale, w, tile, x);
            float product = *score(s, y, x) * descale_of(&p->k_token_descale, w, tile, x);
            float made = score_of(how, w, q, tile.keys[own_column(x)].column, product,
                                  LATENT ? *score(latent, y, x) * v_descale : 0.0f)
                             .value;
            *score(s, y, x) = made;
            if (MAX_LOGIT) rows[y].peak = rapt_maximum(rows[y].peak, made);
            top = rapt_maximum(top, TOKEN_DESCALES ? made + rapt_descale_lift(v_descale) : made);
        }
        tell(y, rapt_row_max(top));
    }
}

/* Follows the maxima, and turns scores into the weights of the values. */
RAPT_INLINE void find_weights(const rapt_problem *p, const work *w, slots tile, row_state *rows,
                              rapt_sum *s, rapt_sum *out) {
    RAPT_EACH (y, OWN_ROWS) {
        float top = rows[y].reference;
        RAPT_EACH (warp, COLUMN_WARPS) top = rapt_maximum(top, *told(warp, y));
        if (top != rows[y].reference) {
            float shrink = rapt_exp(rows[y].reference - top);
            rows[y].reference = top;
            rows[y].sum = rapt_rounded_product(rows[y].sum, shrink);
            RAPT_EACH (block, OWN_BLOCKS(true)) {
                RAPT_EACH (c, RAPT_LANE_COLUMNS)
                    out[sum_index(true, y / RAPT_LANE_ROWS, block)].at[y % RAPT_LANE_ROWS][c] *=
                        shrink;
            }
        }
        RAPT_EACH (x, OWN_COLUMNS) {
            float weight = rapt_exp(*score(s, y, x) - (top == -RAPT_INFINITY ? 0.0f : top));
            rows[y].sum += weight;
            bool kept = is_kept(p, w, tile.queries[own_row(y)], tile.keys[own_column(x)].column);
            *score(s, y, x) = kept ? weight * descale_of(&p->v_token_descale, w, tile, x) : 0.0f;
        }
    }
}

RAPT_INLINE void write_results(const rapt_portable_arguments *a, work w, const row_state *rows,
                               const rapt_sum *out) {
    const rapt_problem *p = &a->problem;
    int token = w.queries.start + w.row, split = w.part / head_tiles(p);
    RAPT_EACH (y, OWN_ROWS) tell(y, rapt_row_total(rows[y].sum));
    rapt_barrier();
    RAPT_EACH (y, OWN_ROWS) {
        float sum = 0.0f, peak = MAX_LOGIT ? rapt_row_max(rows[y].peak) : 0.0f;
        RAPT_EACH (warp, COLUMN_WARPS) sum += *told(warp, y);
        query_slot q = slots_at(0).queries[own_row(y)];
        if (q.row < 0) continue;
        w.head = q.head;
        if (MAX_LOGIT && rapt_lane_column() == 0)
            rapt_atomic_max((float *)p->max_logit.data +
                                rapt_row_offset(&p->max_logit, w.batch, 0, q.head),
                            peak);
        int head = SPLIT ? q.head * a->splits + split : q.head;
        rapt_row_result result = finish_output(head_terms_of(p, &w), rows[y].reference, sum);
        if (own_column(0) == 0 && SPLIT) {
            float *pair =
                (float *)a->part_stats.data + rapt_row_offset(&a->part_stats, w.batch, token, head);
            pair[0] = rows[y].reference;
            pair[1] = sum;
        } else if (own_column(0) == 0) {
            rapt_save_row(p, w.batch, token, head, result.stats);
        }
        const rapt_tensor *to = SPLIT ? &a->parts : &p->out;
        write_own_row(to, rapt_row_offset(to, w.batch, token, head), (int)p->dim_v, true, out, y,
                      SPLIT ? 1.0f : result.gain);
    }
}

RAPT_INLINE void forward(const rapt_gather_arguments *given) {
    const rapt_portable_arguments *a = &given->common;
    const rapt_problem *p = &a->problem;
    work w = find_work_among(a, false, (int)p->heads_kv, 1, a->slices);
    if (w.idle) return;
    list_walk walk = start_list(p, &w, SPLIT ? a->splits : 1);
    bool more = follow_list(p, &w, &walk, 0);
    rapt_barrier();
    if (more) gather_side(p, &w, slots_at(0), false);

    rapt_scoring how = scoring_of(p, &w);
    panel weights = panel_of(gather_map().probs, TILE_ROWS, TILE_COLUMNS);
    row_state rows[OWN_ROWS];
    RAPT_EACH (y, OWN_ROWS) {
        rows[y].reference = rows[y].peak = -RAPT_INFINITY;
        rows[y].sum = 0.0f;
    }
    rapt_sum out[ROW_BLOCKS * OWN_BLOCKS(true)];
    clear_sums(out, ROW_BLOCKS * OWN_BLOCKS(true));
    for (int table = 0; more; table = next_table(table)) {
        slots tile = slots_at(table);
        gather_side(p, &w, tile, true);
        more = follow_list(p, &w, &walk, next_table(table));
        await_loads();
        rapt_sum s[SCORE_BLOCKS], latent[SCORE_BLOCKS];
        gathered_dots(p, &w, tile, false, s);
        if (LATENT) gathered_dots(p, &w, tile, true, latent);
        find_scores(&how, &w, tile, rows, s, latent);
        rapt_barrier();
        find_weights(p, &w, tile, rows, s, out);
        share_scores(weights, s);
        rapt_barrier();
        add_weighted(p, &w, tile, true, weights, out);
        rapt_barrier();
    }
    write_results(a, w, rows, out);
}

RAPT_KERNEL(forward, rapt_gather_arguments, THREADS, OCCUPANCY)
