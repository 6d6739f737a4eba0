/* Units of packed query rows, whose keys several blocks may share out, and the workspace in which
 * join.cu finds those parts.
 *
 * A KV head's query rows are packed token by token, each token with all heads of the group. A unit
 * is a run of those rows. Blocks work in teams that take neighbouring units over the same keys, so
 * a unit's parts lie a team apart. */
#ifndef RAPT_SIDE_PARTS_H
#define RAPT_SIDE_PARTS_H

#include "rules/divisor.h"
#include "rules/sequence.h"

typedef struct rapt_unit {
    int b, kv_head;
    int first_token;     /* of the sequence, on q's token axis */
    int first_row, rows; /* among the packed rows */
} rapt_unit;

/* Says what a slot of the workspace holds: part `part` of a unit's `parts`, or nothing if 0. */
typedef struct __attribute__((aligned(16))) rapt_part {
    rapt_unit unit;
    int part, parts;
} rapt_part;

typedef struct rapt_part_slots {
    rapt_part *records; /* [slot]; null if no unit is ever split */
    float *stats;       /* [slot][row][reference, sum] */
    float *sums;        /* [slot][row][width] */
    int rows, width;
} rapt_part_slots;

/* Unless units have a fixed number of `splits`, a block may finish one and then open another. */
RAPT_INLINE int rapt_slots_per_block(int splits) {
    return splits ? 1 : 2;
}

RAPT_INLINE int64_t rapt_part_slot(int splits, int block, int part) {
    return splits ? block : 2 * (int64_t)block + (part == 0);
}

typedef struct rapt_join_arguments {
    rapt_problem problem;
    rapt_part_slots slots;
    rapt_divisor group;
    int team_size, splits;
    int fill_blocks; /* of queries in no sequence, which the join zeroes while it waits */
} rapt_join_arguments;

#endif
