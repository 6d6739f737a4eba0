/* Backward's scheduler, which finds tiles and loads K and V, and its loader of queries. */
#ifndef RAPT_HOPPER_BACKWARD_LOADERS_H
#define RAPT_HOPPER_BACKWARD_LOADERS_H

#include "gpu/families/hopper/device/backward_chores.h"
#include "gpu/families/hopper/device/mask_walk.h"
#include "gpu/persistent/device/schedule.h"

/* The next ticket is drawn when this many steps are left to load. */
#define CLAIM_AHEAD 2

RAPT_INLINE void describe_tile(const backward_arguments *a, scheduled_work work,
                               backward_record *record) {
    const rapt_problem *p = &a->p;
    rapt_span queries = rapt_query_span(p, work.batch);
    rapt_span keys = rapt_key_span(p, work.batch);
    rapt_band band = rapt_band_transposed(rapt_band_of(p, queries, keys));
    uint32_t splits = unit_splits(a, backward_unit(p, work.batch, work.unit));
    int split = work.split;
    record->band = band;
    record->kv_head = work.unit;
    record->split = split;
    record->splits = splits;
    record->first_key = work.block * TILE_K;
    record->key_start = keys.start;
    record->query_start = queries.start;
    record->query_position = queries.position;
    record->first_block =
        (int)padded_first_block(&p->queries, (int)p->len_q, work.batch, queries.start, TILE_Q);

    /* A pair belongs to the same split in every tile, so a tile waits only for earlier tickets. */
    rapt_interval blocks = rapt_band_tiles(&band, work.block * TILE_K, TILE_K, TILE_Q);
    int below_end = (blocks.end * rapt_group_size(p) + splits - 1 - split) / splits;
    int below_begin = (blocks.begin * rapt_group_size(p) + splits - 1 - split) / splits;
    record->blocks = rapt_max(blocks.end - blocks.begin, 1);
    record->first_pair = (below_end - 1) * splits + split;
    record->candidates = rapt_max(below_end - below_begin, 0);
    if (TIDIES && a->w.lag) describe_chores(a, record);
}

/* Candidate n of a tile. *turn gets how many tiles add to its dQ first. */
RAPT_INLINE backward_step find_step(const backward_arguments *a, const backward_record *record,
                                    int n, int *turn) {
    uint32_t group = rapt_group_size(&a->p);
    uint32_t pair = record->first_pair - n * record->splits;
    if (a->heads_outermost) {
        uint32_t blocks = record->blocks;
        pair = record->first_pair - n % blocks * group - n / blocks;
    }
    int block = pair / group;
    backward_step step = {0, block * TILE_Q, (int)(record->kv_head * group + pair % group)};
    int first_block = ORDERED && a->w.swarm
                          ? swarm_first_block(record->query_start, record->key_start, TILE_Q)
                          : record->first_block;
    step.sum_entry = backward_sum_entry(&a->w, &a->p, record->batch, step.head, first_block, block);
    if (ORDERED) {
        rapt_band band = rapt_band_transposed(record->band);
        rapt_interval tiles = rapt_band_tiles(&band, step.first_row, TILE_Q, TILE_K);
        int own = (uint32_t)record->first_key / TILE_K;
        *turn = own - tiles.begin;
        step.flags =
            (own == tiles.begin ? STEP_OPENS : 0) | (own + 1 == tiles.end ? STEP_CLOSES : 0);
    }
    return step;
}

#define ALL_MASKED (((1 << CONSUMERS) - 1) * (STEP_EDGE | STEP_MASKED))

/* In order, a tile takes its turn even where a mask hides everything. */
RAPT_INLINE int next_candidate(const backward_arguments *a, const backward_record *record,
                               int candidates, mask_walk *w) {
    while (walk_asks(w, candidates)) {
        int turn, own = w->first + rapt_lane(), flags = 0, kinds = 0;
        backward_step step = find_step(a, record, rapt_min(own, candidates - 1), &turn);
        RAPT_EACH (consumer, CONSUMERS) {
            int key = record->key_start + record->first_key + consumer * HOPPER_GROUP_ROWS;
            int kind = rapt_tile_kind(&a->tile_map, record->batch, step.head,
                                      record->query_start + step.first_row, TILE_Q, key,
                                      HOPPER_GROUP_ROWS);
            if (kind != RAPT_TILE_KEEPS) flags |= (STEP_EDGE | STEP_MASKED) << consumer;
            kinds |= kind;
        }
        walk_answer(w, flags, own < candidates && (ORDERED || kinds & RAPT_TILE_KEEPS));
    }
    return walk_step(w, candidates);
}

