/* Backward over lists of keys. Without KEY_ROWS a block owns TILE_ROWS heads of one query, walks
 * its list and makes dQ. With it, a block owns TILE_ROWS neighbouring keys, searches a share of the
 * lists for the queries that have them, and makes dK and dV. Either way, FUSED also adds the
 * columns' gradients up by atomics.
 *
 * Warps form a grid over the tile of scores, and trade P and dS through shared memory
 * (gather_shape.h). A step has three barriers: its columns have arrived; P and dS are out; the
 * columns are free. The next columns load while the last ones' gradients are added up. */
#include "gpu/families/portable/device/gather_panels.h"
#include "gpu/families/portable/device/gather_scores.h"
#include "gpu/families/portable/device/gather_sums.h"

RAPT_INLINE void stage_terms(const rapt_portable_arguments *a, const work *w, slots tile) {
    for (int i = rapt_thread(); i < TILE_QUERIES; i += THREADS) {
        query_slot q = tile.queries[i];
        rapt_copy_async(gather_map().terms + i * (int)sizeof(rapt_row_terms),
                        terms_at(a, w->batch, q.head, w->queries.start + q.row), q.row >= 0);
    }
}

RAPT_INLINE void load_side(const rapt_portable_arguments *a, const work *w, slots tile,
                           bool columns) {
    gather_side(&a->problem, w, tile, columns);
    if (columns == (KEY_ROWS != 0)) stage_terms(a, w, tile);
}

/* Takes q.k in `s` and dO.v in `d`. Leaves in them the probabilities that dropout keeps, without
 * its gain, and the products' gradient, without the scale. */
RAPT_INLINE void differentiate(const rapt_scoring *how, const work *w, slots tile, rapt_sum *s,
                               rapt_sum *d) {
    const rapt_row_terms *terms = (const rapt_row_terms *)rapt_shared(gather_map().terms);
    float gain = DROPOUT ? rapt_dropout_gain(how->problem) : 1.0f;
    RAPT_EACH (x, OWN_COLUMNS) {
        RAPT_EACH (y, OWN_ROWS) {
            query_slot q = tile.queries[own_query(y, x)];
            rapt_row_terms row = terms[own_query(y, x)];
            int column = tile.keys[own_key(y, x)].column;
            rapt_score made = score_of(how, w, q, column, *score(s, y, x), 0.0f);
            rapt_row_stats stats = {row.reference, row.log_sum};
            float prob = rapt_probability(made.value, stats);
            bool shown = made.value != -RAPT_INFINITY, kept = is_kept(how->problem, w, q, column);
            float gradient =
                rapt_score_gradient(prob, kept ? *score(d, y, x) * gain : 0.0f, row.delta);
            if (RAPT_DEFINES_DERIVATIVE) gradient = rapt_chained(gradient, prob, made.derivative);
            *score(s, y, x) = shown && kept ? prob : 0.0f;
            *score(d, y, x) = shown ? gradient : 0.0f;
        }
    }
}

/* The sums of the gradient of an operand's row; null if the slot is empty or none are wanted. */
RAPT_INLINE float *sums_of(const rapt_gather_arguments *a, const work *w, slots tile, operand o,
                           bool second, int slot) {
    const rapt_problem *p = &a->common.problem;
    float *sums = !o.keys ? a->d_q_sums : second ? a->d_v_sums : a->d_k_sums;
    int head;
    rapt_place place = place_of(w, tile, o.keys, slot, &head);
    if (!sums || place.entry < 0) return NULL;
    int64_t token = place.token;
    if (!is_packed(o.keys ? &p->keys : &p->queries))
        token += w->batch * (o.keys ? p->len_k : p->len_q);
    return sums + (token * (o.keys ? p->heads_kv : p->heads_q) + head) * rapt_summed_dim(o.dim);
}

/* Adds the transposed weights times an operand of the rows to the columns' sums, a patch of
 * PATCH_ROWS by PATCH_COLUMNS blocks to each warp. */
RAPT_INLINE void scatter(const rapt_gather_arguments *a, const work *w, slots tile, bool second,
                         panel weights) {
    const rapt_problem *p = &a->common.problem;
    operand rows = operand_of(p, false, second), columns = operand_of(p, true, second);
    int across = SPAN_OF(second) / 16 / PATCH_COLUMNS;
    RAPT_NO_UNROLL
    for (int first = 0; first < DIM_OF(second); first += SPAN_OF(second)) {
        bring(p, w, tile, rows, first);
        RAPT_NO_UNROLL
        for (int patch = rapt_warp(); patch < TILE_COLUMNS / 16 / PATCH_ROWS * across;
             patch += WARPS) {
            int slot = patch / across * 16 * PATCH_ROWS, dim = patch % across * 16 * PATCH_COLUMNS;
            rapt_sum sums[PATCH_ROWS * PATCH_COLUMNS];
            clear_sums(sums, PATCH_ROWS * PATCH_COLUMNS);
            multiply_views(sums, PATCH_ROWS, PATCH_COLUMNS, columns_from(weights, slot),
                           columns_from(rows.to, dim), TILE_ROWS);
            RAPT_EACH (y, PATCH_ROWS * RAPT_LANE_ROWS) {
                float *to =
                    sums_of(a, w, tile, columns, second, slot + rapt_lane_row() + row_step(y));
                RAPT_EACH (j, PATCH_COLUMNS) {
                    if (to && first + dim + 16 * j < columns.dim)
                        add_to_sums(to + first + dim + 16 * j,
                                    own(sums, PATCH_COLUMNS, y, j * RAPT_LANE_COLUMNS));
                }
            }
        }
    }
}

