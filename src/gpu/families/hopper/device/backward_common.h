/* The constants of a backward variant, and how its warps name tiles and steps. */
#ifndef RAPT_HOPPER_BACKWARD_COMMON_H
#define RAPT_HOPPER_BACKWARD_COMMON_H

#include "gpu/families/hopper/device/backward_arguments.h"
#include "gpu/families/hopper/device/tiles.h"
#include "rules/dropout.h"

#define CONSUMERS BACKWARD_CONSUMERS
#define TILE_K BACKWARD_TILE_K
#define NEEDS_DS (WANTS_DQ || WANTS_DK)

/* The consumers either halve each step's dQ, by rows or by columns, or take whole steps in turn. */
#define HALVED_ROWS (TILE_Q > HOPPER_GROUP_ROWS)
#define HALVED_COLUMNS (DQ_WIDTH < DIM_QK)
#define HALVED_DQ (HALVED_ROWS || HALVED_COLUMNS)
#define SUM_DIM (HALVED_COLUMNS ? 2 * DQ_WIDTH : DQ_WIDTH)
/* Of three panels, each takes one and then half of the third. */
#define SHARED_PANEL (HALVED_COLUMNS && DQ_WIDTH == 96)

/* With one stage, Q and dO have barriers of their own: dO is loaded again while S is made, and Q
 * while dQ is. With more, dO's barriers serve both. */
#define SEPARATE_Q (STAGES == 1)

#define AT                                                                                         \
    backward_layout_of(backward_shape{DIM_QK, DIM_V, TILE_Q, STAGES, KV_PAIRS, DS_BUFFERS,         \
                                      STAGED_BIAS, NEEDS_DS})

enum {
    STEP_OPENS = 1,  /* in order, this tile is the first to add to the block's dQ */
    STEP_CLOSES = 2, /* and the last */
    STEP_FIRST = 8,  /* of its tile */
    STEP_LAST = 0x10,
    STEP_HUGE = 0x20,    /* consumers add this one, from the offsets */
    STEP_EDGE = 0x40,    /* shifted left by the consumer's number: some score is hidden */
    STEP_MASKED = 0x100, /* likewise: by a mask, and not only by the band */
};

typedef struct __attribute__((aligned(16))) backward_step {
    int flags, first_row, head, sum_entry;
    rapt_words dropout_stream;
} backward_step;

/* `count` is of all the steps that the block has taken. */
RAPT_INLINE backward_step *step_word(int count) {
    return (backward_step *)rapt_shared(AT.steps) + (uint32_t)count % BACKWARD_STEP_WORDS;
}

RAPT_INLINE int64_t row_entry(const backward_arguments *a, const backward_record *record,
                              const backward_step *step) {
    return backward_entry(&a->w, step->head,
                          record->first_block + (int)((uint32_t)step->first_row / TILE_Q));
}

RAPT_INLINE int group_thread(void) {
    return rapt_thread() & (RAPT_GROUP_THREADS - 1);
}

/* For code that seldom runs: it takes no register between uses. */
RAPT_INLINE int group_thread_anew(void) {
    return (int)(rapt_thread_anew() % RAPT_GROUP_THREADS);
}

RAPT_INLINE int rows_offset(int count) {
    return AT.rows + (uint32_t)count % rapt_max(STAGES, 2) * AT.rows_bytes;
}

RAPT_INLINE bool takes_dq(int consumer, int count) {
    return WANTS_DQ && (HALVED_DQ || (count & 1) == consumer);
}

RAPT_INLINE int dq_parity(int count) {
    return (HALVED_DQ ? count : count >> 1) & 1;
}

/* Which of dQ's columns a consumer's own `column` is. */
RAPT_INLINE int dq_column(int consumer, int column) {
    if (SHARED_PANEL) return column + (column < 64 ? 64 * consumer : 64 + 32 * consumer);
    return column + (HALVED_COLUMNS ? consumer * DQ_WIDTH : 0);
}

/* The sums of a consumer's rows, from that column on. */
RAPT_INLINE float *query_sum(const backward_arguments *a, int entry, int consumer, int column) {
    int64_t piece = HALVED_ROWS ? (int64_t)entry * CONSUMERS + consumer : entry;
    return a->w.query_sums + (piece * SUM_DIM + dq_column(consumer, column)) * HOPPER_GROUP_ROWS;
}

RAPT_INLINE backward_record *record_of(int tile) {
    return (backward_record *)rapt_shared(AT.records) + (uint32_t)tile % BACKWARD_RECORDS;
}

/* Waits until the scheduler has written a tile's record. Null when the work has run out. */
RAPT_INLINE const backward_record *await_record(int tile) {
    rapt_ring ring = rapt_ring_at(tile, BACKWARD_RECORDS);
    rapt_wait(AT.record_full + 8 * ring.slot, ring.parity);
    return rapt_uniform(record_of(tile)->batch) < 0 ? 0 : record_of(tile);
}

RAPT_INLINE void free_record(int tile) {
    rapt_warp_barrier();
    warp_arrive(AT.record_empty + 8 * rapt_ring_at(tile, BACKWARD_RECORDS).slot);
}

/* V is free sooner than K, and K is needed sooner than V, so they trade buffers at each use. */
RAPT_INLINE rapt_ring kv_buffer(int tile, bool values) {
    rapt_ring ring = rapt_ring_at(tile, KV_PAIRS);
    if (NEEDS_DS) ring.slot = 2 * ring.slot + (ring.parity ^ values);
    return ring;
}

/* Whether the workspace may have a lag. Then `turns` counts the keepers that have ended each unit's
 * tiles. */
#define TIDIES (WANTS_DQ && !ORDERED)

RAPT_INLINE int unit_splits(const backward_arguments *a, int unit) {
    return unit < a->schedule.whole_units ? 1 : a->schedule.splits;
}

RAPT_INLINE int unit_tiles(const backward_arguments *a, int unit) {
    return rapt_ceil_div((int)a->p.len_k, TILE_K) * unit_splits(a, unit);
}

/* Waits until all of a unit's tiles, in whichever blocks, have ended. */
RAPT_INLINE void await_unit(const backward_arguments *a, int unit) {
    int count = CONSUMERS * unit_tiles(a, unit);
    for (uint32_t since = 0; rapt_any(rapt_load_acquire(a->w.turns + unit) < count);) {
        rapt_pause();
        rapt_trap_if_stuck(&since);
    }
}

#endif
