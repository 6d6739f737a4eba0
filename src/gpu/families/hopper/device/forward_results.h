/* How a consumer starts a tile, and how it finishes one: statistics, chunks and the output. */
#ifndef RAPT_HOPPER_FORWARD_RESULTS_H
#define RAPT_HOPPER_FORWARD_RESULTS_H

#include "gpu/families/hopper/device/softmax.h"

#define KEEPS_FOLD (CHUNKED && !HAS_WIDENERS && FORWARD_FOLD_FITS(CONSUMERS, DIM_V, TILE_K))

/* The tile of queries that a consumer is on. */
typedef struct consumer_tile {
    int number;
    float scale;
    running_rows rows;
    rapt_dropout dropout;
} consumer_tile;

RAPT_INLINE score_place place_of(const forward_arguments *a, int tile, int consumer, int column) {
    const forward_record *record = record_of(tile);
    score_place at = {
        record->band,     false, {0, 0}, {0, 0}, column, record->batch, record->query_start,
        record->key_start};
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        int row = consumer * HOPPER_GROUP_ROWS + rapt_thread_row(half);
        at.rows[half] = record->first_row + (row >> a->pack_shift);
        at.heads[half] = record->head + (row & ((1 << a->pack_shift) - 1));
    }
    return at;
}

RAPT_INLINE float tile_scale(const rapt_problem *p, const consumer_tile *tile) {
    return CACHE_BYTES == 1 ? tile->scale : p->scale;
}

/* What a score is multiplied by to be a logit, by the time that softmax sees it. */
RAPT_INLINE float softmax_scale(const rapt_problem *p, const consumer_tile *tile) {
    float scale = pending_scale(p, tile_scale(p, tile));
    return scale_folds(scale) ? scale : 1.0f;
}

RAPT_INLINE void start_tile(const forward_arguments *a, consumer_tile *tile) {
    const forward_record *record = record_of(tile->number);
    start_rows(&tile->rows);
    if (CACHE_BYTES == 1)
        tile->scale = rapt_score_scale(&a->p, record->batch, kv_head_of(&a->p, record->head));
    if (DROPOUT) tile->dropout = rapt_dropout_of(&a->p, record->batch, record->head);
}

/* What a tile leaves for the time when its last product has finished. */
typedef struct finished_tile {
    row_total totals[2];
    float gain[2]; /* what the sums of weighted values still need */
} finished_tile;

/* Saves the rows' statistics, and works out their gain. The sums are still `lifted`, or not. */
RAPT_INLINE void finish_rows(const forward_arguments *a, const score_place *at, bool lifted,
                             finished_tile *done) {
    const rapt_problem *p = &a->p;
    float shared_gain = DROPOUT ? rapt_dropout_gain(p) : 1.0f;
    if (CACHE_BYTES == 1) {
        shared_gain *= rapt_head_value(&p->v_descale, at->batch, kv_head_of(p, at->heads[0]), 1.0f);
    }
    rapt_row_result results[2];
    RAPT_EACH (half, 2) {
        float sink = -RAPT_INFINITY;
        if (SINK_TYPE) {
            sink = rapt_read(p->sinks.data, SINK_TYPE,
                             rapt_row_offset(&p->sinks, at->batch, 0, at->heads[half]));
        }
        results[half] = rapt_finish_row(done->totals[half].reference, done->totals[half].sum, sink);
        done->gain[half] = results[half].gain * (lifted ? DROP : 1.0f) * shared_gain;
    }
    /* Of the four lanes that share two rows, the first saves one and the second the other. */
    bool lower = rapt_lane() & 1;
    int row = lower ? at->rows[1] : at->rows[0];
    if (row < at->band.rows && !(rapt_lane() & 2)) {
        rapt_save_row(p, at->batch, at->row_start + row, lower ? at->heads[1] : at->heads[0],
                      lower ? results[1].stats : results[0].stats);
    }
}

/* Runs under the tile's last product. */
RAPT_INLINE void finish_tile(const forward_arguments *a, const consumer_tile *tile, int number,
                             int consumer, finished_tile *done) {
    const rapt_problem *p = &a->p;
    score_place at = place_of(a, number, consumer, 0);
    float scale = softmax_scale(p, tile);
    RAPT_EACH (half, 2) done->totals[half] = total_of(&tile->rows, half, scale);
    if (!CHUNKED) finish_rows(a, &at, true, done);
    if (MAX_LOGIT) {
        bool lower = rapt_lane() & 1;
        bool exists = (lower ? at.rows[1] : at.rows[0]) < at.band.rows;
        float top = scale * (lower ? largest_score(&tile->rows, 1) : largest_score(&tile->rows, 0));
        top = rapt_lanes_max(exists ? top : -RAPT_INFINITY, RAPT_LANES);
        int64_t offset = rapt_row_offset(&p->max_logit, at.batch, 0, at.heads[0]);
        if (rapt_elect()) rapt_atomic_max((float *)p->max_logit.data + offset, top);
    }
}

