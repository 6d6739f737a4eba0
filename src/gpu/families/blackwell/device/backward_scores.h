/* Backward's two score warpgroups. A thread has one key, and its warpgroup's share of each step's
 * queries. It makes P from the products, then dS from dP, and at the tile's end writes dV or dK. */
#ifndef RAPT_BLACKWELL_BACKWARD_SCORES_H
#define RAPT_BLACKWELL_BACKWARD_SCORES_H

#include "gpu/families/blackwell/device/backward_common.h"

/* The exponents of a chunk in which some score is huge. Each lane fetches one query's statistics.
 */
RAPT_INLINE void exact_exponents(float *s, const rapt_problem *p, score_row row, int column) {
    const tile_record *record = row.record;
    int query = rapt_min(column + rapt_lane(), record->band.columns - 1);
    rapt_row_stats own = rapt_saved_row(p, record->batch, record->column_start + query, row.head);
    RAPT_EACH (n, CHUNK) {
        rapt_row_stats stats = {rapt_shuffle_float(own.reference, n),
                                rapt_shuffle_float(own.log_sum, n)};
        float score = rapt_rounded_product(s[n], pending_scale(p, p->scale));
        s[n] = RAPT_LOG2E * rapt_log_probability(score, stats);
        /* Else all the shuffles come first, and registers run out. */
        rapt_pin(s + n, 1);
    }
}

RAPT_INLINE void usual_exponents(float *s, float rate, const float *offsets) {
    RAPT_EACH (quad, CHUNK / 4) {
        float offset[4];
        load_four(offset, offsets + 4 * quad);
        RAPT_EACH (n, 2) {
            float *x = s + 4 * quad + 2 * n;
            put_pair(x, rapt_pair_fma(pair_at(x), rapt_twice(rate), pair_at(offset + 2 * n)));
        }
    }
}

/* Stores P for dV, and leaves in `s` what multiplies dP less delta. */
RAPT_INLINE void find_probabilities(float s[SHARE], const rapt_problem *p, score_row row,
                                    rapt_interval seen, uint32_t scores, int first_column,
                                    const float *offsets) {
    bool huge = rapt_any(offsets[0] == RAPT_INFINITY);
    bool edge = rapt_any(!rapt_interval_covers(seen, first_column, SHARE));
    /* Score steps need the registers that a second chunk would wait in. */
    const int loaded = RAPT_DEFINED_STEPS ? CHUNK : SHARE;
    RAPT_EACH (chunk, SHARE / CHUNK) {
        float *x = s + chunk * CHUNK, derivatives[CHUNK];
        int column = first_column + chunk * CHUNK;
        if (chunk * CHUNK % loaded == 0) {
            rapt_tmem_load(x, loaded, scores + chunk * CHUNK);
            rapt_tmem_await_loads(x, loaded);
        }
        if (RAPT_DEFINED_STEPS) take_steps(x, derivatives, p, p->scale, row, column);
        if (__builtin_expect(huge, 0)) {
            exact_exponents(x, p, row, column);
        } else {
            usual_exponents(x, pending_scale(p, p->scale) * RAPT_LOG2E, offsets + chunk * CHUNK);
        }
        if (__builtin_expect(edge, 0)) hide_unseen(x, seen, column);
        RAPT_EACH (n, CHUNK) x[n] = rapt_exp2(x[n]);
        store_operand(scores, chunk, x);
        if (RAPT_DEFINES_DERIVATIVE) {
            RAPT_EACH (n, CHUNK) x[n] = rapt_chained(x[n], x[n], derivatives[n]);
        }
    }
    rapt_tmem_await_stores();
}

