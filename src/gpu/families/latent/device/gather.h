/* How the copiers share out a tile's rows. A warp copies four at a time, with eight lanes to each.
 * A row that does not exist becomes zeros. */
#ifndef RAPT_LATENT_GATHER_H
#define RAPT_LATENT_GATHER_H

#include "gpu/families/latent/device/planner.h"

#define COPIER_TURNS ((LATENT_ROWS / 4 + LATENT_COPIERS - 1) / LATENT_COPIERS)

/* As rapt_lane, but it takes no register between uses. */
RAPT_INLINE int own_lane(void) {
    return (int)(rapt_thread_anew() % RAPT_LANES);
}

/* LATENT_ROWS or more in the last turn of some warps. */
RAPT_INLINE int copied_row(int copier, int turn) {
    return 4 * (turn * LATENT_COPIERS + copier) + (own_lane() >> 3);
}

RAPT_INLINE bool has_turn(int copier, int turn) {
    return turn + 1 < COPIER_TURNS || turn * LATENT_COPIERS + copier < LATENT_ROWS / 4;
}

/* A lane's 16 bytes of a row's first panel. */
RAPT_INLINE const char *lane_source(const latent_source *source, rapt_place at, int lane) {
    return source->base + (uint32_t)at.entry * source->outer_bytes +
           (uint32_t)at.token * source->inner_bytes + 16 * (lane & 7);
}

/* A row's indices in a source that is laid out as the queries are. */
RAPT_INLINE rapt_place query_place(const latent_inputs *in, const rapt_unit *unit, int row) {
    query q = query_of(in->heads, unit, row);
    return rapt_place{row < unit->rows ? q.token : -1, q.head};
}

/* A block may not end with copies in flight. */
RAPT_INLINE void end_copies(void) {
    rapt_copy_commit();
    rapt_copy_wait(0);
}

#endif
