/* What the two kernels that write P and dS share. Define first SCORES, how many a consumer's thread
 * weighs at a time, and LONGEST_RUN, the most tiles of a row that a block takes together. After the
 * stages, each consumer warp has staging for two panels of its 16 rows.
 *
 * Tiles are short, so one producer warp finds them while another loads. */
#ifndef RAPT_WIDE_SCORES_H
#define RAPT_WIDE_SCORES_H

#define DIM WIDE_TILE
#include "gpu/families/wide/device/pipeline.h"
#include "gpu/persistent/device/scoring.h"
#include "rules/softmax.h"

/* ---- The finder ---- */

/* The tickets of a run are neighbours in a row. Runs get shorter as the tickets run out, so that
 * the blocks end together. */
RAPT_INLINE rapt_interval draw_run(const wide_scores_arguments *a) {
    const ticket_schedule *schedule = &a->work.schedule;
    int length = LONGEST_RUN;
    int left = length > 1 ? schedule->tickets - draw_tickets(schedule, 0) : 0;
    while (length > 1 && length * rapt_block_count() > 2 * left) length /= 2;
    int first = draw_tickets(schedule, length);
    return rapt_interval{first, rapt_min(first + length, schedule->tickets)};
}

RAPT_INLINE void find_tiles(const wide_scores_arguments *a) {
    const rapt_problem *p = &a->p;
    const wide_piece *piece = &a->work.piece;
    const uint32_t group = rapt_group_size(p), rows = piece->rows, columns = piece->columns;
    int tile = 0, open_line = -1;
    for (rapt_interval run = draw_run(a); run.begin < run.end;) {
        int line = run.begin / columns, column = piece->first_column + run.begin % columns;
        int row = piece->first_row + line % rows, unit = line / rows;
        unit_place at = place_of(p, piece->first_unit + unit);
        tile_record t = {at.band,
                         at.batch,
                         (int)(at.kv_head * group + row % group),
                         (int)(row / group) * WIDE_TILE,
                         at.query_start,
                         column * WIDE_TILE,
                         wide_kept_entry(piece, unit, row, column, WIDE_P),
                         at.key_start,
                         at.kv_head,
                         line != open_line};
        rapt_interval met = rapt_band_tiles(&at.band, t.first_row, WIDE_TILE, WIDE_TILE);
        if (rapt_interval_has(met, column)) {
            send_record(tile++, t);
            open_line = line;
        }
        if (++run.begin == run.end) run = draw_run(a);
    }
    send_end(tile);
}

/* ---- The loader ---- */

RAPT_INLINE rapt_corner query_corner(const wide_mapped *from, const tile_record *t) {
    return token_corner(from->axes, t->batch, t->head, t->row_start + t->first_row,
                        t->band.rows - t->first_row);
}

RAPT_INLINE rapt_corner key_corner(const wide_mapped *from, const tile_record *t, int column) {
    return token_corner(from->axes, t->batch, t->kv_head, t->column_start + column,
                        t->band.columns - column);
}

/* ---- The consumers ---- */

/* One of a thread's two rows. One that does not exist stands in for the last, and sees nothing. */
typedef struct own_row {
    float offset; /* of its exponents of 2 */
    float delta;
    rapt_interval seen;
} own_row;

typedef struct own_rows {
    own_row at[2];
    bool huge; /* some row of the warp has scores too large for an offset */
} own_rows;

RAPT_INLINE int row_number(const tile_record *t, int half) {
    return t->first_row + (int)(rapt_thread_anew() / RAPT_GROUP_THREADS) * WIDE_STEP +
           rapt_row_anew(half);
}

RAPT_INLINE int existing_row(const tile_record *t, int half) {
    return rapt_min(row_number(t, half), t->band.rows - 1);
}

RAPT_INLINE rapt_row_stats read_stats(const rapt_problem *p, const tile_record *t, int half) {
    return rapt_saved_row(p, t->batch, t->row_start + existing_row(t, half), t->head);
}

/* A row that is empty or absent may have any delta. */
RAPT_INLINE own_rows read_rows(const wide_scores_arguments *a, const tile_record *t) {
    own_rows rows = {};
    RAPT_EACH (half, 2) {
        int number = existing_row(t, half);
        rapt_row_stats stats = read_stats(&a->p, t, half);
        float delta = a->deltas[wide_delta_index(&a->p, t->batch, t->head, t->row_start + number)];
        bool exists = number == row_number(t, half), empty = stats.reference == RAPT_INFINITY;
        rows.at[half] = own_row{-RAPT_LOG2E * (stats.reference + stats.log_sum),
                                exists && !empty ? delta : 0.0f,
                                exists ? rapt_band_row(&t->band, number) : rapt_interval{0, 0}};
        rows.huge |= !empty && rapt_abs(stats.reference) > RAPT_HUGE_SCORE;
    }
    rows.huge = rapt_any(rows.huge);
    return rows;
}

