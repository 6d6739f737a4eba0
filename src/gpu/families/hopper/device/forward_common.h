/* The constants of a forward variant, and the word that describes each step to its consumers. */
#ifndef RAPT_HOPPER_FORWARD_COMMON_H
#define RAPT_HOPPER_FORWARD_COMMON_H

#include "gpu/families/hopper/device/forward_arguments.h"
#include "gpu/families/hopper/device/scores.h"

#define FP8 (TYPE == RAPT_E4M3)
#define TILE_Q (CONSUMERS * HOPPER_GROUP_ROWS)
#define AT                                                                                         \
    forward_layout_of(forward_shape{ELEMENT_BYTES, DIM_QK, DIM_V, CONSUMERS, TILE_K, STAGES,       \
                                    Q_BUFFERS, STAGED_OUT, STAGED_BIAS})

#define WIDENS (CACHE_TYPE != TYPE)
#define CACHE_BYTES (FP8 || WIDENS ? 1 : 2)

/* One instruction widens fp8 to fp16, and four to bf16. Only the keys must match the queries. */
#define VALUE_TYPE (WIDENS ? RAPT_F16 : TYPE)

/* Whether the copiers (forward_copiers.h) handle the keys, and the values, on their way in. */
#define COPIERS 2
#define COPIERS_TAKE_K (GATHERS || WIDENS)
#define COPIERS_TAKE_V (GATHERS || CACHE_BYTES == 1)

/* Where a slot's keys or values land, as the cache stores them: a tile with this many rows. */
typedef struct landing {
    int tile, rows, dim;
} landing;

/* A tile that will be widened lands in the last panels of its buffer. */
RAPT_INLINE int widening_room(int dim) {
    return WIDENS ? hopper_tile_bytes(TILE_K, dim, 2) - hopper_tile_bytes(TILE_K, dim, 1) : 0;
}

RAPT_INLINE landing key_landing(int slot) {
    return landing{AT.k + slot * AT.k_bytes + widening_room(DIM_QK), TILE_K, DIM_QK};
}

RAPT_INLINE landing value_landing(int slot) {
    return landing{AT.v + slot * AT.v_bytes + widening_room(DIM_V),
                   FP8 ? forward_whole_squares(TILE_K) : TILE_K, DIM_V};
}

/* STEP_EDGE and STEP_HIDDEN are shifted left by the consumer's number. */
enum {
    STEP_FIRST = 1, /* of a tile of queries */
    STEP_LAST = 2,
    STEP_END = 4,           /* no keys: only the last values are left */
    STEP_MASKED = 8,        /* a boolean or block mask drops some score */
    STEP_EDGE = 0x10,       /* some score is hidden */
    STEP_HIDDEN = 0x100,    /* all are */
    STEP_UNFOLDED = 0x1000, /* see unit_folds */
    STEP_CARRIES = 0x2000,  /* see carried_sum */
    STEP_RESCALES = 0x4000, /* a consumer's warp adds this one, when its references have moved */
    STEP_LATE = 0x8000,     /* and this stands for all the others until the step has come */
};

typedef struct __attribute__((aligned(8))) forward_step {
    int flags, column;
} forward_step;

RAPT_INLINE forward_step *step_in(int slot) {
    return (forward_step *)rapt_shared(AT.steps) + slot;
}

RAPT_INLINE forward_record *record_of(int tile) {
    return (forward_record *)rapt_shared(AT.records) + (uint32_t)tile % FORWARD_RECORDS;
}

/* A consumer's place among the buffers of Q, and the parity of their barriers. */
RAPT_INLINE int q_slot(int tile, int consumer) {
    return (uint32_t)tile % Q_BUFFERS * CONSUMERS + consumer;
}

RAPT_INLINE int q_parity(int tile) {
    return (uint32_t)tile / Q_BUFFERS & 1;
}

RAPT_INLINE int kv_head_of(const rapt_problem *p, int head) {
    return (uint32_t)head / (uint32_t)rapt_group_size(p);
}

#endif
