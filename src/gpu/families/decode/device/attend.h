/* Attention for a few query rows over many keys, at the memory's speed.
 *
 * Warps form a grid of ROW_WARPS by SIDE_WARPS, and each row of it has 16 query rows. Its warps
 * split a tile's keys to weigh them, trade the weights, and split the value columns to sum.
 *
 * Shared memory (rapt_decode_map) holds the queries, a ring of STAGES tiles of TILE_K keys and
 * values, and what the warps trade. A step has a barrier when its tile has arrived, which also
 * frees the tile before it, one when the rows' maxima are written, and one when the weights are.
 *
 * The kernel's own file first defines the products and the layout that they read:
 *
 *   tile_offset(tile, rows, ...)           as rapt_tile_near, in a tile of `rows` rows
 *   publish_tiles()                        between writing tiles and the barrier
 *   multiply_keys(queries, keys, products) the warp's rows by its own keys
 *   add_values(weights, values, out)       all of a tile's keys, into the warp's own columns */
#ifndef RAPT_KERNELS_DECODE_ATTEND_H
#define RAPT_KERNELS_DECODE_ATTEND_H

#include "gpu/families/decode/device/load.h"
#include "gpu/families/decode/device/softmax.h"

RAPT_INLINE void attend_tile(const rapt_problem *p, const segment *s, warp_state *w,
                             const adjustments *adjust, int stage, int first) {
    bool has_keys = SIDE_WARPS <= KEY_FRAGMENTS || warp_side() < KEY_FRAGMENTS;
    rapt_sum scores[OWN_KEYS];
    if (has_keys) {
        score_keys(p, s, w, adjust, stage, first, scores);
    } else {
        RAPT_EACH (i, RAPT_LANE_ROWS * ROW_SCORES)
            *score_at(scores, i / ROW_SCORES, i % ROW_SCORES) = -RAPT_INFINITY;
    }
    soften(w, &adjust->descale, scores);

    rapt_tile traded = rapt_tile_of(shared_map().weights, TILE_K);
    if (SIDE_WARPS > 1) {
        RAPT_EACH (f, OWN_KEYS) {
            if (has_keys) rapt_store_sum(MATH_TYPE, traded, warp_row(), own_key(f), &scores[f]);
        }
        rapt_barrier();
    }
    rapt_operand weights[KEY_FRAGMENTS];
    RAPT_EACH (k, KEY_FRAGMENTS) {
        weights[k] = SIDE_WARPS > 1 ? rapt_load_a(traded, warp_row(), 16 * k)
                                    : rapt_sum_as_a(MATH_TYPE, &scores[k % OWN_KEYS]);
    }
    add_values(weights, value_tile(stage), w->out);
}

RAPT_INLINE int steps_of(const segment *s) {
    return rapt_ceil_div(s->columns.end - s->columns.begin, TILE_K);
}

RAPT_INLINE void load_first_tiles(const rapt_decode_arguments *a, loader *l, int steps) {
    RAPT_NO_UNROLL
    for (int stage = 0; stage < STAGES - 1; stage++) {
        if (stage < steps) load_tile(&a->problem, find_next_key(a, l), stage);
        rapt_copy_commit();
    }
}

/* Starts loading the queries and, unless they have yet to be chosen, the first tiles. */
RAPT_INLINE loader open_segment(const rapt_decode_arguments *a, const segment *s) {
    const rapt_problem *p = &a->problem;
    const rapt_unit *unit = &s->record.unit;
    int steps = steps_of(s);
    loader l = loader_of(a, s, 0);
    if (steps) load_queries(a, unit, &p->q, (int)p->dim_qk, query_tile());
    if (steps && LATENT) load_queries(a, unit, &p->qv, (int)p->dim_v, latent_query_tile());
    if (SKIPS) {
        rapt_copy_commit();
    } else {
        load_first_tiles(a, &l, steps);
    }
    return l;
}

/* Loads come back in order. Page numbers and masks are therefore fetched ahead of a step's barrier,
 * where they queue behind no tile that the next step could do without. */
