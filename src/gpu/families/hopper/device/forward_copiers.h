/* The producer warps that do what TMA cannot. Converters widen an fp8 cache for 16-bit queries, or
 * transpose V for fp8 queries. They are the wideners, if there are any, or else the two copiers.
 * Copiers that do not convert load paged keys, which is too much work for the planner alone.
 *
 * A tile that needs such work completes a "landed" barrier when it is in shared memory as the cache
 * stores it. Whoever did not load it waits for that, makes it visible to the products, and arrives
 * on its "full" barrier. */
#ifndef RAPT_HOPPER_FORWARD_COPIERS_H
#define RAPT_HOPPER_FORWARD_COPIERS_H

#include "gpu/families/hopper/device/forward_conversions.h"
#include "gpu/families/hopper/device/forward_loaders.h"

/* Gathered copies tell only of themselves, and not that their warp found the buffer free. */
RAPT_INLINE void await_landing(int empty, int landed, rapt_ring ring) {
    if (GATHERS) rapt_wait(empty + 8 * ring.slot, ring.parity ^ 1);
    rapt_wait(landed + 8 * ring.slot, ring.parity);
}

RAPT_INLINE void hand_over(int full) {
    rapt_publish_shared();
    rapt_warp_barrier();
    warp_arrive(full);
}

/* Converts one slot after another, and returns after the one whose step word says that it is the
 * last. That word is safe to read until this warp hands on the slot's values. */
RAPT_INLINE void convert_tiles(int converter) {
    RAPT_NO_UNROLL
    for (rapt_ring ring = {0, 0};; rapt_ring_advance(&ring, STAGES)) {
        if (CONVERTERS_PASS_K) {
            await_landing(AT.k_empty, AT.k_landed, ring);
            if (WIDENS) widen_tile(key_landing(ring.slot), TYPE, converter);
            hand_over(AT.k_full + 8 * ring.slot);
        }
        await_landing(AT.v_empty, AT.v_landed, ring);
        if (WIDENS) widen_tile(value_landing(ring.slot), VALUE_TYPE, converter);
        RAPT_EACH (each, TRANSPOSES ? CONVERTERS : 0) {
            if (converter == each) transpose_tile(value_landing(ring.slot).tile, each);
        }
        int flags = await_step(ring);
        hand_over(AT.v_full + 8 * ring.slot);
        if (flags & STEP_END) return;
    }
}

/* The record of a copier's next tile, or null. It goes through the same steps as the planner. */
RAPT_INLINE const forward_record *await_tile(const forward_arguments *a, int tile, int *first,
                                             mask_walk *walk) {
    rapt_wait(AT.record_full, tile & 1);
    const forward_record *record = record_of(tile);
    int steps = rapt_uniform(record->steps);
    if (!steps) return 0;
    /* The scheduler must not complete that barrier again until every waiter has seen it. */
    warp_arrive(AT.record_wanted);
    *first = first_step(a, record, steps, walk);
    return record;
}

/* Waits until the last product to read a slot has finished, and tells its barrier what will come.
 */
RAPT_INLINE int claim_buffer(bool values, rapt_ring ring, int bytes) {
    int barrier = values ? value_barrier(ring.slot) : key_barrier(ring.slot);
    rapt_wait((values ? AT.v_empty : AT.k_empty) + 8 * ring.slot, ring.parity ^ 1);
    if (rapt_elect()) rapt_arrive_expecting(barrier, bytes);
    return barrier;
}

/* One copier starts the boxes of K, and the other those of V. The first slot has no values, and the
 * last no keys. `values` is a constant. */
RAPT_INLINE void load_boxes(const forward_arguments *a, bool values) {
    rapt_ring ring = {0, 0};
    if (values) {
        claim_buffer(values, ring, 0);
        rapt_ring_advance(&ring, STAGES);
    }
    mask_walk walk;
    for (int tile = 0, n; const forward_record *record = await_tile(a, tile, &n, &walk); tile++) {
        table_row table = table_row_of(&a->p, record, a->piece_keys);
        int kv_head = kv_head_of(&a->p, record->head), first_column = record->first_column;
        int page = fetch_piece(a, &table, first_column + n * TILE_K, 0);
        RAPT_NO_UNROLL
        while (n >= 0) {
            int column = first_column + n * TILE_K;
            lane_piece piece = place_piece(a, &table, column, 0, page);
            n = step_before(a, record, n, &walk);
            page = fetch_piece(a, &table, first_column + rapt_max(n, 0) * TILE_K, 0);
            landing to = values ? value_landing(ring.slot) : key_landing(ring.slot);
            int barrier =
                claim_buffer(values, ring, shared_tile_bytes(TILE_K, to.dim, CACHE_BYTES));
            load_paged(a, record, column, piece, kv_head, to, values ? &a->v : &a->k,
                       values ? a->v_axes : a->k_axes, barrier);
            rapt_ring_advance(&ring, STAGES);
        }
    }
    if (!values) claim_buffer(values, ring, 0);
}

/* A slot takes one step's keys and the previous step's values. */
typedef struct gathering {
    int first_row, kv_head;
    rapt_ring ring;
    lane_keys values;
} gathering;

RAPT_INLINE void gather_values(const forward_arguments *a, gathering *g) {
    /* The product of values that last read this slot has finished. */
    rapt_wait(AT.v_empty + 8 * g->ring.slot, g->ring.parity ^ 1);
    gather_rows(&a->gathered_v, DIM_V, g->values, g->kv_head, value_landing(g->ring.slot),
                g->first_row, AT.v_landed + 8 * g->ring.slot);
    rapt_ring_advance(&g->ring, STAGES);
}

/* Each copier gathers half of the rows of K and of V. */
RAPT_INLINE void gather_tiles(const forward_arguments *a, int copier) {
    gathering g = {copier * COPIER_KEYS, 0, {0, 0}};
    RAPT_EACH (n, LANE_KEYS) g.values.of[n] = -1;
    mask_walk walk;
    for (int tile = 0, n; const forward_record *record = await_tile(a, tile, &n, &walk); tile++) {
        table_row table = table_row_of(&a->p, record, 1);
        int kv_head = kv_head_of(&a->p, record->head), own = record->first_column + g.first_row;
        lane_keys pages = fetch_pages(a, &table, own + n * TILE_K);
        RAPT_NO_UNROLL
        while (n >= 0) {
            lane_keys keys, values;
            place_keys(a, &table, own + n * TILE_K, pages, &keys, &values);
            n = step_before(a, record, n, &walk);
            pages = fetch_pages(a, &table, own + rapt_max(n, 0) * TILE_K);
            /* The product of scores that last read this slot has finished. */
            rapt_wait(AT.k_empty + 8 * g.ring.slot, g.ring.parity ^ 1);
            gather_rows(&a->gathered_k, GATHERED_DIM, keys, kv_head, key_landing(g.ring.slot),
                        g.first_row, AT.k_landed + 8 * g.ring.slot);
            gather_values(a, &g);
            g.values = values;
            g.kv_head = kv_head;
        }
    }
    /* The last slot has no keys, but the planner waits for them like any others. */
    rapt_wait(AT.k_empty + 8 * g.ring.slot, g.ring.parity ^ 1);
    rapt_arrive_after_copies(AT.k_landed + 8 * g.ring.slot);
    gather_values(a, &g);
}

#endif
