/* Writes P and dS for each tile of a piece that the band meets. pipeline.h has the warp roles,
 * shared memory and barriers. After the stages, each consumer warp has staging for its 16 rows.
 *
 * Tiles are short, so one producer warp finds them while another loads. The stages bring q and k,
 * 64 dims at a time, and then d_out and v. */
#define DIM WIDE_TILE
#include "gpu/families/wide/device/pipeline.h"
#include "gpu/persistent/device/scoring.h"
#include "rules/softmax.h"

RAPT_INLINE int steps_of(int64_t dim) {
    return rapt_ceil_div((int)dim, WIDE_STEP);
}

/* ---- The producers ---- */

RAPT_INLINE void load_pair(const wide_mapped *by_query, const wide_mapped *by_key, int steps,
                           const tile_record *t, rapt_ring *ring) {
    rapt_corner queries = token_corner(by_query->axes, t->batch, t->head,
                                       t->row_start + t->first_row, t->band.rows - t->first_row);
    rapt_corner keys =
        token_corner(by_key->axes, t->batch, t->kv_head, t->column_start + t->first_column,
                     t->band.columns - t->first_column);
    RAPT_NO_UNROLL
    for (int step = 0; step < steps; step++, rapt_ring_advance(ring, STAGES)) {
        if (!claim_stage(*ring)) continue;
        int stage = stage_at(ring->slot), full = FULL + 8 * ring->slot;
        queries.at[0] = keys.at[0] = step * WIDE_STEP;
        rapt_box_load(stage, &by_query->map, queries, full, RAPT_EVICT_LAST);
        rapt_box_load(stage + SECOND_OPERAND, &by_key->map, keys, full, RAPT_EVICT_LAST);
    }
}

/* A record outlasts these reads, since the consumers free it only after its last load. */
RAPT_INLINE void load(const wide_scores_arguments *a) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); tile++) {
        load_pair(&a->q, &a->k, steps_of(a->p.dim_qk), record_of(tile), &ring);
        load_pair(&a->d_out, &a->v, steps_of(a->p.dim_v), record_of(tile), &ring);
    }
}

RAPT_INLINE void find_tiles(const wide_scores_arguments *a) {
    const rapt_problem *p = &a->p;
    const wide_piece *piece = &a->work.piece;
    const ticket_schedule *schedule = &a->work.schedule;
    const uint32_t group = rapt_group_size(p), rows = piece->rows, columns = piece->columns;
    int tile = 0;
    for (int ticket = rapt_block(); ticket < schedule->tickets;
         ticket = next_ticket(schedule, ticket)) {
        int column = piece->first_column + ticket % columns;
        int row = piece->first_row + ticket / columns % rows, unit = ticket / columns / rows;
        unit_place at = place_of(p, piece->first_unit + unit);
        tile_record t = {at.band,
                         at.batch,
                         (int)(at.kv_head * group + row % group),
                         (int)(row / group) * WIDE_TILE,
                         at.query_start,
                         column * WIDE_TILE,
                         wide_kept_entry(piece, unit, row, column, WIDE_P),
                         at.key_start,
                         at.kv_head};
        rapt_interval met = rapt_band_tiles(&at.band, t.first_row, WIDE_TILE, WIDE_TILE);
        if (rapt_interval_has(met, column)) send_record(tile++, t);
    }
    send_end(tile);
}

/* ---- The consumers ---- */

/* One of a thread's two rows. One that does not exist stands in for the last, and sees nothing. */
typedef struct own_row {
    int number;
    bool exists;
    rapt_row_stats stats;
    float delta;
} own_row;

RAPT_INLINE own_row read_row(const wide_scores_arguments *a, const tile_record *t, int number) {
    own_row row = {rapt_min(number, t->band.rows - 1), number < t->band.rows};
    int token = t->row_start + row.number;
    row.stats = rapt_stored_row(&a->p, t->batch, token, t->head);
    row.delta = a->deltas[wide_delta_index(&a->p, t->batch, t->head, token)];
    return row;
}

