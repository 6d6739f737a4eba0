/* Forward's last two producer warps, the copiers, which do what TMA cannot. With GATHERS they copy
 * K and V key by key, for pages too small for boxes. They also widen an fp8 cache for 16-bit
 * queries, and transpose V for fp8 queries.
 *
 * A tile completes a "landed" barrier when it is in shared memory as the cache stores it, whether
 * the copiers or the planner's TMA brought it. The copiers then convert it, make it visible to the
 * products, and arrive on its "full" barrier. */
#ifndef RAPT_HOPPER_FORWARD_COPIERS_H
#define RAPT_HOPPER_FORWARD_COPIERS_H

#include "gpu/families/hopper/device/forward_conversions.h"
#include "gpu/families/hopper/device/forward_loaders.h"

/* Each lane finds this many of its copier's keys. */
#define LANE_KEYS ((COPIER_KEYS + RAPT_LANES - 1) / RAPT_LANES)

/* Where a lane's keys of one step lie. A key that must read as zeros has an entry of -1. */
typedef struct lane_keys {
    rapt_place places[LANE_KEYS];
    int kv_head;
} lane_keys;

/* No table entry is read for a key that the tile cannot see: its page may have been freed. */
RAPT_INLINE lane_keys find_lane_keys(const forward_arguments *a, const forward_record *record,
                                     int step, int copier) {
    lane_keys keys;
    keys.kv_head = kv_head_of(&a->p, record->head);
    RAPT_EACH (n, LANE_KEYS) {
        int row = n * RAPT_LANES + rapt_lane();
        int column = record->first_column + step * TILE_K + copier * COPIER_KEYS + row;
        bool seen = column >= record->first_seen && column < record->band.columns;
        keys.places[n] = rapt_place{-1, 0};
        if (seen && row < COPIER_KEYS) keys.places[n] = piece_place(a, record, column);
    }
    return keys;
}

/* Eight lanes copy a panel's 128 bytes of one key, from the address that one lane worked out. */
RAPT_INLINE void gather_rows(const rapt_tensor *from, int dim, const lane_keys *keys, landing to,
                             int copier) {
    int lane = rapt_thread_anew() & 31;
    int own_rows = to.tile + copier * COPIER_KEYS * RAPT_PANEL_BYTES;
    int bytes_left = dim * CACHE_BYTES - 16 * (lane & 7);
    RAPT_EACH (n, LANE_KEYS) {
        rapt_place place = keys->places[n];
        int64_t offset = rapt_row_offset(from, place.entry, place.token, keys->kv_head);
        uint64_t found =
            place.entry < 0 ? 0 : (uint64_t)from->data + (uint64_t)offset * CACHE_BYTES;
        RAPT_EACH (pass, rapt_min(COPIER_KEYS - n * RAPT_LANES, RAPT_LANES) / 4) {
            int finder = 4 * pass + (lane >> 3);
            uint64_t high = rapt_shuffle((uint32_t)(found >> 32), finder);
            uint64_t row = high << 32 | rapt_shuffle((uint32_t)found, finder);
            int at = own_rows + (n * RAPT_LANES + pass / 2 * 8) * RAPT_PANEL_BYTES +
                     rapt_tile_offset(0, finder & 7, lane & 7);
            RAPT_EACH (panel, hopper_panels(to.dim, CACHE_BYTES)) {
                bool padded = (panel + 1) * RAPT_PANEL_BYTES > to.dim * CACHE_BYTES - 32;
                bool inside = !padded || panel * RAPT_PANEL_BYTES < bytes_left;
                uint64_t address = row + (uint32_t)(16 * (lane & 7)) + panel * RAPT_PANEL_BYTES;
                rapt_copy_async(at + panel * to.rows * RAPT_PANEL_BYTES, (const void *)address,
                                row && inside);
            }
        }
    }
}

RAPT_INLINE void hand_over(int full) {
    rapt_publish_shared();
    rapt_warp_barrier();
    warp_arrive(full);
}

RAPT_INLINE void finish_keys(rapt_ring ring, int copier) {
    rapt_wait(AT.k_landed + 8 * ring.slot, ring.parity);
    if (WIDENS) widen_tile(key_landing(ring.slot), TYPE, copier);
    hand_over(AT.k_full + 8 * ring.slot);
}

RAPT_INLINE void finish_values(rapt_ring ring, int copier) {
    rapt_wait(AT.v_landed + 8 * ring.slot, ring.parity);
    if (WIDENS) widen_tile(value_landing(ring.slot), VALUE_TYPE, copier);
    RAPT_EACH (each, FP8 ? COPIERS : 0) {
        if (copier == each) transpose_tile(value_landing(ring.slot).tile, each);
    }
    hand_over(AT.v_full + 8 * ring.slot);
}

/* The steps of all tiles, in the planner's order. */
typedef struct step_walk {
    int tile, step; /* a step of -1 has run off its tile, or all tiles */
} step_walk;

RAPT_INLINE void walk_on(const forward_arguments *a, step_walk *walk) {
    if (walk->step >= 0) walk->step = step_before(a, record_of(walk->tile), walk->step);
    if (walk->step >= 0) return;
    rapt_wait(AT.record_full, ++walk->tile & 1);
    int steps = rapt_uniform(record_of(walk->tile)->steps);
    if (!steps) return;
    /* The scheduler may not complete that barrier again until every waiter has seen it. */
    warp_arrive(AT.record_wanted);
    walk->step = rapt_max(step_before(a, record_of(walk->tile), steps), 0);
}

/* A slot holds one step's keys and the previous step's values, so there is one more slot to fill
 * than there are steps. While gathered keys are in flight the previous slot's values are finished,
 * and while its values are in flight, its keys. */
RAPT_INLINE void copy_tiles(const forward_arguments *a, int copier) {
    RAPT_ASSUME(COPIER_KEYS % 8 == 0, "a copier's rows start where the swizzle repeats");
    const rapt_problem *p = &a->p;
    step_walk walk = {-1, -1};
    lane_keys values;
    values.kv_head = 0;
    RAPT_EACH (n, LANE_KEYS) values.places[n] = rapt_place{-1, 0};
    RAPT_NO_UNROLL
    for (int use = 0;; use++) {
        rapt_ring ring = rapt_ring_at(use, STAGES);
        walk_on(a, &walk);
        lane_keys keys = values;
        if (GATHERS) {
            if (walk.step >= 0) keys = find_lane_keys(a, record_of(walk.tile), walk.step, copier);
            /* The product of scores that last read this slot has finished. */
            rapt_wait(AT.k_empty + 8 * ring.slot, ring.parity ^ 1);
            if (walk.step >= 0) {
                gather_rows(&p->k, (int)p->dim_qk, &keys, key_landing(ring.slot), copier);
            }
            rapt_arrive_after_copies(AT.k_landed + 8 * ring.slot);
            if (use) finish_values(rapt_ring_at(use - 1, STAGES), copier);
            /* And so has the product of values. */
            rapt_wait(AT.v_empty + 8 * ring.slot, ring.parity ^ 1);
            gather_rows(&p->v, (int)p->dim_v, &values, value_landing(ring.slot), copier);
            rapt_arrive_after_copies(AT.v_landed + 8 * ring.slot);
        }
        if (COPIERS_TAKE_K) finish_keys(ring, copier);
        if (!GATHERS || walk.step < 0) finish_values(ring, copier);
        if (walk.step < 0) return;
        values = keys;
    }
}

#endif