RAPT_INLINE rapt_corner key_corner(const backward_record *record, map_axes axes, int row) {
    row += record->first_key;
    return token_corner(axes, record->batch, record->kv_head, record->key_start + row,
                        record->band.rows - row);
}

RAPT_INLINE void load_stationary(int tile, bool values, int dim, const tensor_map *map,
                                 map_axes axes) {
    rapt_ring ring = kv_buffer(tile, values);
    int barrier = AT.kv_full + 8 * ring.slot;
    rapt_corner corner = key_corner(record_of(tile), axes, 0);
    /* The consumers' products of an earlier tile may still be reading the buffer. */
    rapt_wait(AT.kv_empty + 8 * ring.slot, ring.parity ^ 1);
    if (!rapt_elect()) return;
    rapt_arrive_expecting(barrier, shared_tile_bytes(TILE_K, dim, 2));
    load_panels(AT.kv + ring.slot * AT.kv_bytes, TILE_K, dim, map, corner, barrier,
                RAPT_EVICT_FIRST);
}

RAPT_INLINE void schedule_tiles(const backward_arguments *a) {
    const ticket_schedule *schedule = &a->schedule;
    schedule_cursor cursor = {0, 0, 0};
    /* A block may wait only for one that is running, and beside another launch most start late. */
    bool draws_first = ORDERED || BESIDE || a->w.lag;
    int ticket = draws_first ? draw_ticket(schedule) : rapt_block();
    for (int tile = 0;; tile++) {
        /* Describe the ticket's tile, once every warp has freed the record's slot. */
        scheduled_work work = find_work(schedule, &a->p, true, &cursor, ticket);
        rapt_ring ring = rapt_ring_at(tile, BACKWARD_RECORDS);
        backward_record *record = record_of(tile);
        rapt_wait(AT.record_empty + 8 * ring.slot, ring.parity ^ 1);
        if (rapt_elect()) {
            record->batch = work.batch;
            if (work.batch >= 0) describe_tile(a, work, record);
        }
        rapt_warp_barrier();
        if (KV_PAIRS == 1 && tile > 0 && work.batch >= 0 && rapt_elect()) {
            prefetch_panels(DIM_QK, &a->k, key_corner(record, a->k_axes, 0));
            if (NEEDS_DS) prefetch_panels(DIM_V, &a->v, key_corner(record, a->v_axes, 0));
        }

        /* Announce it, but not before the unit that is `lag` behind has ended. That unit has made
         * the sums that this tile converts, and cleared those that it adds to. */
        int behind = backward_unit(&a->p, work.batch, work.unit) - a->w.lag;
        if (TIDIES && a->w.lag && work.batch >= 0 && behind >= 0) await_unit(a, behind);
        warp_arrive(AT.record_full + 8 * ring.slot);
        rapt_warp_barrier();
        if (work.batch < 0) return;

        /* Load K and V. */
        load_stationary(tile, false, DIM_QK, &a->k, a->k_axes);
        if (NEEDS_DS) load_stationary(tile, true, DIM_V, &a->v, a->v_axes);

        /* Draw the next ticket only as this tile nears its end, which keeps the blocks even. */
        rapt_wait(AT.record_wanted, tile & 1);
        ticket = draws_first ? draw_ticket(schedule) : next_ticket(schedule, ticket);
    }
}

RAPT_INLINE rapt_corner query_corner(const backward_record *record, const backward_step *step,
                                     map_axes axes) {
    return token_corner(axes, record->batch, step->head, record->query_start + step->first_row,
                        record->band.columns - step->first_row);
}

