/* Where a forward block keeps its tiles and its barriers. forward.cu says what each is for. */
#ifndef RAPT_BLACKWELL_FORWARD_COMMON_H
#define RAPT_BLACKWELL_FORWARD_COMMON_H

#include "gpu/families/blackwell/device/rows.h"

#define HALVES BLACKWELL_HALVES
#define FP8 (TYPE == RAPT_E4M3)
#define AT                                                                                         \
    blackwell_forward_layout_of(                                                                   \
        blackwell_forward_shape{ELEMENT_BYTES, DIM_QK, DIM_V, K_STAGES, V_STAGES, STAGED_OUT})

/* The product of values starts when the weights of this many keys are ready. */
#define EARLY_KEYS 96

/* There is one of each for a stage, or for a half. */
enum {
    K_FULL = OWN_BARRIERS,
    K_EMPTY = K_FULL + 8 * BLACKWELL_MOST_STAGES,
    V_FULL = K_EMPTY + 8 * BLACKWELL_MOST_STAGES,
    V_EMPTY = V_FULL + 8 * BLACKWELL_MOST_STAGES,
    Q_FULL = V_EMPTY + 8 * BLACKWELL_MOST_STAGES,
    Q_EMPTY = Q_FULL + 8 * HALVES,
    SCORES_FULL = Q_EMPTY + 8 * HALVES,
    FACTORS_FULL = SCORES_FULL + 8 * HALVES,
    EARLY_WEIGHTS_FULL = FACTORS_FULL + 8 * HALVES,
    WEIGHTS_FULL = EARLY_WEIGHTS_FULL + 8 * HALVES,
    OUT_FULL = WEIGHTS_FULL + 8 * HALVES,
    GAINS_FULL = OUT_FULL + 8 * HALVES,
    GAINS_EMPTY = GAINS_FULL + 8 * HALVES,
    BARRIERS_END = GAINS_EMPTY + 8 * HALVES,
};

/* Columns of tensor memory. A half's weights take the place of its first scores. */
RAPT_INLINE int scores_column(int half) {
    return half * TILE;
}

RAPT_INLINE int out_column(int half) {
    return HALVES * TILE + half * DIM_V;
}

/* This thread's place in the factors or the gains. */
RAPT_INLINE float *own_float(int floats, int half) {
    return (float *)rapt_shared(floats) + half * TILE + own_lane();
}

RAPT_INLINE bool has_steps(rapt_interval steps) {
    return steps.begin < steps.end;
}

/* The query and the head behind one of a half's lanes. */
RAPT_INLINE int query_of(const blackwell_forward_arguments *a, const tile_record *record, int half,
                         int lane) {
    return record->first_row + ((half * TILE + lane) >> a->pack_shift);
}

RAPT_INLINE int head_of(const blackwell_forward_arguments *a, const tile_record *record, int lane) {
    return record->head + (lane & ((1 << a->pack_shift) - 1));
}

RAPT_INLINE int kv_head_of(const rapt_problem *p, const tile_record *record) {
    return (uint32_t)record->head / (uint32_t)rapt_group_size(p);
}

/* Where the box of q or of out starts that begins at a half's lane. */
RAPT_INLINE rapt_corner query_corner(const blackwell_forward_arguments *a, map_axes axes,
                                     const tile_record *record, int half, int lane) {
    int query = query_of(a, record, half, lane);
    return token_corner(axes, record->batch, record->head, record->row_start + query,
                        record->band.rows - query);
}

#endif
