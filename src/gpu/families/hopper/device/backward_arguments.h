/* What the host and the backward kernels agree on: arguments, workspace and shared memory. */
#ifndef RAPT_HOPPER_BACKWARD_ARGUMENTS_H
#define RAPT_HOPPER_BACKWARD_ARGUMENTS_H

#include "gpu/families/hopper/device/arguments.h"

#define BACKWARD_CONSUMERS 2
#define BACKWARD_TILE_K (BACKWARD_CONSUMERS * HOPPER_GROUP_ROWS)
#define BACKWARD_RECORDS 4
#define BACKWARD_STEP_WORDS 8
#define PREPARE_ROW_THREADS 4
#define FINISH_THREADS 128

/* Puts four of a thread's queries side by side, for one 16-byte load. */
RAPT_INLINE int backward_row_index(int row) {
    return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;
}

/* Each array has an entry for each (head, block of queries), numbered by backward_entry; the sums
 * by backward_sum_entry.
 *
 * An entry of `rows` is two arrays in the order of backward_row_index: the exponents' offsets,
 * -LSE log2(e), then minus delta. If some row's scores are huge, all the offsets are +inf, and
 * the exponents come from the statistics that forward saved.
 *
 * Sums of 64 rows lie in register order: 16 bytes for each (8 columns, thread of a warpgroup). */
typedef struct backward_workspace {
    float *rows;
    float *query_sums; /* null if d_q is not wanted */
    int *turns; /* in order, two to an entry: how many tiles of keys have added to each half */
    int query_blocks, head_blocks, query_sum_dim; /* blocks of all sequences, and of a dense one */
    int lag;        /* if not 0, tiles convert and clear the sums (backward_chores.h); `prepare` and
                       `finish`        take only the first and last few units */
    bool ordered;   /* tiles add to dQ in order: the first stores, and the last writes d_q */
    bool swarm;     /* the sums and turns are numbered by swarm_first_block */
    int sum_blocks; /* of the sums and turns of one head */
} backward_workspace;

/* In order, a sequence with one tile of keys needs no sums. A longer one passes the start of a
 * tile, which leaves it room to pad its queries to whole blocks, however many sequences there are.
 */
RAPT_INLINE int swarm_first_block(int query_start, int key_start, int tile_q) {
    return query_start / tile_q + key_start / BACKWARD_TILE_K;
}

RAPT_INLINE int backward_entry(const backward_workspace *w, int head, int block) {
    return head * w->query_blocks + block;
}

/* A unit is one KV head of one sequence. */
RAPT_INLINE int backward_unit(const rapt_problem *p, int batch, int kv_head) {
    return batch * (int)p->heads_kv + kv_head;
}

/* `block` is counted in its sequence, whose first is `first_block`. */
RAPT_INLINE int backward_sum_entry(const backward_workspace *w, const rapt_problem *p, int batch,
                                   int head, int first_block, int block) {
    if (!w->lag) return head * w->sum_blocks + first_block + block;
    uint32_t heads = 2 * w->lag * rapt_group_size(p);
    return (int)((uint32_t)(batch * (int)p->heads_q + head) % heads) * w->head_blocks + block;
}

/* The same for the parts of dK and dV, which the first `whole_units` do not have. */
RAPT_INLINE int64_t backward_part_entry(const rapt_problem *p, int whole_units, int batch,
                                        int kv_head, int key_start, int block) {
    int keys = (int)p->len_k;
    if (!p->keys.offsets) {
        int unit = backward_unit(p, batch, kv_head) - whole_units;
        return (int64_t)unit * rapt_ceil_div(keys, BACKWARD_TILE_K) + block;
    }
    return kv_head * padded_block_count(&p->keys, keys, (int)p->batch, BACKWARD_TILE_K) +
           padded_first_block(&p->keys, keys, batch, key_start, BACKWARD_TILE_K) + block;
}

typedef struct backward_arguments {
    tensor_map q, k, v, d_out, d_k, d_v, bias;
    map_axes q_axes, k_axes, v_axes, d_out_axes, d_k_axes, d_v_axes, bias_axes;
    ticket_schedule schedule;
    backward_workspace w;
    rapt_divisor head_pieces; /* a dense sequence's blocks, in 64 rows */
    bool heads_outermost;     /* then a tile takes one head at a time; it needs one split */
    float *key_sums,
        *value_sums; /* what split tiles leave for `finish`: (entry, consumer, split) */
    rapt_tile_map tile_map;
    rapt_problem p;
} backward_arguments;

/* One counter of tickets for the main launch, and one for the launch that makes dV alone. */
#define BACKWARD_COUNTERS 2

