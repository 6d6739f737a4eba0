/* What the host and the Blackwell kernels agree on: their arguments and their shared memory. */
#ifndef RAPT_BLACKWELL_ARGUMENTS_H
#define RAPT_BLACKWELL_ARGUMENTS_H

#include "gpu/persistent/device/layout.h"
#include "rules/band.h"
#include "rules/divisor.h"

#define BLACKWELL_THREADS 512
#define BLACKWELL_SIDE_THREADS 512 /* of backward's prepare and finish: four for each row */
#define BLACKWELL_TILE 128         /* the rows and the columns of every tile of scores */
#define BLACKWELL_HALVES 2         /* tiles of queries in a forward block */
#define BLACKWELL_WARP_ROWS 32
#define BLACKWELL_MOST_STAGES 4

/* Shared memory starts with the barriers and the records. */
#define BLACKWELL_CONTROL_BYTES 1024

/* The setting `polynomial` counts out of this many exponentials. */
#define BLACKWELL_POLYNOMIAL_PERIOD 16

typedef struct blackwell_forward_arguments {
    tensor_map q, k, v, out;
    map_axes q_axes, k_axes, v_axes, out_axes;
    ticket_schedule schedule;
    int pack_shift; /* 2^pack_shift query heads of a KV head share a tile, interleaved by row */
    int piece_keys; /* keys in one box of k or v */
    rapt_divisor page_size;
    rapt_problem p;
} blackwell_forward_arguments;

typedef struct blackwell_forward_shape {
    int element_bytes, dim_qk, dim_v, k_stages, v_stages, staged_out;
} blackwell_forward_shape;

/* Offsets in shared memory, and the sizes of one buffer of each kind. */
typedef struct blackwell_forward_layout {
    int qk_bytes, v_bytes, out_bytes; /* out: a warp's */
    int q, k, v, out, factors, gains, total;
} blackwell_forward_layout;

RAPT_INLINE blackwell_forward_layout blackwell_forward_layout_of(blackwell_forward_shape s) {
    const int row_floats_bytes = BLACKWELL_HALVES * BLACKWELL_TILE * (int)sizeof(float);
    blackwell_forward_layout at;
    at.qk_bytes = shared_tile_bytes(BLACKWELL_TILE, s.dim_qk, s.element_bytes);
    at.v_bytes = shared_tile_bytes(BLACKWELL_TILE, s.dim_v, s.element_bytes);
    at.out_bytes = s.staged_out ? shared_tile_bytes(BLACKWELL_WARP_ROWS, s.dim_v, 2) : 0;
    at.total = BLACKWELL_CONTROL_BYTES;
    at.q = shared_place(&at.total, BLACKWELL_HALVES * at.qk_bytes);
    at.k = shared_place(&at.total, s.k_stages * at.qk_bytes);
    at.v = shared_place(&at.total, s.v_stages * at.v_bytes);
    at.out = shared_place(&at.total, BLACKWELL_TILE / BLACKWELL_WARP_ROWS * at.out_bytes);
    at.factors = shared_place(&at.total, row_floats_bytes);
    at.gains = shared_place(&at.total, row_floats_bytes);
    return at;
}

/* Backward's workspace has an entry for each block of queries of each head. */
typedef struct blackwell_workspace {
    /* An entry has each query's exponent offset, and then minus its delta. If some score of the
     * block is huge, the offsets are all +inf, and the kernel reads the saved statistics. */
    float *rows;
    float *query_sums; /* dQ, as (entry, dim / 4, query, dim % 4); null if it is not wanted */
    int blocks;        /* of one head */
    int dim;           /* of those sums */
} blackwell_workspace;

#define BLACKWELL_ROWS_BYTES (2 * BLACKWELL_TILE * (int)sizeof(float))

RAPT_INLINE int64_t blackwell_entry(const blackwell_workspace *w, int head, int block) {
    return (int64_t)head * w->blocks + block;
}

/* A query's four sums from dim 4 * `quad` on. */
RAPT_INLINE float *blackwell_query_sums(const blackwell_workspace *w, int64_t entry, int quad,
                                        int query) {
    return w->query_sums + entry * BLACKWELL_TILE * w->dim + 4 * (quad * BLACKWELL_TILE + query);
}

typedef struct blackwell_side_arguments {
    rapt_problem p;
    blackwell_workspace w;
    uint32_t *counter; /* of backward's tickets */
} blackwell_side_arguments;

typedef struct blackwell_backward_arguments {
    tensor_map q, k, v, d_out;
    map_axes q_axes, k_axes, v_axes, d_out_axes;
    ticket_schedule schedule;
    blackwell_workspace w;
    rapt_problem p;
} blackwell_backward_arguments;

typedef struct blackwell_backward_layout {
    int qk_bytes, v_bytes;
    int k, v, q, d_out, ds, rows, total;
} blackwell_backward_layout;

RAPT_INLINE blackwell_backward_layout blackwell_backward_layout_of(int dim_qk, int dim_v,
                                                                   int stages) {
    blackwell_backward_layout at;
    at.qk_bytes = shared_tile_bytes(BLACKWELL_TILE, dim_qk, 2);
    at.v_bytes = shared_tile_bytes(BLACKWELL_TILE, dim_v, 2);
    at.total = BLACKWELL_CONTROL_BYTES;
    at.k = shared_place(&at.total, at.qk_bytes);
    at.v = shared_place(&at.total, at.v_bytes);
    at.q = shared_place(&at.total, stages * at.qk_bytes);
    at.d_out = shared_place(&at.total, stages * at.v_bytes);
    at.ds = shared_place(&at.total, shared_tile_bytes(BLACKWELL_TILE, BLACKWELL_TILE, 2));
    at.rows = shared_place(&at.total, stages * BLACKWELL_ROWS_BYTES);
    return at;
}

#endif