/* dS lies in shared memory with a row for each key, and a share of it is one panel. */
RAPT_INLINE void find_ds(const float s[SHARE], int share, uint32_t products,
                         const float *minus_deltas) {
    RAPT_EACH (chunk, SHARE / CHUNK) {
        float dp[CHUNK];
        rapt_tmem_load(dp, CHUNK, products + chunk * CHUNK);
        rapt_tmem_await_loads(dp, CHUNK);
        RAPT_EACH (unit, CHUNK / 8) {
            const int first = chunk * CHUNK + 8 * unit;
            float x[8];
            RAPT_EACH (quad, 2) load_four(x + 4 * quad, minus_deltas + first + 4 * quad);
            RAPT_EACH (n, 4) {
                rapt_pair centred =
                    rapt_pair_sum(pair_at(dp + 8 * unit + 2 * n), pair_at(x + 2 * n));
                put_pair(x + 2 * n, rapt_pair_product(pair_at(s + first + 2 * n), centred));
            }
            int at =
                share * TILE * RAPT_PANEL_BYTES + rapt_tile_offset(TILE, own_lane(), first / 8);
            *(rapt_bytes16 *)rapt_shared(AT.ds + at) = pack_eight(TYPE, x);
        }
    }
    rapt_publish_shared();
}

/* The first warpgroup writes dV and the second dK. A tile with no step has no sums. */
RAPT_INLINE void write_sums(const rapt_problem *p, const tile_record *record, bool keys,
                            bool summed) {
    const rapt_tensor *to = keys ? &p->d_k : &p->d_v;
    int key = record->first_row + own_lane(), dim = (int)(keys ? p->dim_qk : p->dim_v);
    int64_t row = rapt_row_offset(to, record->batch, record->row_start + key, record->head);
    uint32_t sums = own_address(keys ? DK_COLUMN : DV_COLUMN);
    RAPT_NO_UNROLL
    for (int first = 0; to->type && first < dim; first += CHUNK) {
        float x[CHUNK] = {};
        if (summed) {
            rapt_tmem_load(x, CHUNK, sums + first);
            rapt_tmem_await_loads(x, CHUNK);
            scale_chunk(x, keys ? p->scale : 1.0f);
        }
        if (key < record->band.rows)
            store_chunk(to, gradient_type(to), row + first, x, dim - first);
    }
}

RAPT_INLINE void score_tiles(const blackwell_backward_arguments *a, int share) {
    const rapt_problem *p = &a->p;
    uint32_t lanes = own_address(share * SHARE);
    rapt_ring stage = {0, 0};
    int step_parity = 0, tile_parity = 0;
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        const tile_record *record = record_of(tile);
        int key = rapt_min(record->first_row + own_lane(), record->band.rows - 1);
        rapt_interval seen = rapt_band_row(&record->band, key);
        /* A key that does not exist has no statistics to make its probabilities 0. */
        if (key != record->first_row + own_lane()) seen.end = 0;
        step_walk at = start_walk(p, record);
        bool summed = at.left > 0;
        RAPT_NO_UNROLL
        for (; at.left > 0; walk_on(&at), step_parity ^= 1) {
            const float *rows =
                (const float *)rapt_shared(AT.rows + stage.slot * BLACKWELL_ROWS_BYTES) +
                share * SHARE;
            float s[SHARE];
            /* The rows' numbers came with Q. */
            rapt_wait(Q_FULL + 8 * stage.slot, stage.parity);
            take_over_tmem(SCORES_FULL, step_parity);
            find_probabilities(s, p, {record, true, key, at.head}, seen, lanes + SCORES_COLUMN,
                               at.block * TILE + share * SHARE, rows);
            hand_over_tmem(P_FULL);
            /* That commit also covered the products that read the last dS. */
            take_over_tmem(DP_FULL, step_parity);
            find_ds(s, share, lanes + DP_COLUMN, rows + TILE);
            hand_over_tmem(DS_FULL);
            rapt_ring_advance(&stage, STAGES);
        }
        /* The next arrival at P_FULL tells the issuer that the sums are free. */
        if (summed) take_over_tmem(SUMS_FULL, tile_parity);
        tile_parity ^= summed;
        write_sums(p, record, share, summed);
    }
}

#endif