RAPT_INLINE void take_steps(const rapt_decode_arguments *a, const segment *s, loader l, route tiles,
                            int steps, warp_state *w) {
    const rapt_problem *p = &a->problem;
    extras fetched;
    fetch_extras(p, s, w, s->columns.begin, &fetched);
    descale_fetch factors;
    start_descales(a, s, &factors);

    int stage = 0, next = s->columns.begin;
    RAPT_NO_UNROLL
    for (int step = 0; step < steps; step++) {
        int first = SKIPS ? next : s->columns.begin + step * TILE_K;
        next = first + advance(&tiles);
        adjustments adjust;
        read_extras(p, s, w, first, &fetched, &adjust);
        fetch_extras(p, s, w, next, &fetched);
        read_descales(&factors, &adjust.descale);
        fetch_descales(a, s, next, &factors);
        found_key found = find_next_key(a, &l);
        if (STAGES == 1) {
            rapt_barrier();
            load_tile(p, found, 0);
            rapt_copy_commit();
        }
        rapt_copy_wait(STAGES > 1 ? STAGES - 2 : 0);
        publish_tiles();
        rapt_barrier();
        if (STAGES > 1) {
            if (step + STAGES - 1 < steps) load_tile(p, found, stage ? stage - 1 : STAGES - 1);
            rapt_copy_commit();
        }
        attend_tile(p, s, w, &adjust, stage, first);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
}

/* The ring fills and drains once for every RAPT_LANES tiles of which any is shown. */
RAPT_INLINE void attend_shown_tiles(const rapt_decode_arguments *a, const segment *s,
                                    warp_state *w) {
    RAPT_NO_UNROLL
    for (int begin = s->columns.begin; begin < s->columns.end; begin += RAPT_LANES * TILE_K) {
        route tiles = shown_tiles(a, s, begin);
        if (!tiles) continue;
        int passed = rapt_lowest_bit(tiles), steps = 0;
        for (route left = tiles; left; left &= left - 1) steps++;
        segment rest = *s;
        rest.columns.begin = begin + passed * TILE_K;
        loader l = loader_of(a, &rest, tiles >> passed);
        load_first_tiles(a, &l, steps);
        take_steps(a, &rest, l, tiles >> passed, steps, w);
        rapt_barrier();
    }
    rapt_copy_wait(0); /* for the queries, if no tile was shown */
}

RAPT_INLINE void attend_segment(const rapt_decode_arguments *a, const segment *s, loader l,
                                warp_state *w) {
    int steps = steps_of(s);
    start_rows(a, s, w);
    if (!steps) return;
    if (SKIPS) {
        attend_shown_tiles(a, s, w);
    } else {
        take_steps(a, s, l, 0, steps, w);
    }
}

/* Writes row r of the warp's sums, times `gain`, to a row whose elements lie `step` apart. */
RAPT_INLINE void store_row(const warp_state *w, int r, float gain, void *row, int type,
                           int64_t step, int dim) {
    /* Two neighbouring columns lie in a pair of fragments, or else in a lane's run. */
    bool neighbours = FP8_CACHE || RAPT_COLUMN_RUN > 1;
    bool wide = neighbours && step == 1 && (uint64_t)row % (2 * rapt_type_size(type)) == 0;
    int own = own_value(0) + PACKING * rapt_lane_column();
    RAPT_EACH (pair, OWN_VALUES * RAPT_LANE_COLUMNS / 2) {
        int f = 2 * pair / (PACKING * RAPT_LANE_COLUMNS) * PACKING;
        int c = 2 * pair / PACKING % RAPT_LANE_COLUMNS;
        int column = own + 16 * f + PACKING * rapt_column_step(c);
        float x = w->out[f].at[r][c] * gain;
        float y = w->out[f + FP8_CACHE].at[r][c + !FP8_CACHE] * gain;
        if (column >= dim) continue;
        if (!wide) {
            rapt_write(row, type, column * step, x);
            rapt_write(row, type, (column + (neighbours ? 1 : 2)) * step, y);
        } else if (type == RAPT_F32) {
            rapt_bytes8 bytes = {{rapt_float_bits(x), rapt_float_bits(y)}};
            *(rapt_bytes8 *)((float *)row + column) = bytes;
        } else {
            *(uint32_t *)((uint16_t *)row + column) = rapt_pack(type, x, y);
        }
    }
}

/* A whole unit goes to the output, and a part of one to its slot of the workspace. */
RAPT_INLINE void store_segment(const rapt_decode_arguments *a, const segment *s,
                               const warp_state *w) {
    const rapt_problem *p = &a->problem;
    const rapt_unit *unit = &s->record.unit;
    int64_t slot = rapt_part_slot(a->splits, rapt_block(), s->record.part);
    bool leads = warp_side() == 0 && rapt_lane_column() == 0;
    if (s->record.parts > 1 && rapt_thread() == 0) a->slots.records[slot] = s->record;
    float sums[RAPT_LANE_ROWS];
    RAPT_EACH (r, RAPT_LANE_ROWS) sums[r] = w->rows[r].sum;
    reduce_rows(sums, false);

    RAPT_EACH (r, RAPT_LANE_ROWS) {
        const row_state *row = &w->rows[r];
        int index = warp_row() + rapt_row(r);
        if (index >= unit->rows) continue;
        if (s->record.parts == 1) {
            float gain = finish_query(p, unit, row->q, row->reference, sums[r], leads);
            int64_t at = rapt_row_offset(&p->out, unit->b, row->q.token, row->q.head);
            store_row(w, r, gain, (char *)p->out.data + at * rapt_type_size(OUT_TYPE), OUT_TYPE,
                      p->out.stride[RAPT_LAST_AXIS], (int)p->dim_v);
            continue;
        }
        int64_t at = slot * a->slots.rows + index;
        store_row(w, r, 1.0f, a->slots.sums + at * DIM_V, RAPT_F32, 1, DIM_V);
        if (leads) {
            a->slots.stats[2 * at] = row->reference;
            a->slots.stats[2 * at + 1] = sums[r];
        }
    }
}

/* Before this, global memory may still be in use by the previous kernel. */
RAPT_INLINE void take_over(const rapt_decode_arguments *a, bool *started) {
    if (*started) return;
    *started = true;
    rapt_await_previous();
    rapt_release_next();
    if (!a->slots.records || rapt_thread()) return;
    RAPT_EACH (part, 2) a->slots.records[rapt_part_slot(a->splits, rapt_block(), part)].parts = 0;
}

/* Whether the lengths differ from the copy that the block was scheduled from. If so the copy is
 * new, and no load of the wrong segment is in flight. */
RAPT_INLINE bool guessed_wrong(const rapt_decode_arguments *a) {
    rapt_barrier();
    if (!block_any(keep_spans(a, true))) return false;
    rapt_copy_wait(0);
    rapt_barrier();
    return true;
}

/* After another kernel, this one's code is in no cache. While the teams find their work, one more
 * block fetches it for them by attending to a single key. Its result goes to a slot that no join
 * reads. */
RAPT_INLINE segment rehearsal(const rapt_decode_arguments *a) {
    rapt_span one = {0, 1, 0};
    rapt_part first_of_two = {{0, 0, 0, 0, 1}, 0, 2};
    segment s = {first_of_two, rapt_band_of(&a->problem, one, one), 0, {0, 1}};
    return s;
}

/* The first segment is scheduled while the previous kernel still runs. Unless that is a side pass,
 * it may yet write the lengths. A block that `guesses` therefore schedules from a copy of them,
 * which it checks while its first tiles load. */
RAPT_INLINE void attend(const rapt_decode_arguments *a) {
    bool rehearses = a->rehearses && rapt_block() == a->teams * a->team_size.value;
    bool started = false, scheduled = rehearses, unchecked = a->guesses && !rehearses;
    if (a->ragged && !a->settled && !a->guesses) take_over(a, &started);
    if (a->ragged && a->settled) rapt_fence();
    if (unchecked) {
        keep_spans(a, false);
        rapt_barrier();
    }
    cursor c = {0, 0, 0, 0};
    RAPT_NO_UNROLL
    for (;;) {
        if (!scheduled) c = a->ragged ? ragged_start(a) : uniform_start(a);
        segment s;
        s.record.unit.rows = 0;
        while (!s.record.unit.rows && c.left > 0 && c.b < a->problem.batch) s = next_segment(a, &c);
        if (rehearses) s = rehearsal(a);
        rehearses = false;
        take_over(a, &started);
        loader l = {0, 0, 0, 0, 0, 0};
        if (s.record.unit.rows) l = open_segment(a, &s);
        scheduled = !unchecked || !guessed_wrong(a);
        unchecked = false;
        if (!scheduled) continue;
        if (!s.record.unit.rows) return;
        warp_state w;
        attend_segment(a, &s, l, &w);
        store_segment(a, &s, &w);
        rapt_barrier();
    }
}

#endif