typedef struct prepare_arguments {
    uint32_t *counters;
    backward_workspace w;
    rapt_problem p;
} prepare_arguments;

typedef struct finish_arguments {
    const float *sums;
    rapt_tensor to;
    bool over_keys;
    int first_unit; /* those before it are done */
    backward_workspace w;
    int block_tokens, heads, blocks, parts, dim, sum_dim;
    float factor;
    rapt_problem p;
} finish_arguments;

/* A tile's share of the pieces of backward_chores.h. The second consumer's follow the first's. */
typedef struct backward_chores {
    int first, stride, sum_entry;
    int converted, cleared; /* all of a unit's pieces, or 0 if there is no such unit */
    int batch, first_head;  /* of the unit behind */
} backward_chores;

/* One tile of keys, as the scheduler describes it to the other warps. Its candidates are the
 * pairs numbered block * group + member, from `first_pair` down in strides of the splits. Its steps
 * are those that no mask hides, or else the first. */
typedef struct backward_record {
    rapt_band band; /* transposed: keys are its rows */
    int batch;      /* -1: there is no more work */
    int kv_head, split, splits, first_key, key_start, query_start, query_position;
    int first_block; /* the sequence's, in the workspace */
    int first_pair, candidates, blocks;
    backward_chores chores;
} backward_record;

typedef struct backward_shape {
    int dim_qk, dim_v, tile_q, stages, kv_pairs, ds_buffers;
    int staged_bias, needs_v;
} backward_shape;

/* Offsets in shared memory, and the sizes of one buffer of each kind. */
typedef struct backward_layout {
    int kv_bytes, q_bytes, d_out_bytes, ds_bytes, bias_bytes, rows_bytes;
    int kv, q, d_out, ds, bias, rows, steps, records;
    int kv_full, kv_empty, q_full, q_empty, d_out_full, d_out_empty, ds_full, ds_empty;
    int dq_turn, dq_added, tile_done, record_full, record_empty, record_wanted;
    int total;
} backward_layout;

RAPT_INLINE backward_layout backward_layout_of(backward_shape s) {
    backward_layout at;
    at.kv_bytes = shared_tile_bytes(BACKWARD_TILE_K, rapt_max(s.dim_qk, s.needs_v * s.dim_v), 2);
    at.q_bytes = shared_tile_bytes(s.tile_q, s.dim_qk, 2);
    at.d_out_bytes = shared_tile_bytes(s.tile_q, s.dim_v, 2);
    at.ds_bytes = shared_tile_bytes(BACKWARD_TILE_K, s.tile_q, 2);
    at.bias_bytes = s.staged_bias ? shared_tile_bytes(s.tile_q, BACKWARD_TILE_K, 2) : 0;
    at.rows_bytes = 2 * s.tile_q * 4;
    at.total = 0;
    at.kv = shared_place(&at.total, (1 + s.needs_v) * s.kv_pairs * at.kv_bytes);
    at.q = shared_place(&at.total, s.stages * at.q_bytes);
    at.d_out = shared_place(&at.total, s.stages * at.d_out_bytes);
    at.ds = shared_place(&at.total, s.ds_buffers * at.ds_bytes);
    at.bias = shared_place(&at.total, s.stages * at.bias_bytes);
    at.rows = shared_place(&at.total, rapt_max(s.stages, 2) * at.rows_bytes);
    at.steps = shared_place(&at.total, BACKWARD_STEP_WORDS * 32);
    at.records = shared_place(&at.total, BACKWARD_RECORDS * (int)sizeof(backward_record));
    at.kv_full = shared_place(&at.total, 16 * s.kv_pairs);
    at.kv_empty = shared_place(&at.total, 16 * s.kv_pairs);
    at.q_full = shared_place(&at.total, 8);
    at.q_empty = shared_place(&at.total, 8);
    at.d_out_full = shared_place(&at.total, 8 * s.stages);
    at.d_out_empty = shared_place(&at.total, 8 * s.stages);
    at.ds_full = shared_place(&at.total, 8 * s.ds_buffers);
    at.ds_empty = shared_place(&at.total, 8 * s.ds_buffers);
    at.dq_turn = shared_place(&at.total, 8 * BACKWARD_CONSUMERS);
    at.dq_added = shared_place(&at.total, 8 * BACKWARD_CONSUMERS);
    at.tile_done = shared_place(&at.total, 8 * BACKWARD_RECORDS);
    at.record_full = shared_place(&at.total, 8 * BACKWARD_RECORDS);
    at.record_empty = shared_place(&at.total, 8 * BACKWARD_RECORDS);
    at.record_wanted = shared_place(&at.total, 8);
    return at;
}

#endif
