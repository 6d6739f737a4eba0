/* With a lag, tiles convert and clear dQ's sums, which would otherwise take two passes over memory.
 * A *piece* is 64 query rows of one head, and the consumers of a unit's tiles take pieces in
 * rotation. As its tile ends, a consumer converts pieces of the unit that is `lag` behind. Its
 * keeper then clears them for the unit that is `lag` ahead, which has the same place in the circle.
 */
#ifndef RAPT_HOPPER_BACKWARD_CHORES_H
#define RAPT_HOPPER_BACKWARD_CHORES_H

#include "gpu/families/hopper/device/backward_common.h"

#define PIECE_QUADS (HOPPER_GROUP_ROWS * SUM_DIM / 4)
#define BLOCK_PIECES (TILE_Q / HOPPER_GROUP_ROWS)

/* The columns of sums that a consumer converts at a time. */
#define CHORE_COLUMNS (SUM_DIM > 128 ? SUM_DIM / 2 : SUM_DIM)

RAPT_INLINE void describe_chores(const backward_arguments *a, backward_record *record) {
    const rapt_problem *p = &a->p;
    int unit = backward_unit(p, record->batch, record->kv_head), group = rapt_group_size(p);
    int behind = unit - a->w.lag, ahead = unit + a->w.lag;
    int pieces = a->head_pieces.value * group;
    backward_chores *chores = &record->chores;
    chores->first = CONSUMERS * (record->first_key / TILE_K * record->splits + record->split);
    chores->stride = CONSUMERS * unit_tiles(a, unit);
    chores->converted = behind >= 0 ? pieces : 0;
    chores->cleared = ahead < backward_unit(p, (int)p->batch, 0) ? pieces : 0;
    chores->sum_entry = backward_sum_entry(&a->w, p, 0, ahead * group, 0, 0);
    chores->batch = (int)((uint32_t)behind / (uint32_t)p->heads_kv);
    chores->first_head = (int)((uint32_t)behind % (uint32_t)p->heads_kv) * group;
}

/* A unit's pieces lie one after another. */
RAPT_INLINE rapt_bytes16 *piece_sums(const backward_arguments *a, const backward_chores *chores,
                                     int piece) {
    return (rapt_bytes16 *)a->w.query_sums +
           ((int64_t)chores->sum_entry * BLOCK_PIECES + piece) * PIECE_QUADS;
}

/* `from` is this thread's first quad of a sum that other blocks have written. */
RAPT_INLINE void add_sum(float *sum, const rapt_bytes16 *from, int count) {
    RAPT_EACH (quad, count / 4) {
        rapt_bytes16 four = rapt_load_fresh16(from + quad * RAPT_GROUP_THREADS);
        RAPT_EACH (n, 4) sum[4 * quad + n] += rapt_bits_float(four.word[n]);
    }
}

RAPT_INLINE void convert_piece(const backward_arguments *a, const backward_chores *chores,
                               int piece) {
    const rapt_problem *p = &a->p;
    const rapt_bytes16 *from = piece_sums(a, chores, piece) + group_thread_anew();
    int member = rapt_quotient(piece, a->head_pieces);
    int first_row = (piece - member * a->head_pieces.value) * HOPPER_GROUP_ROWS;
    RAPT_NO_UNROLL
    for (int column = 0; column < SUM_DIM; column += CHORE_COLUMNS) {
        float sums[CHORE_COLUMNS / 2];
        RAPT_EACH (i, CHORE_COLUMNS / 2) sums[i] = -0.0f; /* to which adding is free */
        add_sum(sums, from + column / 8 * RAPT_GROUP_THREADS, CHORE_COLUMNS / 2);
        store_rows(
            sums, CHORE_COLUMNS, p->scale, &p->d_q, TYPE,
            rapt_offset(&p->d_q, chores->batch, first_row, chores->first_head + member, column),
            (int)p->len_q - first_row, (int)p->dim_qk - column);
    }
}

RAPT_INLINE void convert_pieces(const backward_arguments *a, const backward_chores *chores) {
    int piece = chores->first + (int)(rapt_thread_anew() / RAPT_GROUP_THREADS);
    RAPT_NO_UNROLL
    for (; rapt_uniform(piece < chores->converted); piece += chores->stride)
        convert_piece(a, chores, piece);
}

/* For a keeper. It counts its consumer's share of each tile as ended. */
RAPT_INLINE void watch_tiles(const backward_arguments *a, int consumer) {
    for (int tile = 0; const backward_record *record = await_record(tile); tile++) {
        rapt_ring ring = rapt_ring_at(tile, BACKWARD_RECORDS);
        /* The tile has added to its own sums and read its pieces. Even with no lag, a barrier must
         * be waited on before its next phase. */
        rapt_wait(AT.tile_done + 8 * ring.slot, ring.parity);
        if (a->w.lag) {
            const backward_chores *chores = &record->chores;
            for (int n = chores->first + consumer; n < chores->cleared; n += chores->stride) {
                rapt_bytes16 *to = piece_sums(a, chores, n) + rapt_lane();
                _Pragma("unroll 4") for (int quad = 0; quad < PIECE_QUADS; quad += RAPT_LANES) {
                    to[quad] = rapt_bytes16{};
                }
            }
            rapt_warp_barrier();
            int unit = backward_unit(&a->p, record->batch, record->kv_head);
            if (rapt_elect()) rapt_increment_release(a->w.turns + unit);
        }
        free_record(tile);
    }
}

#endif