/* The fold of the chunks that a consumer has finished, where its registers hold it. */
typedef struct kept_fold {
    row_total totals[2];
    float sums[OUTPUTS];
} kept_fold;

/* Folds a chunk into those before it (chunks.h). Unless it closes the fold, the result stays in
 * `fold` or goes to the workspace, from where only this thread or the join kernel reads it. */
RAPT_INLINE void fold_chunk(const forward_arguments *a, float (&out)[OUTPUTS], int tile,
                            int consumer, bool closes, finished_tile *done, kept_fold *fold) {
    const forward_record *record = record_of(tile);
    const int quads = rapt_ceil_div(DIM_V, 16), batch_quads = KEEPS_FOLD ? 1 : SCORES / 8;
    bool opens = rapt_uniform(record->opens), shared = a->chunks.parts > 1;
    score_place at = place_of(a, tile, consumer, 0);
    rapt_bytes16 *own[2];
    bool reads[2], writes[2];
    row_total totals[2];
    RAPT_EACH (half, 2) {
        int64_t row = rapt_block() * TILE_Q + consumer * HOPPER_GROUP_ROWS + rapt_thread_row(half);
        if (shared) {
            row = chunk_row(&a->chunks, &a->p, record->chunk, at.batch,
                            at.row_start + at.rows[half], at.heads[half]);
        }
        own[half] =
            (rapt_bytes16 *)(a->chunks.rows + row * chunk_row_floats(DIM_V)) + (rapt_lane() & 3);
        bool exists = at.rows[half] < at.band.rows;
        reads[half] = !KEEPS_FOLD & exists & !opens;
        writes[half] = exists & (KEEPS_FOLD ? shared : !closes);
        totals[half] = KEEPS_FOLD && !opens ? fold->totals[half] : row_total{-RAPT_INFINITY, 0.0f};
        if (reads[half]) totals[half] = *(const row_total *)(own[half] + 4 * quads);
    }
    /* The scores' registers are free, so that many loads are in flight at once. */
    fold_weights weights[2];
    RAPT_EACH (batch, rapt_ceil_div(quads, batch_quads)) {
        const int first = batch * batch_quads, count = rapt_min(quads - first, batch_quads);
        rapt_bytes16 kept[2][SCORES / 8] = {};
        RAPT_EACH (i, 2 * count) {
            if (reads[i & 1]) kept[i & 1][i / 2] = own[i & 1][4 * (first + i / 2)];
        }
        RAPT_EACH (half, batch ? 0 : 2)
            weights[half] = fold_total(&totals[half], done->totals[half]);
        RAPT_EACH (i, 2 * count) {
            rapt_bytes16 *quad = &kept[i & 1][i / 2];
            RAPT_EACH (n, 4) {
                int sum = 8 * (first + i / 2) + 4 * (n >> 1) + 2 * (i & 1) + (n & 1);
                if (sum >= OUTPUTS) continue;
                float before =
                    KEEPS_FOLD && !opens ? fold->sums[sum] : rapt_bits_float(quad->word[n]);
                out[sum] = fold->sums[sum] = fold_value(before, out[sum] * DROP, weights[i & 1]);
                quad->word[n] = rapt_float_bits(out[sum]);
            }
            if (writes[i & 1]) own[i & 1][4 * (first + i / 2)] = *quad;
        }
    }
    RAPT_EACH (half, 2) {
        done->totals[half] = fold->totals[half] = totals[half];
        if (writes[half]) *(row_total *)(own[half] + 4 * quads) = totals[half];
    }
    if (closes) finish_rows(a, &at, false, done);
}

RAPT_INLINE void store_output(const forward_arguments *a, float (&out)[OUTPUTS], int tile,
                              int consumer, finished_tile *done, kept_fold *fold) {
    const rapt_problem *p = &a->p;
    bool closes = !CHUNKED || rapt_uniform(record_of(tile)->closes);
    if (CHUNKED) fold_chunk(a, out, tile, consumer, closes, done, fold);
    if (!closes) return;
    scale_rows(out, OUTPUTS, done->gain);
    if (STAGED_OUT) {
        const forward_record *record = record_of(tile);
        int staging = staging_of(4 * consumer + (rapt_uniform(rapt_warp()) & 3));
        int row = record->first_row +
                  ((staging - AT.out) / AT.out_bytes * HOPPER_WARP_ROWS >> a->pack_shift);
        reclaim_staging();
        store_staged(out, DIM_V, OUT_TYPE, staging, HOPPER_WARP_ROWS, &a->out,
                     token_corner(a->out_axes, record->batch, record->head,
                                  record->query_start + row, record->band.rows - row));
        return;
    }
    score_place at = place_of(a, tile, consumer, 0);
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        int64_t row =
            rapt_row_offset(&p->out, at.batch, at.row_start + at.rows[half], at.heads[half]);
        store_row(out, DIM_V, half, OUT_TYPE, p->out.data, row,
                  at.rows[half] < at.band.rows ? (int)p->dim_v : 0);
    }
}

#endif