RAPT_INLINE void hook_row(float *s, float *derivatives, const rapt_problem *p, const tile_record *t,
                          int half, int column) {
    const rapt_scoring how = {p,        RAPT_DEFINED_STEPS, p->scale, 0.0f,
                              t->batch, t->band.shift,      false,    t->band.origin};
    int number = existing_row(t, half), own = column + rapt_thread_column();
    rapt_hook_row hooked = rapt_hook_row_of(&how, t->head, number, rapt_thread_column());
    int present = t->band.columns - own;
    int64_t biases =
        rapt_offset(&p->bias, t->batch, t->row_start + number, t->head, t->column_start + own);
    RAPT_EACH (i, SCORES) {
        if (rapt_sum_half(i) != half) continue;
        int n = rapt_sum_column(i);
        float bias = 0.0f;
        if (BIAS_TYPE && n < present)
            bias = rapt_read(p->bias.data, BIAS_TYPE, biases + n * p->bias.stride[RAPT_LAST_AXIS]);
        rapt_score score = rapt_hook(&how, &hooked, column, n, s[i], 0.0f, bias);
        s[i] = score.value;
        derivatives[i] = score.derivative;
    }
}

/* Turns the products with the keys from `column` on into P. */
RAPT_INLINE void weigh(float *s, float *derivatives, const rapt_problem *p, const tile_record *t,
                       const own_rows *rows, int column) {
    RAPT_EACH (half, RAPT_DEFINED_STEPS ? 2 : 0) hook_row(s, derivatives, p, t, half, column);
    float scale = pending_scale(p, p->scale);
    if (__builtin_expect(rows->huge, 0)) {
        const rapt_row_stats stats[2] = {read_stats(p, t, 0), read_stats(p, t, 1)};
        RAPT_EACH (i, SCORES) {
            float score = rapt_rounded_product(s[i], scale);
            s[i] = RAPT_LOG2E * rapt_log_probability(score, stats[rapt_sum_half(i)]);
        }
    } else {
        RAPT_EACH (i, SCORES)
            s[i] = rapt_fma(s[i], scale * RAPT_LOG2E, rows->at[rapt_sum_half(i)].offset);
    }

    bool whole = rapt_interval_covers(rows->at[0].seen, column, 2 * SCORES) &
                 rapt_interval_covers(rows->at[1].seen, column, 2 * SCORES);
    if (__builtin_expect(rapt_any(!whole), 0)) {
        RAPT_EACH (i, SCORES) {
            int key = column + rapt_thread_column() + rapt_sum_column(i);
            if (!rapt_interval_has(rows->at[rapt_sum_half(i)].seen, key)) s[i] = -RAPT_INFINITY;
        }
    }
    RAPT_EACH (i, SCORES) s[i] = rapt_exp2(s[i]);
}

/* Turns P into what multiplies dP less delta. */
RAPT_INLINE void derive(float *s, const float *derivatives) {
    RAPT_EACH (i, RAPT_DEFINES_DERIVATIVE ? SCORES : 0)
        s[i] = rapt_chained(s[i], s[i], derivatives[i]);
    rapt_pin(s, SCORES);
}

/* Turns that into dS. */
RAPT_INLINE void find_ds(float *s, const float *d_probs, const own_rows *rows) {
    RAPT_EACH (i, SCORES)
        s[i] = rapt_score_gradient(s[i], d_probs[i], rows->at[rapt_sum_half(i)].delta);
}

RAPT_INLINE int staging_at(int warp, int place) {
    return stage_at(STAGES) + (2 * warp + place) * WIDE_WARP_ROWS * RAPT_PANEL_BYTES;
}

/* Puts a warp's rows of a panel in one of its two places. */
RAPT_INLINE void stage_panel(const float *x, int warp, int place) {
    stage_rows(x, WIDE_STEP, TYPE, staging_at(warp, place), WIDE_WARP_ROWS);
}

typedef struct kept_panel {
    int entry, panel;
} kept_panel;

/* Sends both to the workspace. */
RAPT_INLINE void keep(const wide_mapped *kept, int warp, kept_panel first, kept_panel second) {
    rapt_publish_shared();
    rapt_warp_barrier();
    if (!rapt_elect()) return;
    RAPT_EACH (place, 2) {
        kept_panel to = place ? second : first;
        rapt_box_store(
            &kept->map,
            token_corner(kept->axes, to.entry, to.panel, warp * WIDE_WARP_ROWS, WIDE_WARP_ROWS),
            staging_at(warp, place));
    }
    rapt_stores_commit();
}

/* ---- The block ---- */

/* The kernel's own. A record outlasts the loader's reads, since the consumers free it only after
 * its last load. */
RAPT_INLINE void load(const wide_scores_arguments *a);
RAPT_INLINE void consume(const wide_scores_arguments *a, int warp);

RAPT_INLINE void scores(const wide_scores_arguments *a) {
    int warp = start_block(&a->work);
    if (warp >= CONSUMER_WARPS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == CONSUMER_WARPS) find_tiles(a);
        if (warp == CONSUMER_WARPS + 1) load(a);
        if (warp == USHER) usher(&a->work);
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp);
        reclaim_staging();
    }
}

#endif