RAPT_INLINE void load_step(const backward_arguments *a, const backward_record *record,
                           const backward_step *step, int count) {
    rapt_ring ring = rapt_ring_at(count, STAGES);
    int barrier = AT.d_out_full + 8 * ring.slot;
    int q_bytes = AT.q_bytes + AT.bias_bytes;

    /* Load the word, the rows and dO, once the consumers have freed the stage. */
    rapt_wait(AT.d_out_empty + 8 * ring.slot, ring.parity ^ 1);
    if (rapt_elect()) {
        *step_word(count) = *step;
        rapt_arrive_expecting(barrier, AT.d_out_bytes + AT.rows_bytes + (SEPARATE_Q ? 0 : q_bytes));
        rapt_bulk_load(rows_offset(count), a->w.rows + 2 * TILE_Q * row_entry(a, record, step),
                       AT.rows_bytes, barrier);
        load_panels(AT.d_out + ring.slot * AT.d_out_bytes, TILE_Q, DIM_V, &a->d_out,
                    query_corner(record, step, a->d_out_axes), barrier, RAPT_EVICT_NORMAL);
        if (SEPARATE_Q) prefetch_panels(DIM_QK, &a->q, query_corner(record, step, a->q_axes));
    }

    /* Load Q and the bias. A single stage of Q is free only when dK's product has read it. */
    if (SEPARATE_Q) {
        barrier = AT.q_full;
        rapt_wait(AT.q_empty, ring.parity ^ 1);
    }
    if (!rapt_elect()) return;
    if (SEPARATE_Q) rapt_arrive_expecting(barrier, q_bytes);
    load_panels(AT.q + ring.slot * AT.q_bytes, TILE_Q, DIM_QK, &a->q,
                query_corner(record, step, a->q_axes), barrier, RAPT_EVICT_NORMAL);
    if (STAGED_BIAS) {
        rapt_corner corner = query_corner(record, step, a->bias_axes);
        corner.at[0] = record->first_key;
        load_panels(AT.bias + ring.slot * AT.bias_bytes, TILE_Q, TILE_K, &a->bias, corner, barrier,
                    RAPT_EVICT_NORMAL);
    }
}

RAPT_INLINE void load_queries(const backward_arguments *a) {
    int count = 0;
    for (int tile = 0; const backward_record *record = await_record(tile); tile++) {
        int candidates = rapt_uniform(record->candidates);
        /* Lane c holds the queries that see all of consumer c's keys, which must all exist. */
        int first_key = record->first_key + rapt_lane() * HOPPER_GROUP_ROWS;
        rapt_interval all = rapt_band_all(&record->band, first_key, HOPPER_GROUP_ROWS);
        if (first_key + HOPPER_GROUP_ROWS > record->band.rows) all.end = 0;

        mask_walk walk = walk_before(ALL_MASKED);
        if (!candidates) warp_arrive(AT.record_wanted);
        int n =
            candidates ? walk.n = rapt_max(next_candidate(a, record, candidates, &walk), 0) : -1;
        for (bool first = true, wanted = false; n >= 0; n = walk.n, first = false) {
            bool ends = walk_ends_within(&walk, candidates, CLAIM_AHEAD + 1);
            if (!wanted && ends) warp_arrive(AT.record_wanted);
            wanted |= ends;

            /* Tell the consumers what is unusual about the step, and load it. */
            int turn;
            backward_step step = find_step(a, record, n, &turn);
            bool edge = !rapt_interval_covers(all, step.first_row, TILE_Q);
            step.flags |=
                walk.flags | STEP_EDGE * (int)rapt_ballot(rapt_lane() < CONSUMERS && edge);
            bool last = next_candidate(a, record, candidates, &walk) < 0;
            step.flags |= (first ? STEP_FIRST : 0) | (last ? STEP_LAST : 0);
            if (MASKS && last && !wanted) warp_arrive(AT.record_wanted);
            if (DROPOUT) {
                step.dropout_stream = rapt_dropout_of(&a->p, record->batch, step.head).stream;
            }
            load_step(a, record, &step, count++);
        }
        free_record(tile);
    }
}

#endif
