/* What the host and the gathering kernels agree on. These kernels serve lists of keys and
 * DeepSeek's rows. Each row and column of their tiles has a slot in shared memory, which says what
 * query or key it is. The queries of a tile share a KV head, and differ in their head or their
 * token. */
#ifndef RAPT_PORTABLE_GATHER_SHAPE_H
#define RAPT_PORTABLE_GATHER_SHAPE_H

#include "gpu/families/portable/device/shape.h"

#define RAPT_SLOT_BYTES 16

/* The columns' slots form a ring: the next step's are written while the last's are still read. */
#define RAPT_SLOT_TABLES 3

/* The entries of lists that a thread looks at in one round of a search. */
#define RAPT_SEARCH_ENTRIES 8

/* Byte offsets. */
typedef struct rapt_gather_map {
    int rows_qk, rows_v, columns_qk, columns_v;
    int probs, d_scores;
    int row_slots, column_slots, terms;
    int exchange; /* what the warps of a row tell each other */
    int queue;    /* of the entries that a search has found */
    int bytes;
} rapt_gather_map;

RAPT_INLINE int rapt_queue_length(int threads, int columns) {
    return threads * RAPT_SEARCH_ENTRIES + columns;
}

RAPT_INLINE rapt_gather_map rapt_gather_map_of(rapt_portable_shape s, bool v_in_k, int lanes) {
    int rows = 16 * s.row_warps * s.row_blocks;
    int columns = 16 * s.column_warps * s.column_blocks;
    int qk_row = RAPT_PARTS(s.q_type) * RAPT_TILE_PITCH(s.chunk ? s.chunk : s.dim_qk);
    int v_row = RAPT_PARTS(s.q_type) * RAPT_TILE_PITCH(s.dim_v);
    int scores = RAPT_PARTS(s.q_type) * rows * RAPT_TILE_PITCH(columns);
    bool has_values = !s.chunk && !v_in_k;
    bool has_seconds = !s.chunk && (s.d_out_type || s.latent); /* dO or qv */

    rapt_gather_map map;
    int end = 0;
    map.rows_qk = rapt_take(&end, rows * qk_row);
    map.rows_v = rapt_take(&end, (s.key_rows ? has_values : has_seconds) ? rows * v_row : 0);
    map.columns_qk = rapt_take(&end, columns * qk_row);
    map.columns_v = rapt_take(&end, (s.key_rows ? has_seconds : has_values) ? columns * v_row : 0);
    map.probs = rapt_take(&end, scores);
    map.d_scores = rapt_take(&end, s.d_out_type ? scores : 0);
    map.row_slots = rapt_take(&end, rows * RAPT_SLOT_BYTES);
    map.column_slots = rapt_take(&end, RAPT_SLOT_TABLES * columns * RAPT_SLOT_BYTES);
    map.terms = rapt_take(&end, (s.key_rows ? columns : rows) * (int)sizeof(rapt_row_terms));
    map.exchange = rapt_take(&end, s.column_warps * rows * 4);
    int threads = s.row_warps * s.column_warps * lanes;
    map.queue = rapt_take(&end, s.key_rows ? rapt_queue_length(threads, columns) * 8 : 0);
    map.bytes = end;
    return map;
}

/* Gradients that blocks add up are fp32 [entry][token][head][dim], with this many dims. */
RAPT_INLINE int rapt_summed_dim(int64_t dim) {
    return rapt_ceil_div((int)dim, 16) * 16;
}

typedef struct rapt_gather_arguments {
    rapt_portable_arguments common;
    float *d_q_sums, *d_k_sums, *d_v_sums; /* null where the kernel adds nothing */
} rapt_gather_arguments;

/* For the kernel that turns such sums into a gradient. */
typedef struct rapt_sums_arguments {
    rapt_tensor gradient;
    float *sums;
    int64_t rows;
    int tokens, heads, dim;
    float scale;
} rapt_sums_arguments;

#endif
