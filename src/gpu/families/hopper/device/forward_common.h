/* The constants of a forward variant, and the word that describes each step to its consumers. */
#ifndef RAPT_HOPPER_FORWARD_COMMON_H
#define RAPT_HOPPER_FORWARD_COMMON_H

#include "gpu/families/hopper/device/forward_arguments.h"
#include "gpu/families/hopper/device/scores.h"

#define FP8 (TYPE == RAPT_E4M3)
#define TILE_Q (CONSUMERS * HOPPER_GROUP_ROWS)

/* The registers of a consumer's thread for a step's scores, and for its rows of the output. */
#define SCORES (TILE_K / 2)
#define OUTPUTS (DIM_V / 2)

#define WIDENS (CACHE_TYPE != TYPE)
#define SHAPE                                                                                      \
    forward_shape {                                                                                \
        ELEMENT_BYTES, DIM_QK, DIM_V, CONSUMERS, TILE_K, STAGES, Q_BUFFERS, STAGED_OUT,            \
            STAGED_BIAS, TURNS, WIDENS, GATHERS, TRANSPOSES                                        \
    }
#define AT forward_layout_of(SHAPE)

#define CACHE_BYTES (FP8 || WIDENS ? 1 : 2)

/* One instruction widens fp8 to fp16, and four to bf16. Only the keys must match the queries. */
#define VALUE_TYPE (WIDENS ? RAPT_F16 : TYPE)

/* The copiers convert fp8 tiles, unless there are wideners to do it (forward_copiers.h). Free of
 * that work, they load paged keys. */
#define COPIERS 2
#define COPIER_KEYS (TILE_K / COPIERS)
#define CONVERTS (WIDENS || TRANSPOSES)
#define HAS_WIDENERS FORWARD_HAS_WIDENERS(WIDENS, CONSUMERS, DIM_V, TILE_K)
#define CONVERTERS (HAS_WIDENERS ? 4 : COPIERS)
#define COPIERS_LOAD (PAGED && (!CONVERTS || HAS_WIDENERS))
#define PLANNER_GATHERS (GATHERS && !COPIERS_LOAD)
#define COPIERS_GATHER (GATHERS && COPIERS_LOAD)
#define PLANNER_PUBLISHES (GATHERS && !CONVERTS)

/* Whether K, like V, lands for the converters to hand on. */
#define CONVERTERS_PASS_K (WIDENS || PLANNER_GATHERS)

/* Where a slot's keys or values land, as the cache stores them: a tile with this many rows. */
typedef struct landing {
    int tile, rows, dim;
} landing;

/* A tile that will be widened lands in the last panels of its buffer. */
RAPT_INLINE int widening_room(int dim) {
    return WIDENS ? shared_tile_bytes(TILE_K, dim, 2) - shared_tile_bytes(TILE_K, dim, 1) : 0;
}

/* The barriers that a slot's loads complete. */
RAPT_INLINE int key_barrier(int slot) {
    return (GATHERS || WIDENS ? AT.k_landed : AT.k_full) + 8 * slot;
}

RAPT_INLINE int value_barrier(int slot) {
    return (GATHERS || CONVERTS ? AT.v_landed : AT.v_full) + 8 * slot;
}

RAPT_INLINE landing key_landing(int slot) {
    return landing{AT.k + slot * AT.k_bytes + widening_room(DIM_QK), TILE_K, DIM_QK};
}

RAPT_INLINE landing value_landing(int slot) {
    return landing{AT.v + slot * AT.v_bytes + widening_room(DIM_V),
                   TRANSPOSES ? forward_whole_squares(TILE_K) : TILE_K, DIM_V};
}

/* STEP_EDGE, STEP_HIDDEN and STEP_MASKED are shifted left by the consumer's number. */
enum {
    STEP_FIRST = 1, /* of a tile of queries */
    STEP_LAST = 2,
    STEP_END = 4,           /* no keys: only the last values are left */
    STEP_EDGE = 0x10,       /* some score is hidden */
    STEP_HIDDEN = 0x100,    /* all are */
    STEP_UNFOLDED = 0x1000, /* see scale_folds */
    STEP_CARRIES = 0x2000,  /* see carried_sum */
    STEP_RESCALES = 0x4000, /* a consumer's warp adds this one, when its references have moved */
    STEP_LATE = 0x8000,     /* and this stands for all the others until the step has come */
    STEP_MASKED = 0x10000,  /* a mask, and not only the band, hides some score */
};

typedef struct __attribute__((aligned(8))) forward_step {
    int flags, column;
} forward_step;

RAPT_INLINE forward_step *step_in(int slot) {
    return (forward_step *)rapt_shared(AT.steps) + slot;
}

/* A word's flags are stored XORed with this, so that those of the ring's last lap read as late. */
RAPT_INLINE int lap_stamp(int parity) {
    return parity * STEP_LATE;
}

RAPT_INLINE int await_step(rapt_ring ring) {
    rapt_wait(AT.k_full + 8 * ring.slot, ring.parity);
    return rapt_uniform(step_in(ring.slot)->flags & ~STEP_LATE);
}

RAPT_INLINE forward_record *record_of(int tile) {
    return (forward_record *)rapt_shared(AT.records) + (uint32_t)tile % forward_records(SHAPE);
}

/* A consumer's place among the buffers of Q, and the parity of their barriers. */
RAPT_INLINE int q_slot(int tile, int consumer) {
    return (uint32_t)tile % Q_BUFFERS * CONSUMERS + consumer;
}

RAPT_INLINE int q_parity(int tile) {
    return (uint32_t)tile / Q_BUFFERS & 1;
}

/* A consumer warp's buffer for its rows of the output. */
RAPT_INLINE int staging_of(int warp) {
    return AT.out + warp * AT.out_bytes;
}

RAPT_INLINE int kv_head_of(const rapt_problem *p, int head) {
    return (uint32_t)head / (uint32_t)rapt_group_size(p);
}

#endif
