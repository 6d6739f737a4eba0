/* Forward's first two producer warps. The scheduler finds tiles and loads Q. The planner describes
 * each step to the consumers and, unless the copiers do, loads K and V. */
#ifndef RAPT_HOPPER_FORWARD_LOADERS_H
#define RAPT_HOPPER_FORWARD_LOADERS_H

#include "gpu/families/hopper/device/forward_pages.h"
#include "gpu/families/hopper/device/mask_walk.h"
#include "gpu/persistent/device/schedule.h"

/* The next tile is claimed this many steps before it is needed. Sooner would balance worse. */
#define CLAIM_AHEAD 3

/* Describes a tile or, when CHUNKED, the n-th of its chunks that this ticket takes. Returns how
 * many records the ticket has. */
RAPT_INLINE int describe_tile(const forward_arguments *a, scheduled_work work, int n,
                              forward_record *record) {
    const rapt_problem *p = &a->p;
    rapt_span queries = rapt_query_span(p, work.batch);
    rapt_span keys = rapt_key_span(p, work.batch);
    rapt_band band = rapt_band_of(p, queries, keys);
    int first_row = work.block * a->schedule.block_tokens;
    uint32_t parts = CHUNKED ? a->chunks.parts : 1;
    record->band = band;
    record->batch = work.batch;
    record->head = work.unit / parts << a->pack_shift;
    record->first_row = first_row;
    record->query_start = queries.start;
    record->query_position = queries.position;
    record->key_start = keys.start;
    record->entry = rapt_cache_entry(p, work.batch);

    rapt_interval seen = rapt_band_any(&band, first_row, a->schedule.block_tokens);
    int records = 1;
    if (CHUNKED) {
        rapt_interval chunks = chunks_touching(seen, TILE_K);
        int end = chunks.end - (int)(work.unit % parts), chunk = end - 1 - n * (int)parts;
        records = rapt_max((end - chunks.begin + (int)parts - 1) / (int)parts, parts == 1);
        record->chunk = chunk;
        record->opens = parts > 1 || n == 0;
        record->closes = parts == 1 && n + 1 == records;
        seen.begin = rapt_max(seen.begin, chunk_start(rapt_max(chunk, 0), TILE_K));
        seen.end = rapt_min(seen.end, chunk_start(rapt_max(chunk + 1, 0), TILE_K));
    }
    /* A tile that sees nothing takes one step past the last key, and so writes zeros. */
    if (seen.end <= seen.begin) seen.end = (seen.begin = band.columns + TILE_K) + 1;
    int first_column = seen.begin - (uint32_t)seen.begin % a->key_alignment;
    record->first_seen = seen.begin;
    record->first_column = first_column;
    record->steps = rapt_ceil_div(seen.end - first_column, TILE_K);
    return records;
}

RAPT_INLINE rapt_corner query_corner(const forward_arguments *a, const forward_record *record,
                                     int consumer) {
    int row = record->first_row + (consumer * HOPPER_GROUP_ROWS >> a->pack_shift);
    return token_corner(a->q_axes, record->batch, record->head, record->query_start + row,
                        record->band.rows - row);
}

RAPT_INLINE void load_queries(const forward_arguments *a, int tile) {
    const forward_record *record = record_of(tile);
    if (Q_BUFFERS == 1 && tile > 0 && rapt_lane() < CONSUMERS) {
        prefetch_panels(DIM_QK, &a->q, query_corner(a, record, rapt_lane()));
    }
    RAPT_NO_UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        int slot = q_slot(tile, consumer);
        rapt_corner corner = query_corner(a, record, consumer);
        /* The consumer has made the last scores of the tile that had this buffer. */
        rapt_wait(AT.q_empty + 8 * slot, q_parity(tile) ^ 1);
        if (rapt_elect()) {
            rapt_arrive_expecting(AT.q_full + 8 * slot, AT.q_bytes);
            load_panels(AT.q + slot * AT.q_bytes, HOPPER_GROUP_ROWS, DIM_QK, &a->q, corner,
                        AT.q_full + 8 * slot, RAPT_EVICT_FIRST);
        }
    }
}

