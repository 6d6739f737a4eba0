/* A warp's walk over a tile's candidate steps, past those that the masks hide. It asks the tile map
 * about 32 at a time, as each question takes a trip to L2. */
#ifndef RAPT_HOPPER_MASK_WALK_H
#define RAPT_HOPPER_MASK_WALK_H

#include "gpu/prim/hopper.h"

/* The walk is at candidate n, or -1 at the end, to which the masks add `flags`. Lane l has the
 * flags of candidate first + l, and bit l of `left` says whether that one has yet to be taken. */
typedef struct mask_walk {
    int n, flags;
    int first, lane_flags;
    uint32_t left;
} mask_walk;

/* Before the first candidate. A tile whose steps are all hidden takes one with these flags. */
RAPT_INLINE mask_walk walk_before(int hidden_flags) {
    return mask_walk{-1, MASKS ? hidden_flags : 0, -RAPT_LANES, 0, 0};
}

/* Whether the lanes must first answer for candidates w->first + lane. */
RAPT_INLINE bool walk_asks(mask_walk *w, int candidates) {
    if (!MASKS || w->left || w->first + RAPT_LANES >= candidates) return false;
    w->first += RAPT_LANES;
    return true;
}

RAPT_INLINE void walk_answer(mask_walk *w, int flags, bool taken) {
    w->lane_flags = flags;
    w->left = (uint32_t)rapt_ballot(taken);
}

RAPT_INLINE int walk_step(mask_walk *w, int candidates) {
    if (!MASKS) return w->n = w->n + 1 < candidates ? w->n + 1 : -1;
    if (!w->left) return w->n = -1;
    int lane = rapt_lowest_bit(w->left);
    w->left &= w->left - 1;
    w->flags = (int)rapt_shuffle(w->lane_flags, lane);
    return w->n = w->first + lane;
}

/* Whether fewer than `count` steps follow the walk's. */
RAPT_INLINE bool walk_ends_within(const mask_walk *w, int candidates, int count) {
    if (!MASKS) return w->n < 0 || candidates - w->n <= count;
    return w->first + RAPT_LANES >= candidates && __popc(w->left) < count;
}

#endif
