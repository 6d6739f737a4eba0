/* In order, two warps keep the turns in which tiles add to dQ's sums. A tile waits only for tiles
 * with earlier tickets. */
#ifndef RAPT_HOPPER_BACKWARD_TURNS_H
#define RAPT_HOPPER_BACKWARD_TURNS_H

#include "gpu/families/hopper/device/backward_outputs.h"

/* One step's place in the order of a block's dQ. `turns` is null for none. */
typedef struct dq_turn {
    int *turns;
    int turn, parity;
    bool closes;
} dq_turn;

RAPT_INLINE bool turn_has_come(dq_turn next) {
    return next.turns && !rapt_any(next.turn && rapt_load_acquire(next.turns) < next.turn);
}

/* Ends the consumer's turn `held`, and gives it the next. Each trip to L2 takes much of a step, so
 * the next one is asked for early, and given before the slow release if it has come. */
RAPT_INLINE void change_turns(dq_turn held, dq_turn next, int consumer) {
    bool given = turn_has_come(next);
    /* The release below must follow the additions of all the consumer's warps. */
    if (held.turns) rapt_wait(AT.dq_added + 8 * consumer, held.parity);
    if (given) warp_arrive(AT.dq_turn + 8 * consumer);
    if (held.turns && !held.closes && rapt_elect()) rapt_increment_release(held.turns);
    if (given || !next.turns) return;
    /* Wait for the tile before this one, in some other block, to release the sums. */
    for (uint32_t since = 0; !turn_has_come(next);) rapt_trap_if_stuck(&since);
    warp_arrive(AT.dq_turn + 8 * consumer);
}

/* For a keeper, which walks through the same steps as its consumer. */
RAPT_INLINE void keep_turns(const backward_arguments *a, int consumer) {
    int count = 0;
    for (int tile = 0; const backward_record *record = await_record(tile); tile++) {
        dq_turn held = {0};
        for (int n = 0; n < record->candidates; n++, count++) {
            if (!takes_dq(consumer, count)) continue;
            dq_turn next;
            backward_step step = find_step(a, record, n, &next.turn);
            next.turns = a->w.turns + 2 * (int64_t)step.sum_entry + (HALVED_DQ ? consumer : 0);
            next.parity = dq_parity(count);
            next.closes = step.flags & STEP_CLOSES;
            change_turns(held, next, consumer);
            held = next;
        }
        change_turns(held, dq_turn{0}, consumer);
        free_record(tile);
    }
}

#endif
