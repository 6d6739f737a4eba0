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