RAPT_INLINE void schedule_tiles(const forward_arguments *a) {
    schedule_cursor cursor = {0, 0, 0};
    int ticket = rapt_block();
    for (int tile = 0;; ticket = next_ticket(&a->schedule, ticket)) {
        scheduled_work work = find_work(&a->schedule, &a->p, false, &cursor, ticket);
        /* All lanes write the same record, so that its arithmetic takes uniform registers. */
        work = scheduled_work{rapt_uniform(work.batch), rapt_uniform(work.unit),
                              rapt_uniform(work.block), 0};
        for (int n = 0, records = 1; n < records; n++, tile++) {
            record_of(tile)->steps = 0;
            if (work.batch >= 0) records = describe_tile(a, work, n, record_of(tile));
            if (!records) break;
            rapt_warp_barrier();
            warp_arrive(AT.record_full);
            if (work.batch < 0) return;
            load_queries(a, tile);
            /* The other producers have read this record, and are near its last step. */
            rapt_wait(AT.record_wanted, tile & 1);
        }
    }
}

/* Which keys a step takes. `record` is null before the first step. */
typedef struct key_range {
    const forward_record *record;
    int kv_head, column;
    lane_piece piece; /* paged keys in boxes */
    lane_keys places; /* gathered ones */
} key_range;

RAPT_INLINE void load_rows(const forward_arguments *a, key_range keys, landing to,
                           const tensor_map *map, map_axes axes, int barrier) {
    const forward_record *record = keys.record;
    if (PAGED) {
        load_paged(a, record, keys.column, keys.piece, keys.kv_head, to, map, axes, barrier);
        return;
    }
    rapt_corner corner =
        token_corner(axes, record->entry, keys.kv_head, record->key_start + keys.column,
                     record->entry < 0 ? 0 : record->band.columns - keys.column);
    if (!rapt_elect()) return;
    load_panels_of(CACHE_BYTES, to.tile, to.rows, to.dim, map, corner, barrier, RAPT_EVICT_LAST);
}

RAPT_INLINE void load_transposed(const forward_arguments *a, key_range keys, int to, int barrier) {
    const forward_record *record = keys.record;
    int block = (int)padded_first_block(&a->p.keys, (int)a->p.len_k, record->batch,
                                        record->key_start, TILE_K) +
                keys.column / TILE_K;
    rapt_corner corner = {{0, 0, keys.column < record->band.columns ? block : -1, keys.kv_head, 0}};
    if (!rapt_elect()) return;
    load_panels(to, DIM_V, TILE_K, &a->v, corner, barrier, RAPT_EVICT_LAST);
}

/* Makes a tile that the copiers have gathered visible to the products. A copier's own fence would
 * wait for its copies of the next tile. */
RAPT_INLINE void publish_gathered(int landed, rapt_ring ring) {
    rapt_wait(landed + 8 * ring.slot, ring.parity);
    rapt_publish_shared();
}

RAPT_INLINE void load_values(const forward_arguments *a, rapt_ring ring, key_range keys) {
    int barrier = value_barrier(ring.slot);
    if (PLANNER_PUBLISHES) {
        publish_gathered(AT.v_landed, ring);
        warp_arrive(AT.v_full + 8 * ring.slot);
    }
    if (COPIERS_LOAD) return;
    /* The product of values that last read this slot has finished. */
    rapt_wait(AT.v_empty + 8 * ring.slot, ring.parity ^ 1);
    if (GATHERS) {
        gather_rows(&a->gathered_v, DIM_V, keys.places, keys.kv_head, value_landing(ring.slot), 0,
                    barrier);
        return;
    }
    int bytes = CONVERTS ? shared_tile_bytes(TILE_K, DIM_V, 1) : AT.v_bytes;
    if (rapt_elect()) rapt_arrive_expecting(barrier, keys.record ? bytes : 0);
    if (!keys.record) return;
    if (FP8 && !TRANSPOSES) {
        load_transposed(a, keys, value_landing(ring.slot).tile, barrier);
    } else {
        load_rows(a, keys, value_landing(ring.slot), &a->v, a->v_axes, barrier);
    }
}

/* Writes a slot's step word, and tells its barriers what TMA will bring. */
RAPT_INLINE void announce_step(rapt_ring ring, forward_step step, bool loads) {
    int key_bytes =
        loads && !GATHERS && !COPIERS_LOAD ? shared_tile_bytes(TILE_K, DIM_QK, CACHE_BYTES) : 0;
    int bias_bytes = loads ? AT.bias_bytes : 0;
    /* Every consumer has read the slot's last word, keys and bias. */
    rapt_wait(AT.k_empty + 8 * ring.slot, ring.parity ^ 1);
    if (PLANNER_PUBLISHES) publish_gathered(AT.k_landed, ring);
    if (!rapt_elect()) return;
    step.flags ^= lap_stamp(ring.parity);
    *step_in(ring.slot) = step;
    if (WIDENS && !GATHERS && !COPIERS_LOAD)
        rapt_arrive_expecting(AT.k_landed + 8 * ring.slot, key_bytes);
    rapt_arrive_expecting(AT.k_full + 8 * ring.slot, bias_bytes + (WIDENS ? 0 : key_bytes));
}

