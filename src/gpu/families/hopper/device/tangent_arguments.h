/* What the host and the kernel of forward's tangent agree on. */
#ifndef RAPT_HOPPER_TANGENT_ARGUMENTS_H
#define RAPT_HOPPER_TANGENT_ARGUMENTS_H

#include "gpu/families/hopper/device/arguments.h"

#define TANGENT_MOST_SLOTS 8

typedef struct tangent_shape {
    int dim_qk, dim_v, consumers, tile_k, slots;
} tangent_shape;

/* A tile of queries, as the producer describes it to the consumers. */
typedef struct tangent_record {
    rapt_band band;
    int batch, head, first_row, query_start, key_start;
    int first_column, steps; /* no steps means that the work has run out */
} tangent_record;

/* Byte offsets in shared memory. A pair is a tile and then its tangent, and each takes half. */
typedef struct tangent_layout {
    int q, q_bytes;       /* a pair for each consumer */
    int ring, slot_bytes; /* pairs of keys and pairs of values, in turn */
    int q_full, q_empty, full, empty;
    int records; /* of this tile and the next */
    int total;
} tangent_layout;

RAPT_INLINE tangent_layout tangent_layout_of(tangent_shape s) {
    tangent_layout at;
    at.total = 0;
    at.q_bytes = 2 * shared_tile_bytes(HOPPER_GROUP_ROWS, s.dim_qk, 2);
    at.slot_bytes = 2 * shared_tile_bytes(s.tile_k, rapt_max(s.dim_qk, s.dim_v), 2);
    at.q = shared_place(&at.total, s.consumers * at.q_bytes);
    at.ring = shared_place(&at.total, s.slots * at.slot_bytes);
    at.q_full = shared_place(&at.total, 8);
    at.q_empty = shared_place(&at.total, 8);
    at.full = shared_place(&at.total, 8 * s.slots);
    at.empty = shared_place(&at.total, 8 * s.slots);
    at.records = shared_place(&at.total, 2 * (int)sizeof(tangent_record));
    return at;
}

/* A tensor and its tangent, which may lie differently. */
typedef struct mapped_pair {
    tensor_map maps[2];
    map_axes axes[2];
} mapped_pair;

typedef struct tangent_arguments {
    mapped_pair q, k, v;
    ticket_schedule schedule;
    rapt_problem p;
} tangent_arguments;

#endif
