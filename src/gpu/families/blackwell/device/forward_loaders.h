/* Forward's scheduler, which describes tiles and loads Q, and its loaders of K and of V. */
#ifndef RAPT_BLACKWELL_FORWARD_LOADERS_H
#define RAPT_BLACKWELL_FORWARD_LOADERS_H

#include "gpu/families/blackwell/device/forward_common.h"

RAPT_INLINE tile_record describe_tile(const blackwell_forward_arguments *a, scheduled_work work) {
    const rapt_problem *p = &a->p;
    /* The issuer takes one more step after the last tile, in which neither half has scores. */
    tile_record r = {{}, work.batch, work.unit << a->pack_shift, 0, 0, 0, {0, 1}};
    if (work.batch < 0) return r;
    rapt_span queries = rapt_query_span(p, work.batch), keys = rapt_key_span(p, work.batch);
    r.band = rapt_band_of(p, queries, keys);
    r.first_row = work.block * a->schedule.block_tokens;
    r.row_start = queries.start;
    r.column_start = keys.start;
    r.entry = rapt_cache_entry(p, work.batch);

    /* Rows that see nothing still take a step, and so get zeros. A tile of them loads no key. */
    rapt_interval seen = rapt_band_any(&r.band, r.first_row, a->schedule.block_tokens);
    if (seen.end <= seen.begin) seen.end = (seen.begin = r.band.columns + TILE) + 1;
    r.first_seen = seen.begin;
    r.steps = rapt_tiles_touching(seen, TILE);
    RAPT_EACH (half, HALVES) {
        int first = query_of(a, &r, half, 0);
        rapt_interval own = rapt_band_any(&r.band, first, TILE >> a->pack_shift);
        r.halves[half] = rapt_tiles_touching(own, TILE);
        if (first < r.band.rows && !has_steps(r.halves[half]))
            r.halves[half] = rapt_interval{r.steps.begin, r.steps.begin + 1};
    }
    return r;
}

/* `parities` has a bit for each half. */
RAPT_INLINE void load_queries(const blackwell_forward_arguments *a, const tile_record *record,
                              int *parities) {
    RAPT_NO_UNROLL
    for (int half = 0; half < HALVES && has_steps(record->halves[half]); half++) {
        rapt_corner corner = query_corner(a, a->q_axes, record, half, 0);
        /* There is one buffer, so L2 has to hide the wait for memory. */
        rapt_corner panel = corner;
        panel.at[0] = rapt_lane() * RAPT_PANEL_BYTES / ELEMENT_BYTES;
        if (panel.at[0] < DIM_QK) rapt_box_prefetch(&a->q, panel);
        /* The last scores of the tile before have been made. */
        rapt_wait(Q_EMPTY + 8 * half, (*parities >> half & 1) ^ 1);
        *parities ^= 1 << half;
        if (rapt_elect()) {
            rapt_arrive_expecting(Q_FULL + 8 * half, AT.qk_bytes);
            load_panels_of(ELEMENT_BYTES, AT.q + half * AT.qk_bytes, TILE, DIM_QK, &a->q, corner,
                           Q_FULL + 8 * half, RAPT_EVICT_FIRST);
        }
    }
}

RAPT_INLINE void schedule_tiles(const blackwell_forward_arguments *a) {
    work_source source = {};
    for (int tile = 0, parities = 0;; tile++) {
        tile_record record =
            describe_tile(a, claim_work(&a->schedule, &a->p, false, &source, tile));
        publish_record(tile, &record);
        if (record.batch < 0) return;
        load_queries(a, record_of(tile), &parities);
    }
}

/* The box of the keys from `column` on. If they are paged, it lies in one page, and the table is
 * not read for keys before the tile's first: their pages may have been freed. */
RAPT_INLINE rapt_corner key_corner(const blackwell_forward_arguments *a, map_axes axes,
                                   const tile_record *record, int kv_head, int column) {
    rapt_place place = {record->entry, record->column_start + column};
    int keys = record->band.columns - column;
    if (PAGED) {
        bool needed = keys > 0 && column + a->piece_keys > record->first_seen;
        place.entry =
            needed ? rapt_page(&a->p, place.entry, rapt_quotient(place.token, a->page_size)) : -1;
        place.token = rapt_remainder(place.token, a->page_size);
        keys = rapt_min(keys, a->piece_keys);
    }
    return token_corner(axes, place.entry, kv_head, place.token, place.entry < 0 ? 0 : keys);
}

/* Each lane starts the boxes of one piece at a time. */
RAPT_INLINE void load_step(const blackwell_forward_arguments *a, bool values,
                           const tile_record *record, int kv_head, int step, rapt_ring ring) {
    const int bytes = values ? AT.v_bytes : AT.qk_bytes, piece = PAGED ? a->piece_keys : TILE;
    const int full = (values ? V_FULL : K_FULL) + 8 * ring.slot;
    const int buffer = (values ? AT.v : AT.k) + ring.slot * bytes;
    RAPT_NO_UNROLL
    for (int first = 0; first < TILE; first += RAPT_LANES * piece) {
        int row = PAGED ? first + rapt_lane() * piece : 0;
        rapt_corner corner = key_corner(a, values ? a->v_axes : a->k_axes, record, kv_head,
                                        row < TILE ? step * TILE + row : record->band.columns);
        if (!first) {
            /* The products that read this buffer last have finished. */
            rapt_wait((values ? V_EMPTY : K_EMPTY) + 8 * ring.slot, ring.parity ^ 1);
            if (rapt_elect()) rapt_arrive_expecting(full, bytes);
            rapt_warp_barrier();
        }
        if (PAGED ? row < TILE : rapt_elect()) {
            load_panels_of(ELEMENT_BYTES, buffer + row * RAPT_PANEL_BYTES, TILE,
                           values ? DIM_V : DIM_QK, values ? &a->v : &a->k, corner, full,
                           RAPT_EVICT_LAST);
        }
    }
}

/* Keys run from last to first: nearby ones tend to score highest, so references seldom move again.
 */
RAPT_INLINE void load_tiles(const blackwell_forward_arguments *a, bool values) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        const tile_record *record = record_of(tile);
        rapt_interval steps = uniform_interval(record->steps);
        int kv_head = kv_head_of(&a->p, record);
        RAPT_NO_UNROLL
        for (int step = steps.end - 1; step >= steps.begin; step--) {
            if (!values && step == rapt_min(steps.begin + CLAIM_AHEAD, steps.end) - 1)
                warp_arrive(RECORD_WANTED);
            load_step(a, values, record, kv_head, step, ring);
            rapt_ring_advance(&ring, values ? V_STAGES : K_STAGES);
        }
    }
}

#endif
