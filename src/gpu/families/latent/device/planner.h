/* The planner, one warp that tells the others which tile comes next and where its keys lie. The
 * kernel's own file first defines AT, its map of shared memory. */
#ifndef RAPT_LATENT_PLANNER_H
#define RAPT_LATENT_PLANNER_H

#include "gpu/families/latent/device/arguments.h"
#include "gpu/persistent/device/sums.h"
#include "gpu/side/device/rows.h"
#include "rules/fp8_rows.h"
#include "rules/lists.h"

#define SCORES (LATENT_ROWS / 2) /* a thread's registers for a square of 64 */
#define PANEL_STEPS 4            /* of a product over a panel */

RAPT_INLINE latent_record *record_of(int tile) {
    return (latent_record *)rapt_shared(AT.planner.records) + (uint32_t)tile % LATENT_RECORDS;
}

/* Returns the tile's steps. */
RAPT_INLINE int await_record(int tile) {
    rapt_ring ring = rapt_ring_at(tile, LATENT_RECORDS);
    rapt_wait(AT.planner.record_full + 8 * ring.slot, ring.parity);
    return rapt_uniform(record_of(tile)->steps);
}

RAPT_INLINE void free_record(int tile) {
    rapt_warp_barrier();
    warp_arrive(AT.planner.record_empty + 8 * rapt_ring_at(tile, LATENT_RECORDS).slot);
}

/* Waits until every other warp has finished the tile that had the record. */
RAPT_INLINE latent_record *claim_record(int tile) {
    rapt_ring ring = rapt_ring_at(tile, LATENT_RECORDS);
    rapt_wait(AT.planner.record_empty + 8 * ring.slot, ring.parity ^ 1);
    return record_of(tile);
}

RAPT_INLINE void announce_record(int tile) {
    rapt_warp_barrier();
    warp_arrive(AT.planner.record_full + 8 * rapt_ring_at(tile, LATENT_RECORDS).slot);
}

/* `count` is of all the steps that the block has taken. */
RAPT_INLINE latent_step *step_word(int count) {
    return (latent_step *)rapt_shared(AT.planner.steps) + (uint32_t)count % LATENT_PLACE_SLOTS;
}

RAPT_INLINE rapt_place *places_of(int count) {
    return (rapt_place *)rapt_shared(AT.planner.places) +
           (uint32_t)count % LATENT_PLACE_SLOTS * LATENT_ROWS;
}

RAPT_INLINE const rapt_place *await_places(int count) {
    rapt_ring ring = rapt_ring_at(count, LATENT_PLACE_SLOTS);
    rapt_wait(AT.planner.places_full + 8 * ring.slot, ring.parity);
    return places_of(count);
}

RAPT_INLINE void free_places(int count) {
    rapt_warp_barrier();
    warp_arrive(AT.planner.places_empty + 8 * rapt_ring_at(count, LATENT_PLACE_SLOTS).slot);
}

/* The list of a tile, whose rows are heads of one query. */
RAPT_INLINE const int32_t *list_of(const latent_inputs *in, const rapt_unit *unit) {
    return rapt_list_of(&in->p, unit->b, query_of(in->heads, unit, 0).token, 0);
}

/* The places of a list, less the steps at its end that are only padding. */
RAPT_INLINE int used_places(const rapt_problem *p, const int32_t *list) {
    RAPT_NO_UNROLL
    for (int end = (int)p->index_count; end > 0; end -= 4 * RAPT_LANES) {
        int last = 0;
        RAPT_EACH (i, 4) {
            int n = end - 4 * RAPT_LANES + i * RAPT_LANES + rapt_lane();
            if (n >= 0 && rapt_list_entry(p, list, n) != RAPT_NO_KEY) last = n + 1;
        }
        for (int mask = 1; mask < RAPT_LANES; mask *= 2)
            last = rapt_max(last, (int)rapt_shuffle_xor(last, mask));
        if (last) return last * (int)p->key_block;
    }
    return 0;
}

/* The columns that all, or else any, of a tile's rows see. */
RAPT_INLINE rapt_interval seen_by(const latent_inputs *in, const latent_record *record, bool all) {
    const rapt_unit *unit = &record->part.unit;
    int first = query_of(in->heads, unit, 0).index;
    int tokens = LISTS ? 1 : query_of(in->heads, unit, unit->rows - 1).index + 1 - first;
    return all ? rapt_band_all(&record->band, first, tokens)
               : rapt_band_any(&record->band, first, tokens);
}