RAPT_INLINE void load_keys(const forward_arguments *a, rapt_ring ring, key_range keys) {
    int barrier = key_barrier(ring.slot);
    landing to = key_landing(ring.slot);
    if (PLANNER_GATHERS)
        gather_rows(&a->gathered_k, GATHERED_DIM, keys.places, keys.kv_head, to, 0, barrier);
    if (!GATHERS && !COPIERS_LOAD) load_rows(a, keys, to, &a->k, a->k_axes, barrier);
}

/* The pages of a step, which the planner fetches during the step before. */
RAPT_INLINE lane_keys fetch_step(const forward_arguments *a, const table_row *table, int column) {
    if (PLANNER_GATHERS) return fetch_pages(a, table, column);
    return lane_keys{{PAGED && !COPIERS_LOAD ? fetch_piece(a, table, column, 0) : 0}};
}

RAPT_INLINE void load_bias(const forward_arguments *a, const forward_record *record, int column,
                           int slot) {
    rapt_corner corner = token_corner(a->bias_axes, record->batch, record->head,
                                      record->query_start + record->first_row,
                                      record->band.rows - record->first_row);
    corner.at[0] = column;
    if (!rapt_elect()) return;
    load_panels(AT.bias + slot * AT.bias_bytes, TILE_Q, TILE_K, &a->bias, corner,
                AT.k_full + 8 * slot, RAPT_EVICT_NORMAL);
}

/* The keys that all, and that any, of a consumer's rows see. Lane c keeps consumer c's in shared
 * memory, as this warp has few registers. */
RAPT_INLINE rapt_interval *own_views(void) {
    return (rapt_interval *)rapt_shared(AT.views) + 2 * rapt_min(rapt_lane(), CONSUMERS - 1);
}

RAPT_INLINE void write_views(const forward_arguments *a, const forward_record *record) {
    int tokens = HOPPER_GROUP_ROWS >> a->pack_shift;
    int first_row = record->first_row + rapt_lane() * tokens;
    if (rapt_lane() < CONSUMERS) {
        own_views()[0] = rapt_band_all(&record->band, first_row, tokens);
        own_views()[1] = rapt_band_any(&record->band, first_row, tokens);
    }
    rapt_warp_barrier();
}

RAPT_INLINE int consumer_flags(int column) {
    rapt_interval all = own_views()[0];
    rapt_interval any = own_views()[1];
    bool consumer = rapt_lane() < CONSUMERS;
    int edge = (int)rapt_ballot(consumer && !rapt_interval_covers(all, column, TILE_K));
    int hidden = (int)rapt_ballot(consumer && (any.end <= column || any.begin >= column + TILE_K));
    return (edge | hidden) * STEP_EDGE | hidden * STEP_HIDDEN;
}

RAPT_INLINE int step_column(const forward_record *record, int n) {
    return record->first_column + n * TILE_K;
}

#define ALL_CONSUMERS ((1 << CONSUMERS) - 1)
#define WHOLLY_HIDDEN (ALL_CONSUMERS * (STEP_EDGE | STEP_HIDDEN | STEP_MASKED))

/* What the masks do to each consumer in step n of a tile, counted from its first key. */
RAPT_INLINE int mask_flags(const forward_arguments *a, const forward_record *record, int n) {
    int flags = 0;
    RAPT_EACH (consumer, CONSUMERS) {
        int token = record->query_start + record->first_row + consumer * HOPPER_GROUP_ROWS;
        int kind =
            rapt_tile_kind(&a->tile_map, record->batch, record->head, token, HOPPER_GROUP_ROWS,
                           record->key_start + step_column(record, n), TILE_K);
        if (kind != RAPT_TILE_KEEPS) flags |= (STEP_EDGE | STEP_MASKED) << consumer;
        if (!(kind & RAPT_TILE_KEEPS)) flags |= STEP_HIDDEN << consumer;
    }
    return flags;
}

RAPT_INLINE bool meets_drafts(const forward_arguments *a, const forward_record *record,
                              int column) {
    rapt_interval drafts = rapt_draft_columns(&a->p, record->band.rows, record->band.columns);
    return rapt_interval_meets(drafts, column, TILE_K);
}

