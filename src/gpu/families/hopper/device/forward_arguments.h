/* What the host and the forward kernel agree on: its argument and its shared memory. */
#ifndef RAPT_HOPPER_FORWARD_ARGUMENTS_H
#define RAPT_HOPPER_FORWARD_ARGUMENTS_H

#include "gpu/families/hopper/device/arguments.h"
#include "gpu/families/hopper/device/chunks.h"
#include "rules/divisor.h"

#define TRANSPOSE_THREADS 256
#define JOIN_THREADS 64

/* fp8 values are transposed in place, in squares of this many keys by as many columns. */
#define FORWARD_SQUARE 128

#define FORWARD_MAX_Q_BUFFERS 4

/* What gathering needs of k or v, besides its map's axes. */
typedef struct gathered_tensor {
    const char *data;
    int64_t head_bytes;
    uint32_t place_bytes; /* the stride of the map's `end` axis */
} gathered_tensor;

typedef struct forward_arguments {
    tensor_map q, k, v, out, bias;
    map_axes q_axes, k_axes, v_axes, out_axes, bias_axes;
    ticket_schedule schedule;
    int pack_shift;    /* 2^pack_shift query heads of a KV head share a tile, interleaved by row */
    int piece_keys;    /* keys in one box of k or v */
    int key_alignment; /* a tile's first key is a multiple of this */
    rapt_divisor page_size;
    gathered_tensor gathered_k, gathered_v;
    chunk_workspace chunks;
    rapt_tile_map tile_map;
    rapt_problem p;
} forward_arguments;

typedef struct join_arguments {
    rapt_problem p;
    chunk_workspace chunks;
    int tile_k, width; /* forward's TILE_K and DIM_V */
} join_arguments;

typedef struct transpose_arguments {
    rapt_problem p;
    uint8_t *blocks; /* (KV head, block, dim, key) */
    int block_count, block_keys;
} transpose_arguments;

/* One tile of queries, as the scheduler describes it to the other warps. */
typedef struct forward_record {
    rapt_band band;
    int batch, head, first_row;
    int query_start, query_position, key_start, entry;
    int first_seen;          /* the first key that any of its rows sees */
    int first_column, steps; /* no steps: there is no more work */
    int chunk;               /* when CHUNKED, a record covers one chunk of its tile's keys */
    bool opens, closes;      /* it is the first of the block's fold; it is the last */
} forward_record;

typedef struct forward_shape {
    int element_bytes, dim_qk, dim_v;
    int consumers, tile_k, stages, q_buffers;
    int staged_out, staged_bias, turns;
    int widens;     /* the cache is fp8 under 16-bit queries */
    int gathers;    /* it is copied key by key */
    int transposes; /* fp8 queries take V as it lies, and not from a transposed copy */
} forward_shape;

/* What a consumer's output, scores and weights take. */
#define FORWARD_TILE_REGISTERS(dim_v, tile_k, element_bytes)                                       \
    ((dim_v) / 2 + (tile_k) / 2 + (tile_k) * (element_bytes) / 8)
#define FORWARD_MOST_REGISTERS(consumers)                                                          \
    ((consumers) == 4 ? 112 : (consumers) == 3 ? 160 : (consumers) == 2 ? 240 : 216)

/* Blocks with one consumer share a multiprocessor in pairs, each over keys of its own. */
#define FORWARD_BLOCKS(consumers) ((consumers) == 1 ? 2 : 1)

/* Offsets in shared memory, and the sizes of one buffer of each kind. */
typedef struct forward_layout {
    int q_bytes, k_bytes, v_bytes, bias_bytes, out_bytes; /* q: a warpgroup's; out: a warp's */
    int q, k, v, bias, out, records, steps, views, factors;
    int k_landed, k_full, k_empty, v_landed, v_full, v_empty;
    int q_full, q_empty, record_full, record_wanted;
    int total;
} forward_layout;

/* Widening is too much work for the copiers, so where registers allow it has a warpgroup of its
 * own. */
#define FORWARD_HAS_WIDENERS(widens, consumers, dim_v, tile_k)                                     \
    ((widens) && (consumers) == 2 && (dim_v) <= 128 && (tile_k) <= 128 && (tile_k) % 32 == 0)

/* Whether a consumer's registers also hold the fold of its chunks (chunks.h). */
#define FORWARD_FOLD_FITS(consumers, dim_v, tile_k)                                                \
    (FORWARD_TILE_REGISTERS(dim_v, tile_k, 2) + (dim_v) / 2 + 32 <=                                \
     FORWARD_MOST_REGISTERS(consumers))

/* A power of two. Three more than the buffers of Q can be in use at once. */
RAPT_INLINE int forward_records(forward_shape s) {
    return s.consumers == 1 && s.q_buffers == 1 ? 4 : 8;
}

RAPT_INLINE int forward_whole_squares(int count) {
    return rapt_ceil_div(count, FORWARD_SQUARE) * FORWARD_SQUARE;
}

RAPT_INLINE int forward_transposed_rows(forward_shape s) {
    return s.transposes ? forward_whole_squares(s.dim_v) : s.dim_v;
}

RAPT_INLINE forward_layout forward_layout_of(forward_shape s) {
    bool fp8 = s.element_bytes == 1;
    int q_count = s.q_buffers * s.consumers;
    forward_layout at;
    at.q_bytes = shared_tile_bytes(HOPPER_GROUP_ROWS, s.dim_qk, s.element_bytes);
    at.k_bytes = shared_tile_bytes(s.tile_k, s.dim_qk, s.element_bytes);
    at.v_bytes = shared_tile_bytes(s.tile_k, s.dim_v, 2);
    if (fp8) at.v_bytes = shared_tile_bytes(forward_transposed_rows(s), s.tile_k, 1);
    at.bias_bytes =
        s.staged_bias ? shared_tile_bytes(s.consumers * HOPPER_GROUP_ROWS, s.tile_k, 2) : 0;
    at.out_bytes = s.staged_out || fp8 ? shared_tile_bytes(HOPPER_WARP_ROWS, s.dim_v, 2) : 0;
    at.total = 0;
    at.q = shared_place(&at.total, q_count * at.q_bytes);
    at.k = shared_place(&at.total, s.stages * at.k_bytes);
    at.v = shared_place(&at.total, s.stages * at.v_bytes);
    at.bias = shared_place(&at.total, s.stages * at.bias_bytes);
    at.out = shared_place(&at.total, 4 * s.consumers * at.out_bytes);
    at.records = shared_place(&at.total, forward_records(s) * (int)sizeof(forward_record));
    at.steps = shared_place(&at.total, 8 * s.stages);
    at.views = shared_place(&at.total, 2 * s.consumers * (int)sizeof(rapt_interval));
    at.factors = shared_place(&at.total, s.consumers * HOPPER_GROUP_ROWS * (int)sizeof(float));
    at.k_landed = shared_place(&at.total, 8 * s.stages);
    at.k_full = shared_place(&at.total, 8 * s.stages);
    at.k_empty = shared_place(&at.total, 8 * s.stages);
    at.v_landed = shared_place(&at.total, 8 * s.stages);
    at.v_full = shared_place(&at.total, 8 * s.stages);
    at.v_empty = shared_place(&at.total, 8 * s.stages);
    at.q_full = shared_place(&at.total, 8 * q_count);
    at.q_empty = shared_place(&at.total, 8 * q_count);
    at.record_full = shared_place(&at.total, 8);
    at.record_wanted = shared_place(&at.total, 8);
    return at;
}

#endif