/* Turns a row's products into probabilities. */
RAPT_INLINE void weigh_row(float *s, float *derivatives, const rapt_problem *p,
                           const tile_record *t, own_row row, int half) {
    const rapt_scoring how = {p,        RAPT_DEFINED_STEPS, p->scale, 0.0f,
                              t->batch, t->band.shift,      false,    t->band.origin};
    rapt_hook_row hooked = rapt_hook_row_of(&how, t->head, row.number, rapt_thread_column());
    rapt_row_stats stats = rapt_usable_row(row.stats);
    int column = t->first_column, own = column + rapt_thread_column();
    int present = t->band.columns - own;
    int64_t biases =
        rapt_offset(&p->bias, t->batch, t->row_start + row.number, t->head, t->column_start + own);
    RAPT_EACH (i, SUMS) {
        if (rapt_sum_half(i) != half) continue;
        int n = rapt_sum_column(i);
        float bias = 0.0f;
        if (BIAS_TYPE && n < present)
            bias = rapt_read(p->bias.data, BIAS_TYPE, biases + n * p->bias.stride[RAPT_LAST_AXIS]);
        rapt_score score = rapt_hook(&how, &hooked, column, n, s[i], 0.0f, bias);
        s[i] =
            rapt_probability(rapt_rounded_product(score.value, pending_scale(p, p->scale)), stats);
        derivatives[i] = score.derivative;
    }

    rapt_interval seen = row.exists ? rapt_band_row(&t->band, row.number) : rapt_interval{0, 0};
    if (!rapt_any(!rapt_interval_covers(seen, column, WIDE_TILE))) return;
    RAPT_EACH (i, SUMS) {
        if (rapt_sum_half(i) == half && !rapt_interval_has(seen, own + rapt_sum_column(i)))
            s[i] = 0.0f;
    }
}

RAPT_INLINE void keep(const float *x, const wide_mapped *kept, int entry, int warp) {
    const int panel_bytes = WIDE_WARP_ROWS * RAPT_PANEL_BYTES, panels = WIDE_TILE / WIDE_STEP;
    reclaim_staging();
    RAPT_EACH (panel, panels) {
        store_staged(x + panel * SUMS / panels, WIDE_STEP, TYPE,
                     stage_at(STAGES) + (warp * panels + panel) * panel_bytes, WIDE_WARP_ROWS,
                     &kept->map,
                     token_corner(kept->axes, entry, panel, warp * WIDE_WARP_ROWS, WIDE_WARP_ROWS));
    }
}

RAPT_INLINE void take_tile(const wide_scores_arguments *a, const tile_record *t, int warp,
                           rapt_ring *ring) {
    const rapt_problem *p = &a->p;
    int consumer = warp / 4;
    own_row rows[2];
    RAPT_EACH (half, 2)
        rows[half] = read_row(a, t, t->first_row + consumer * WIDE_STEP + rapt_thread_row(half));

    /* 1. Make P, and then leave in `s` what multiplies dP less delta. */
    float s[SUMS] = {}, derivatives[SUMS];
    multiply(s, BOTH_ALONG, consumer, steps_of(p->dim_qk), ring);
    RAPT_EACH (half, 2) weigh_row(s, derivatives, p, t, rows[half], half);
    keep(s, &a->kept, t->entry + WIDE_P, warp);
    RAPT_EACH (i, RAPT_DEFINES_DERIVATIVE ? SUMS : 0)
        s[i] = rapt_chained(s[i], s[i], derivatives[i]);
    rapt_pin(s, SUMS);

    /* 2. Make dS. A row that is empty or absent may have any delta. */
    float d_probs[SUMS] = {}, deltas[2];
    multiply(d_probs, BOTH_ALONG, consumer, steps_of(p->dim_v), ring);
    RAPT_EACH (half, 2) {
        bool weighs = rows[half].exists && rows[half].stats.reference != -RAPT_INFINITY;
        deltas[half] = weighs ? rows[half].delta : 0.0f;
    }
    RAPT_EACH (i, SUMS) s[i] = rapt_score_gradient(s[i], d_probs[i], deltas[rapt_sum_half(i)]);
    keep(s, &a->kept, t->entry + WIDE_DS, warp);
}

RAPT_INLINE void consume(const wide_scores_arguments *a, int warp) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); free_record(tile++))
        take_tile(a, record_of(tile), warp, &ring);
    reclaim_staging();
}

RAPT_INLINE void scores(const wide_scores_arguments *a) {
    int warp = start_block(&a->work);
    if (warp >= CONSUMER_WARPS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == CONSUMER_WARPS) find_tiles(a);
        if (warp == CONSUMER_WARPS + 1) load(a);
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp);
    }
}

RAPT_KERNEL(scores, wide_scores_arguments, WIDE_THREADS, 1)