/* Other blocks have other queries of the same keys. */
RAPT_INLINE void add_own_keys(const rapt_gather_arguments *a, const work *w, bool second,
                              const rapt_sum *sums) {
    operand keys = operand_of(&a->common.problem, false, second);
    RAPT_EACH (y, OWN_ROWS) {
        float *to = sums_of(a, w, slots_at(0), keys, second, own_row(y));
        RAPT_EACH (block, OWN_BLOCKS(second)) {
            if (to && sum_dim(second, block) < keys.dim)
                add_to_sums(
                    to + sum_dim(second, block),
                    sums[sum_index(second, y / RAPT_LANE_ROWS, block)].at[y % RAPT_LANE_ROWS]);
        }
    }
}

RAPT_INLINE void write_d_q(const rapt_problem *p, const work *w, const rapt_sum *sums) {
    RAPT_EACH (y, OWN_ROWS) {
        query_slot q = slots_at(0).queries[own_row(y)];
        int64_t row = rapt_row_offset(&p->d_q, w->batch, w->queries.start + w->row, q.head);
        if (q.row >= 0) write_own_row(&p->d_q, row, (int)p->dim_qk, false, sums, y, p->scale);
    }
}

RAPT_INLINE void backward(const rapt_gather_arguments *given) {
    const rapt_portable_arguments *a = &given->common;
    const rapt_problem *p = &a->problem;
    work w = find_work_among(a, KEY_ROWS, (int)p->heads_kv, KEY_ROWS ? TILE_ROWS : 1, a->slices);
    if (w.idle) return;
    list_walk walk = {NULL, {0, 0}, 0, 0, 0};
    search found = {0, 0, 0, 0, 0, 0};
    if (KEY_ROWS) found = start_search(p, &w, a->slices);
    if (!KEY_ROWS) walk = start_list(p, &w, 1);
    bool more = KEY_ROWS ? follow_search(p, &w, &found, 0) : follow_list(p, &w, &walk, 0);
    if (KEY_ROWS && !more) return;
    rapt_barrier();
    if (more) {
        load_side(a, &w, slots_at(0), false);
        load_side(a, &w, slots_at(0), true);
    }

    rapt_scoring how = scoring_of(p, &w);
    panel probs = panel_of(gather_map().probs, TILE_ROWS, TILE_COLUMNS);
    panel d_scores = panel_of(gather_map().d_scores, TILE_ROWS, TILE_COLUMNS);
    rapt_sum d_qk[ROW_BLOCKS * OWN_BLOCKS(false)], d_v[ROW_BLOCKS * OWN_BLOCKS(true)];
    clear_sums(d_qk, ROW_BLOCKS * OWN_BLOCKS(false));
    clear_sums(d_v, ROW_BLOCKS * OWN_BLOCKS(true));
    for (int table = 0; more; table = next_table(table)) {
        slots tile = slots_at(table);
        int next = next_table(table);
        more = KEY_ROWS ? follow_search(p, &w, &found, next) : follow_list(p, &w, &walk, next);
        await_loads();
        rapt_sum s[SCORE_BLOCKS], d[SCORE_BLOCKS];
        gathered_dots(p, &w, tile, false, s);
        gathered_dots(p, &w, tile, true, d);
        differentiate(&how, &w, tile, s, d);
        if (KEY_ROWS || FUSED) share_scores(probs, s);
        share_scores(d_scores, d);
        rapt_barrier();
        if (KEY_ROWS) add_weighted(p, &w, tile, true, probs, d_v);
        add_weighted(p, &w, tile, false, d_scores, d_qk);
        rapt_barrier();
        if (more) load_side(a, &w, slots_at(next), true);
        if (FUSED) scatter(given, &w, tile, false, d_scores);
        if (FUSED && !KEY_ROWS) scatter(given, &w, tile, true, probs);
    }

    if (KEY_ROWS) {
        add_own_keys(given, &w, false, d_qk);
        add_own_keys(given, &w, true, d_v);
    } else if (p->d_q.type) {
        write_d_q(p, &w, d_qk);
    }
}

RAPT_KERNEL(backward, rapt_gather_arguments, THREADS, OCCUPANCY)
