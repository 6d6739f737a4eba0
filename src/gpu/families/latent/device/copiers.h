/* The copiers, three warps that gather rows into the rings. A tile's queries pass through the same
 * rings, ahead of its keys. */
#ifndef RAPT_LATENT_COPIERS_H
#define RAPT_LATENT_COPIERS_H

#include "gpu/families/latent/device/gather.h"

#define WIDENS (CACHE_TYPE != TYPE)

/* An arrival that follows copies orders nothing else. So where they bring the keys, one more
 * arrival at the front's barrier passes on that the step's word is written. */
#define GATHERS (!BOXES && !WIDENS)

/* A place in both rings. */
typedef struct ring_pair {
    rapt_ring front, back;
} ring_pair;

RAPT_INLINE void advance_rings(ring_pair *rings) {
    rapt_ring_advance(&rings->front, FRONT_STAGES);
    rapt_ring_advance(&rings->back, LATENT_BACK_STAGES);
}

/* Where a panel of a row lies. */
RAPT_INLINE int panel_at(ring_pair rings, int panel) {
    if (panel < LATENT_BACK_PANELS)
        return AT.back + rings.back.slot * AT.back_bytes + panel * LATENT_PANEL_BYTES;
    return AT.front + rings.front.slot * AT.front_bytes +
           (panel - LATENT_BACK_PANELS) * LATENT_PANEL_BYTES;
}

RAPT_INLINE int full_barrier(ring_pair rings, bool front) {
    return front ? AT.front_full + 8 * rings.front.slot : AT.back_full + 8 * rings.back.slot;
}

RAPT_INLINE int empty_barrier(ring_pair rings, bool front) {
    return front ? AT.front_empty + 8 * rings.front.slot : AT.back_empty + 8 * rings.back.slot;
}

RAPT_INLINE void await_full(ring_pair rings, bool front) {
    rapt_wait(full_barrier(rings, front), front ? rings.front.parity : rings.back.parity);
}

/* The products that read the slot's last rows have finished. */
RAPT_INLINE void await_empty(ring_pair rings, bool front) {
    rapt_wait(empty_barrier(rings, front), (front ? rings.front.parity : rings.back.parity) ^ 1);
}

/* `readers` are the warps that free each slot. */
RAPT_INLINE void set_up_rings(int readers) {
    const int arrivals = LATENT_COPIERS * RAPT_LANES + (WIDENS ? 4 : 0); /* see wideners.h */
    rapt_mbarriers_init(AT.front_full, FRONT_STAGES, arrivals + GATHERS);
    rapt_mbarriers_init(AT.front_empty, FRONT_STAGES, readers);
    rapt_mbarriers_init(AT.back_full, LATENT_BACK_STAGES, arrivals);
    rapt_mbarriers_init(AT.back_empty, LATENT_BACK_STAGES, readers);
}

RAPT_INLINE void arrive_after_rows(ring_pair rings, bool front, int copier) {
    rapt_arrive_after_copies(full_barrier(rings, front));
    if (GATHERS && front && copier == LATENT_COPIERS - 1) warp_arrive(full_barrier(rings, front));
}

/* Starts copying the front or the back of a row. `rotary` may be null. */
RAPT_INLINE void copy_row(ring_pair rings, bool front, int row, const latent_source *latent,
                          const latent_source *rotary, rapt_place at) {
    int to = rapt_tile_offset(LATENT_ROWS, row, own_lane() & 7);
    const char *from = lane_source(latent, at, own_lane());
    RAPT_EACH (n, LATENT_BACK_PANELS) {
        int panel = front * LATENT_BACK_PANELS + n;
        rapt_copy_unless_negative(panel_at(rings, panel) + to, from + panel * RAPT_PANEL_BYTES,
                                  at.entry);
    }
    if (front && PANELS > LATENT_PANELS && rotary) {
        rapt_copy_unless_negative(panel_at(rings, LATENT_PANELS) + to,
                                  lane_source(rotary, at, own_lane()), at.entry);
    }
}

/* Rows that are laid out as the queries are, with or without `rotary` columns. */
RAPT_INLINE void copy_queries(const latent_inputs *in, const latent_rows *rows, bool rotary,
                              const rapt_unit *unit, int copier, ring_pair *rings) {
    latent_source sources[2] = {rows->latent, rows->rotary};
    sources[0].base += unit->b * rows->latent_batch_bytes;
    sources[1].base += unit->b * rows->rotary_batch_bytes;
    RAPT_EACH (back, 2) {
        await_empty(*rings, !back);
        RAPT_NO_UNROLL
        for (int turn = 0; turn < COPIER_TURNS && has_turn(copier, turn); turn++) {
            int row = copied_row(copier, turn);
            rapt_place at = query_place(in, unit, row);
            copy_row(*rings, !back, row, &sources[0], rotary ? &sources[1] : 0, at);
        }
        arrive_after_rows(*rings, !back, copier);
    }
    advance_rings(rings);
}

/* A row's address, worked out now, and negative if there is no row. */
RAPT_INLINE int64_t marked_address(const void *address, rapt_place at) {
    return rapt_pinned_address((uint64_t)address | (uint64_t)(at.entry < 0) << 63);
}

RAPT_INLINE void copy_marked(int to, int64_t from, int byte) {
    rapt_copy_unless_negative(to, (const char *)from + byte, (int)(from >> 32));
}

/* A trip to shared memory is slow while the tensor cores read it. So all the addresses are ready
 * before the wait, and the copies follow one another. With SPLIT the rotary columns lie apart. */
RAPT_INLINE void copy_keys(const latent_inputs *in, int copier, int count, ring_pair *rings) {
    int first_row = 4 * copier + (own_lane() >> 3);
    const rapt_place *places = await_places(count) + first_row;
    const int turn_rows = 4 * LATENT_COPIERS;
    int64_t from[COPIER_TURNS];
    RAPT_EACH (turn, COPIER_TURNS) {
        rapt_place at = places[has_turn(copier, turn) ? turn * turn_rows : 0];
        from[turn] = marked_address(lane_source(&in->keys.latent, at, rapt_lane()), at);
    }
    RAPT_EACH (back, 2) {
        int first = back ? 0 : LATENT_BACK_PANELS;
        int panels = back || SPLIT ? LATENT_BACK_PANELS : PANELS - LATENT_BACK_PANELS;
        int to[2], lane = own_lane();
        RAPT_EACH (odd, 2) {
            to[odd] =
                panel_at(*rings, first) +
                rapt_tile_offset(LATENT_ROWS, 4 * copier + odd * turn_rows + (lane >> 3), lane & 7);
        }
        await_empty(*rings, !back);
        RAPT_EACH (turn, COPIER_TURNS) {
            if (!has_turn(copier, turn)) continue;
            int row = to[turn & 1] + (turn & ~1) * turn_rows * RAPT_PANEL_BYTES;
            RAPT_EACH (n, panels)
                copy_marked(row + n * LATENT_PANEL_BYTES, from[turn],
                            (first + n) * RAPT_PANEL_BYTES);
            if (!SPLIT || back) continue;
            rapt_copy_unless_negative(
                row + panels * LATENT_PANEL_BYTES,
                lane_source(&in->keys.rotary, places[turn * turn_rows], rapt_lane()),
                (int)(from[turn] >> 32));
        }
        arrive_after_rows(*rings, !back, copier);
    }
    free_places(count);
    advance_rings(rings);
}

#endif