/* Fills in what a tile's sequence decides, but for its entry of the cache. */
RAPT_INLINE void describe_sequence(const rapt_problem *p, int b, latent_record *record) {
    rapt_span queries = rapt_query_span(p, b);
    rapt_span keys = rapt_key_span(p, b);
    record->band = rapt_band_of(p, queries, keys);
    record->first_key = keys.start;
    record->part.unit.b = b;
    record->part.unit.kv_head = 0;
    record->part.unit.first_token = queries.start;
}

/* All of a tile's keys. */
RAPT_INLINE rapt_interval all_places(const latent_inputs *in, const latent_record *record) {
    if (LISTS) return rapt_interval{0, used_places(&in->p, list_of(in, &record->part.unit))};
    rapt_interval seen = seen_by(in, record, false);
    if (BOXES && PAGED && seen.begin < seen.end) seen.begin &= -LATENT_ROWS;
    return seen;
}

RAPT_INLINE int steps_over(rapt_interval places) {
    return rapt_ceil_div(rapt_max(places.end - places.begin, 0), LATENT_ROWS);
}

RAPT_INLINE rapt_place place_of_column(const latent_inputs *in, const latent_record *record,
                                       int column) {
    rapt_place place = {column < 0 ? -1 : record->entry, record->first_key + column};
    if (PAGED && column >= 0) {
        int page = rapt_quotient(place.token, in->page_size);
        place.entry = rapt_page(&in->p, record->entry, page);
        place.token -= page * in->page_size.value;
    }
    return place;
}

/* The wideners' own loads do not run far enough ahead to cover a trip to memory. */
RAPT_INLINE void prefetch_key(const latent_inputs *in, rapt_place at) {
    if (!rapt_is_fp8_rows(CACHE_TYPE) || at.entry < 0) return;
    rapt_fp8_row row = rapt_fp8_row_at(&in->p.k, CACHE_TYPE, in->p.page_size, at);
    RAPT_EACH (line, 5) rapt_prefetch(row.narrow + 128 * line);
    rapt_prefetch(row.wide + RAPT_ROW_WIDE_DIM - 1);
    if (CACHE_TYPE == RAPT_ROWS_584) rapt_prefetch(row.scales);
}

/* Lane l finds keys l and l + 32 of each step. Returns the count of steps after this tile. */
RAPT_INLINE int plan_steps(const latent_inputs *in, const latent_record *record, int count) {
    const int32_t *list = LISTS ? list_of(in, &record->part.unit) : 0;
    rapt_interval all = seen_by(in, record, true);
    int end = count + rapt_uniform(record->steps);
    RAPT_NO_UNROLL
    for (int first = record->places.begin; count < end; count++, first += LATENT_ROWS) {
        int columns[2];
        rapt_place places[2];
        RAPT_EACH (half, 2) {
            int place = first + half * RAPT_LANES + rapt_lane();
            columns[half] = place < record->places.end ? place : RAPT_NO_KEY;
            if (LISTS && columns[half] >= 0)
                columns[half] = rapt_listed_column(&in->p, list, place, record->band.columns);
        }
        latent_step step = {{0, 0}, first, 0};
        RAPT_EACH (half, 2) {
            bool seen = rapt_interval_has(all, columns[half]);
            if (LISTS && !seen) columns[half] = RAPT_NO_KEY;
            step.edge |= rapt_any(!seen);
            places[half] = place_of_column(in, record, columns[half]);
        }
        RAPT_EACH (half, 2) step.present[half] = (uint32_t)rapt_ballot(columns[half] >= 0);

        RAPT_EACH (half, 2) prefetch_key(in, places[half]);

        /* The slot's last places have been read. */
        rapt_ring ring = rapt_ring_at(count, LATENT_PLACE_SLOTS);
        rapt_wait(AT.planner.places_empty + 8 * ring.slot, ring.parity ^ 1);
        RAPT_EACH (half, 2) places_of(count)[half * RAPT_LANES + rapt_lane()] = places[half];
        if (rapt_lane() == 0) *step_word(count) = step;
        rapt_warp_barrier();
        warp_arrive(AT.planner.places_full + 8 * ring.slot);
    }
    return count;
}

/* `readers` are the warps that read the places, and `warps` all the block's. */
RAPT_INLINE void set_up_planner(int readers, int warps) {
    rapt_mbarriers_init(AT.planner.places_full, LATENT_PLACE_SLOTS, 1);
    rapt_mbarriers_init(AT.planner.places_empty, LATENT_PLACE_SLOTS, readers);
    rapt_mbarriers_init(AT.planner.record_full, LATENT_RECORDS, 1);
    rapt_mbarriers_init(AT.planner.record_empty, LATENT_RECORDS, warps - 1);
}

#endif