/* The last step before step n that the masks do not hide, or -1. Candidates count from the last. */
RAPT_INLINE int step_before(const forward_arguments *a, const forward_record *record, int n,
                            mask_walk *w) {
    if (!MASKS) return n - 1;
    int steps = rapt_uniform(record->steps);
    while (walk_asks(w, steps)) {
        int own = steps - 1 - w->first - rapt_lane();
        int flags = own < 0 ? WHOLLY_HIDDEN : mask_flags(a, record, own);
        walk_answer(w, flags, flags != WHOLLY_HIDDEN);
    }
    return walk_step(w, steps) < 0 ? -1 : steps - 1 - w->n;
}

RAPT_INLINE int first_step(const forward_arguments *a, const forward_record *record, int steps,
                           mask_walk *w) {
    *w = walk_before(WHOLLY_HIDDEN);
    return rapt_max(step_before(a, record, steps, w), 0);
}

/* Carries fall at fixed keys, wherever a tile starts, so that a row's bits are its own. */
RAPT_INLINE bool carry_between(int column, int other) {
    const uint32_t keys = rapt_max(CARRY_STEPS, 1) * TILE_K;
    return column / keys != other / keys;
}

/* A slot of the ring holds one step's keys and the previous step's values. Keys run from last to
 * first: nearby ones tend to score highest, so the references seldom move again. */
RAPT_INLINE void plan_steps(const forward_arguments *a) {
    rapt_ring ring = {0, 0};
    key_range values = {};
    RAPT_EACH (n, LANE_KEYS) values.places.of[n] = -1;
    for (int tile = 0;; tile++) {
        /* The scheduler has described the tile. */
        rapt_wait(AT.record_full, tile & 1);
        const forward_record *record = record_of(tile);
        int steps = rapt_uniform(record->steps);
        if (!steps) break;
        int kv_head = kv_head_of(&a->p, record->head);
        write_views(a, record);

        mask_walk walk;
        int first = first_step(a, record, steps, &walk);
        float scale =
            CACHE_BYTES == 1 ? rapt_score_scale(&a->p, record->batch, kv_head) : a->p.scale;
        int unfolded = scale_folds(pending_scale(&a->p, scale)) ? 0 : STEP_UNFOLDED;
        table_row table = table_row_of(&a->p, record, GATHERS ? 1 : a->piece_keys);
        lane_keys pages = fetch_step(a, &table, step_column(record, first));
        bool wanted = false;
        int carry_flag = 0;
        RAPT_NO_UNROLL
        for (int n = first, next; n >= 0; n = next) {
            /* 1. Near the end of the tile, ask for the next. */
            forward_step step = {walk.flags, step_column(record, n)};
            next = step_before(a, record, n, &walk);
            bool ends = MASKS ? walk_ends_within(&walk, steps, CLAIM_AHEAD) : next < CLAIM_AHEAD;
            if (!wanted && ends) warp_arrive(AT.record_wanted);
            wanted = ends;

            /* 2. Work out what the consumers must do besides a plain step. */
            step.flags |= (n == first ? STEP_FIRST : 0) | (next < 0 ? STEP_LAST : 0) | unfolded |
                          consumer_flags(step.column) | carry_flag;
            /* A step's values are added during the next one. */
            carry_flag = CARRY_STEPS && n != first && carry_between(values.column, step.column)
                             ? STEP_CARRIES
                             : 0;
            if (DRAFT_MASK && meets_drafts(a, record, step.column))
                step.flags |= ALL_CONSUMERS * STEP_EDGE;

            /* 3. Find the keys, and start fetching the pages of the next step. */
            key_range keys = {record, kv_head, step.column};
            lane_keys value_places = keys.places;
            if (PLANNER_GATHERS) {
                place_keys(a, &table, step.column, pages, &keys.places, &value_places);
            } else if (PAGED && !COPIERS_LOAD) {
                keys.piece = place_piece(a, &table, step.column, 0, pages.of[0]);
            }
            pages = fetch_step(a, &table, step.column + (rapt_max(next, 0) - n) * TILE_K);

            /* 4. Fill a slot. */
            announce_step(ring, step, true);
            load_keys(a, ring, keys);
            if (STAGED_BIAS) load_bias(a, record, step.column, ring.slot);
            load_values(a, ring, values);
            values = keys;
            values.places = value_places;
            rapt_ring_advance(&ring, STAGES);
        }
    }
    announce_step(ring, forward_step{STEP_END, 0}, false);
    if (PLANNER_GATHERS) rapt_arrive_after_copies(AT.k_landed + 8 * ring.slot);
    load_values(a, ring, values);
}

#endif
