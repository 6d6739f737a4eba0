/* Where a backward block keeps its tiles and its barriers. backward.cu says what each is for. */
#ifndef RAPT_BLACKWELL_BACKWARD_COMMON_H
#define RAPT_BLACKWELL_BACKWARD_COMMON_H

#include "gpu/families/blackwell/device/rows.h"

#define AT blackwell_backward_layout_of(DIM_QK, DIM_V, STAGES)

/* The queries of a step that each of the two score warpgroups takes. */
#define SHARE (TILE / 2)

enum {
    Q_FULL = OWN_BARRIERS,
    D_OUT_FULL = Q_FULL + 8 * BLACKWELL_MOST_STAGES,
    STAGE_EMPTY = D_OUT_FULL + 8 * BLACKWELL_MOST_STAGES,
    KV_FULL = STAGE_EMPTY + 8 * BLACKWELL_MOST_STAGES,
    KV_EMPTY = KV_FULL + 8,
    SCORES_FULL = KV_EMPTY + 8,
    P_FULL = SCORES_FULL + 8,
    DP_FULL = P_FULL + 8,
    DS_FULL = DP_FULL + 8,
    DQ_FULL = DS_FULL + 8,
    DQ_EMPTY = DQ_FULL + 8,
    SUMS_FULL = DQ_EMPTY + 8,
    BARRIERS_END = SUMS_FULL + 8,
};

/* Columns of tensor memory. A share of P takes the place of its first scores, and dQ that of dP. */
enum { SCORES_COLUMN = 0, DP_COLUMN = TILE, DV_COLUMN = 2 * TILE, DK_COLUMN = 3 * TILE };

/* A tile's steps: each block of queries that meets its keys, for each head of its group. */
typedef struct step_walk {
    rapt_interval blocks;
    int block, head, left;
} step_walk;

RAPT_INLINE step_walk start_walk(const rapt_problem *p, const tile_record *record) {
    rapt_interval blocks = uniform_interval(record->steps);
    return step_walk{blocks, blocks.begin, rapt_uniform(record->head) * rapt_group_size(p),
                     (blocks.end - blocks.begin) * rapt_group_size(p)};
}

RAPT_INLINE void walk_on(step_walk *at) {
    at->left--;
    if (++at->block < at->blocks.end) return;
    at->block = at->blocks.begin;
    at->head++;
}

RAPT_INLINE int64_t entry_of(const blackwell_backward_arguments *a, const tile_record *record,
                             const step_walk *at) {
    const rapt_problem *p = &a->p;
    int first = (int)padded_first_block(&p->queries, (int)p->len_q, record->batch,
                                        record->column_start, TILE);
    return blackwell_entry(&a->w, at->head, first + at->block);
}

#endif
