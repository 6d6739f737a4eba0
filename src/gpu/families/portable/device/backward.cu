/* Backward. With KEY_ROWS a block owns TILE_ROWS keys of one KV head, walks the queries of each of
 * its query heads, and makes dK and dV. Without, it owns queries, walks keys and makes dQ. Neither
 * depends on the order of blocks. FUSED saves the second kernel: the first adds dQ up by atomics.
 *
 * Warps form a grid over the tile of scores. Those in one row of the grid share out the dims of the
 * gradients, so with COLUMN_WARPS above 1 they trade P and dS through shared memory.
 *
 * Shared memory (shape.h) holds the rows' two panels; for each stage the columns' two, with the
 * tile's row terms, bias, mask and dropout cells; then P and dS. A step's first barrier says that
 * its stage has arrived and that all else is free. The second publishes P and dS. A single stage
 * is refilled after a barrier that follows its last use.
 *
 * With TANGENT it makes the gradients' tangents, and each panel but dO's has its tangent too. */
#include "gpu/families/portable/device/store.h"
#include "gpu/families/portable/device/tangent.h"

#define QK_BLOCKS (SLICE_QK / 16 / COLUMN_WARPS)
#define V_BLOCKS (SLICE_V / 16 / COLUMN_WARPS)

/* The first tile from `at` on that has work, going on through the query heads before `heads_end`.
 * Its head is `heads_end` if there is none. */
RAPT_INLINE step settle(const rapt_portable_arguments *a, const work *w, const sight *seen, step at,
                        int heads_end) {
    do {
        at = skip_hidden(a, w, at, TILE_COLUMNS, seen->any.end);
        if (at.column < seen->any.end) break;
        at.head++;
        at.column = seen->any.begin / TILE_COLUMNS * TILE_COLUMNS;
    } while (MASKED && at.head < heads_end);
    return at;
}

RAPT_INLINE void load_step(const rapt_portable_arguments *a, const work *w, step at, int stage) {
    const rapt_problem *p = &a->problem;
    int dim = CHUNK ? w->part * CHUNK : 0;
    load_side(p, column_panels(stage), side_of(p, w, !KEY_ROWS, at.head), at.column, dim);
    if (TANGENT)
        load_tangents(p, w, tangent_column_panels(stage), !KEY_ROWS, at.head, at.column, dim);
    stage_terms(a, w, at, stage);
    stage_bias(p, w, at, stage);
    stage_filters(p, w, at, stage);
}

/* The warp's first dim of a gradient, within the block's slice. */
RAPT_INLINE int warp_dim(int blocks) {
    return rapt_warp() % COLUMN_WARPS * 16 * blocks;
}

/* Adds the tile's P or dS times the columns' panel. */
RAPT_INLINE void accumulate(rapt_sum *sums, int blocks, const rapt_sum *scores, panel shared,
                            panel columns, int slice) {
    view right =
        columns_from(columns, (CHUNK ? 0 : slice * COLUMN_WARPS * 16 * blocks) + warp_dim(blocks));
    if (COLUMN_WARPS == 1) {
        multiply_scores(sums, blocks, scores, right);
    } else {
        multiply_views(sums, ROW_BLOCKS, blocks, rows_from(shared, warp_row()), right,
                       TILE_COLUMNS);
    }
}

RAPT_INLINE panel t_d_scores(void) {
    return panel_of(shared_map().t_d_scores, TILE_ROWS, TILE_COLUMNS);
}

/* Adds dS K to the tile's rows of dQ, a patch to each warp. */
RAPT_INLINE void add_d_q(const rapt_portable_arguments *a, const work *w, step at, panel d_scores,
                         panel keys) {
    int across = SLICE_QK / 16 / PATCH_COLUMNS;
    int patches = TILE_COLUMNS / 16 / PATCH_ROWS * across;
    RAPT_EACH (round, rapt_ceil_div(patches, WARPS)) {
        int patch = round * WARPS + rapt_warp();
        if (patches % WARPS && patch >= patches) continue;
        int row = patch / across * 16 * PATCH_ROWS;
        int dim = w->part * SLICE_QK + patch % across * 16 * PATCH_COLUMNS;
        rapt_sum sums[PATCH_ROWS * PATCH_COLUMNS];
        clear_sums(sums, PATCH_ROWS * PATCH_COLUMNS);
        multiply_views(sums, PATCH_ROWS, PATCH_COLUMNS, columns_from(d_scores, row),
                       columns_from(keys, dim), TILE_ROWS);
        if (TANGENT) {
            multiply_views(sums, PATCH_ROWS, PATCH_COLUMNS, columns_from(t_d_scores(), row),
                           columns_from(tangent_row_panels().qk, dim), TILE_ROWS);
        }
        float *to = d_q_sums_at(a, w, at.head, at.column + row) + 16 * dim;
        RAPT_EACH (i, PATCH_ROWS) {
            if (at.column + row + 16 * i >= w->queries.length) continue;
            RAPT_EACH (j, PATCH_COLUMNS)
                rapt_add_sum(to + 16 * (i * DIM_QK + 16 * j), &sums[i * PATCH_COLUMNS + j]);
        }
    }
}

RAPT_INLINE void write_gradient(const rapt_tensor *t, const work *w, int64_t dim, rapt_sum *sums,
                                int blocks, float scale) {
    if (!t->type) return;
    RAPT_EACH (y, OWN_ROWS) scale_row(sums, blocks, y, scale);
    int first = w->part * COLUMN_WARPS * 16 * blocks + warp_dim(blocks);
    store_sums(destination_of(t, w, w->head, dim, first), sums, blocks);
}

