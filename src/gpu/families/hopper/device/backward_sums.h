/* Looks after dQ's sums in the workspace, in one of two ways. In order, two warps keep the turns.
 * With a lag, consumers end each tile by converting and clearing some of an earlier unit's sums,
 * while L2 has them. Either way a tile waits only for tiles with earlier tickets. */
#ifndef RAPT_HOPPER_BACKWARD_SUMS_H
#define RAPT_HOPPER_BACKWARD_SUMS_H

#include "gpu/families/hopper/device/backward_outputs.h"

#define PIECE_BYTES (HOPPER_GROUP_ROWS * SUM_DIM * 4)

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

/* A piece is 64 rows of one head. The consumers of a unit's tiles take pieces in rotation. */
typedef struct piece_share {
    int batch, kv_head, first, stride, pieces, head_pieces;
    bool converts;
} piece_share;

/* The first units have nothing to convert, and clear the second half of the ring. */
RAPT_INLINE piece_share share_of(const backward_arguments *a, const backward_record *record,
                                 int consumer) {
    const rapt_problem *p = &a->p;
    int unit = backward_unit(p, record->batch, record->kv_head);
    bool converts = unit >= a->w.lag;
    uint32_t other = converts ? unit - a->w.lag : unit + a->w.lag;
    int batch = other / (uint32_t)p->heads_kv;
    int number = (uint32_t)record->first_key / TILE_K * record->splits + record->split;
    int head_pieces = a->w.head_blocks * (TILE_Q / HOPPER_GROUP_ROWS);
    return piece_share{batch,
                       (int)(other % (uint32_t)p->heads_kv),
                       CONSUMERS * number + consumer,
                       CONSUMERS * unit_tiles(a, unit),
                       batch < p->batch ? head_pieces * rapt_group_size(p) : 0,
                       head_pieces,
                       converts};
}

/* A unit's pieces lie one after another. */
RAPT_INLINE rapt_bytes16 *piece_sums(const backward_arguments *a, const piece_share *share, int n) {
    int head = share->kv_head * rapt_group_size(&a->p);
    int64_t entry = backward_sum_entry(&a->w, &a->p, share->batch, head, 0, 0);
    return (rapt_bytes16 *)a->w.query_sums +
           (entry * (TILE_Q / HOPPER_GROUP_ROWS) + n) * (PIECE_BYTES / 16);
}

RAPT_INLINE void tidy_pieces(const backward_arguments *a, const backward_record *record,
                             int consumer) {
    const rapt_problem *p = &a->p;
    const int columns = SUM_DIM > 128 ? SUM_DIM / 2 : SUM_DIM;
    piece_share share = share_of(a, record, consumer);
    RAPT_NO_UNROLL
    for (uint32_t n = share.first; n < share.pieces; n += share.stride) {
        int head = share.kv_head * rapt_group_size(p) + n / share.head_pieces;
        int row = n % share.head_pieces * HOPPER_GROUP_ROWS;
        rapt_bytes16 *quads = piece_sums(a, &share, n) + group_thread();
        RAPT_NO_UNROLL
        for (int column = 0; column < SUM_DIM; column += columns) {
            rapt_bytes16 *at = quads + column / 8 * RAPT_GROUP_THREADS;
            if (share.converts) {
                float sum[columns / 2] = {};
                add_sum(sum, at, columns / 2);
                store_rows(sum, columns, p->scale, &p->d_q, TYPE,
                           rapt_offset(&p->d_q, share.batch, row, head, column),
                           (int)p->len_q - row, (int)p->dim_qk - column);
            }
            RAPT_UNROLL
            for (int quad = 0; quad < columns / 8; quad++)
                at[quad * RAPT_GROUP_THREADS] = rapt_bytes16{};
        }
    }
}

/* For the two keepers. One counts the tiles that end; both must free the records. */
RAPT_INLINE void watch_tiles(const backward_arguments *a, bool counts) {
    for (int tile = 0; const backward_record *record = await_record(tile); tile++) {
        rapt_ring ring = rapt_ring_at(tile, BACKWARD_RECORDS);
        /* The release must follow all the tile's additions and tidying. Even with no lag, a barrier
         * must be waited on before its next phase. */
        if (counts) rapt_wait(AT.tile_done + 8 * ring.slot, ring.parity);
        if (counts && a->w.lag) {
            int unit = backward_unit(&a->p, record->batch, record->kv_head);
            if (rapt_elect()) rapt_increment_release(a->w.turns + unit);
        }
        free_record(tile);
    }
}

#endif