RAPT_INLINE void backward(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    coordinates start;
    start.w = find_work(a, KEY_ROWS, TILE_ROWS, DIM_QK / SLICE_QK);
    if (start.w.idle) return;
    rapt_portable_map map = shared_map();
    panels rows = row_panels();
    panel probs = panel_of(map.probs, TILE_ROWS, TILE_COLUMNS);
    panel d_scores = panel_of(map.d_scores, TILE_ROWS, TILE_COLUMNS);
    if (!CHUNK) load_side(p, rows, side_of(p, &start.w, KEY_ROWS, start.w.head), start.w.row, 0);
    panels t_rows = tangent_row_panels();
    if (TANGENT && !CHUNK)
        load_tangents(p, &start.w, t_rows, KEY_ROWS, start.w.head, start.w.row, 0);

    start.seen = sight_of(p, &start.w);
    int heads = KEY_ROWS ? rapt_uniform(rapt_group_size(p)) : 1;
    int heads_end = start.seen.any.end ? (start.w.head + 1) * heads : 0;
    step at = {start.w.head * heads, start.seen.any.begin / TILE_COLUMNS * TILE_COLUMNS, false};
    at = settle(a, &start.w, &start.seen, at, heads_end);
    if (!CHUNK && at.head < heads_end) load_step(a, &start.w, at, 0);
    stage_intervals(&start.w, &start.seen);

    rapt_sum d_qk[ROW_BLOCKS * QK_BLOCKS];
    rapt_sum d_v[ROW_BLOCKS * V_BLOCKS];
    clear_sums(d_qk, ROW_BLOCKS * QK_BLOCKS);
    clear_sums(d_v, ROW_BLOCKS * V_BLOCKS);
    factor held_qk[HELD(DIM_QK)];
    factor held_v[HELD(DIM_V)];
    if (HOLD) {
        await_loads();
        hold_rows(held_qk, rows.qk);
        hold_rows(held_v, rows.v);
    }

    const coordinates *parked = park(&start.w, &start.seen);
    const work *w = &parked->w;
    const sight *seen = &parked->seen;
    rapt_barrier();
    for (int stage = 0; at.head < heads_end; stage = (STAGES - 1) * map.stage_bytes - stage) {
        step next = {at.head, at.column + TILE_COLUMNS, false};
        next = settle(a, w, seen, next, heads_end);
        panels columns = column_panels(stage), t_columns = tangent_column_panels(stage);
        rapt_sum s[SCORE_BLOCKS], d[SCORE_BLOCKS], t[SCORE_BLOCKS], t_d[SCORE_BLOCKS];
        RAPT_EACH (i, SCORE_BLOCKS) s[i] = d[i] = t[i] = t_d[i] = rapt_zero_sum();
        if (CHUNK) {
            if (TANGENT) stream_tile_tangents(p, w, at, t, t_d);
            stream_tile(p, w, at, s, d);
            load_step(a, w, at, 0);
        }
        await_loads();
        if (STAGES == 2 && next.head < heads_end) load_step(a, w, next, map.stage_bytes - stage);
        if (!CHUNK && !TANGENT) add_dots(s, rows.qk, held_qk, columns.qk);
        if (!CHUNK && TANGENT) add_dual_dots(s, t, rows.qk, &t_rows.qk, columns.qk, &t_columns.qk);
        rapt_sum derivatives[2 * SCORE_BLOCKS];
        exponents e = rescore(p, w, seen, at, stage, s, derivatives);
        if (TANGENT) {
            if (!CHUNK) {
                add_dual_dots(d, t_d, rows.v, KEY_ROWS ? &t_rows.v : NULL, columns.v,
                              KEY_ROWS ? NULL : &t_columns.v);
            }
            differentiate_tangent(p, stage, e, s, t, d, t_d, derivatives);
        } else {
            if (!CHUNK) add_dots(d, rows.v, held_v, columns.v);
            differentiate(p, w, at, stage, e, s, d, derivatives);
        }

        if (COLUMN_WARPS > 1 && KEY_ROWS) share_scores(probs, s);
        if (COLUMN_WARPS > 1 || FUSED) share_scores(d_scores, d);
        if (TANGENT && (COLUMN_WARPS > 1 || FUSED)) share_scores(t_d_scores(), t_d);
        if (COLUMN_WARPS > 1) rapt_barrier();
        if (KEY_ROWS) accumulate(d_v, V_BLOCKS, s, probs, columns.v, w->part);
        accumulate(d_qk, QK_BLOCKS, d, d_scores, columns.qk, w->part);
        if (TANGENT) accumulate(d_qk, QK_BLOCKS, t_d, t_d_scores(), t_columns.qk, w->part);

        bool refills = STAGES == 1 && !CHUNK;
        if (refills || (FUSED && COLUMN_WARPS == 1)) rapt_barrier();
        if (refills && next.head < heads_end) load_step(a, w, next, 0);
        if (FUSED) add_d_q(a, w, at, d_scores, rows.qk);
        at = next;
    }

    await_loads();
    write_gradient(KEY_ROWS ? &p->d_k : &p->d_q, w, p->dim_qk, d_qk, QK_BLOCKS, p->scale);
    if (KEY_ROWS) write_gradient(&p->d_v, w, p->dim_v, d_v, V_BLOCKS, rapt_dropout_gain(p));
}

RAPT_KERNEL(backward, rapt_portable_arguments, THREADS, OCCUPANCY)
