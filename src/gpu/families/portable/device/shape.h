/* What the host and the portable kernels agree on: a variant's parameters, the shared-memory map
 * that follows from them, and the kernels' argument.
 *
 * A block owns a tile of rows and walks tiles of columns. Rows are queries, except in the backward
 * kernel that makes dK and dV, where they are keys. */
#ifndef RAPT_PORTABLE_SHAPE_H
#define RAPT_PORTABLE_SHAPE_H

#include "gpu/prim/tile.h"
#include "gpu/side/device/arguments.h"
#include "gpu/side/device/tile_map.h"
#include "rules/number.h"
#include "rules/sequence.h"

/* Each is a field of the shape on the host, and a -D value on the device. */
#define RAPT_PORTABLE_FIELDS(X)                                                                    \
    X(q_type, Q_TYPE)                                                                              \
    X(kv_type, KV_TYPE)                                                                            \
    X(d_out_type, D_OUT_TYPE)   /* 0 in forward */                                                 \
    X(narrow_type, NARROW_TYPE) /* of the results that are not fp32 */                             \
    X(fp8_type, FP8_TYPE)       /* of forward's matrix instructions; 0 if they have 16 bits */     \
    X(wide_in, WIDE_IN)         /* every input is known to be rapt_is_wide */                      \
    X(wide_out, WIDE_OUT)       /* so is every result, and each has 16 bits */                     \
    X(regular, REGULAR)         /* see rapt_is_regular */                                          \
    X(paged, PAGED)                                                                                \
    X(token_descales, TOKEN_DESCALES)                                                              \
    X(latent, LATENT) /* there is a qv; needs CHUNK */                                             \
    X(masked, MASKED) /* by a boolean, block or draft mask */                                      \
    X(dropout, DROPOUT)                                                                            \
    X(max_logit, MAX_LOGIT)                                                                        \
    X(tangent, TANGENT) /* it is the pass's tangent; see tangent.h */                              \
    X(split, SPLIT)     /* forward leaves partial results */                                       \
    X(key_rows, KEY_ROWS)                                                                          \
    X(fused, FUSED)   /* the key kernel also adds up dQ, by atomics */                             \
    X(dim_qk, DIM_QK) /* padded */                                                                 \
    X(dim_v, DIM_V)                                                                                \
    X(slice_qk, SLICE_QK) /* the part of the head dim whose results a block makes */               \
    X(slice_v, SLICE_V)                                                                            \
    X(chunk, CHUNK)         /* if whole rows do not fit: the dims loaded at a time */              \
    X(row_warps, ROW_WARPS) /* warps form a grid over a tile of scores */                          \
    X(column_warps, COLUMN_WARPS)                                                                  \
    X(row_blocks, ROW_BLOCKS) /* a warp's part of that tile, in 16x16 blocks */                    \
    X(column_blocks, COLUMN_BLOCKS)                                                                \
    X(patch_rows, PATCH_ROWS) /* a warp's part of a tile of dQ, likewise */                        \
    X(patch_columns, PATCH_COLUMNS)                                                                \
    X(stages, STAGES)       /* buffers for the columns in backward */                              \
    X(hold, HOLD)           /* the rows' operands stay in registers */                             \
    X(occupancy, OCCUPANCY) /* blocks that a multiprocessor should hold */

#define RAPT_PORTABLE_MEMBER(field, macro) int field;
typedef struct rapt_portable_shape {
    RAPT_PORTABLE_FIELDS(RAPT_PORTABLE_MEMBER)
    int bias_type; /* BIAS_TYPE, which comes with the other score steps */
} rapt_portable_shape;

/* fp32 is multiplied as three bf16 parts, each in a plane of its own. */
#define RAPT_PARTS(q_type) ((q_type) == RAPT_F32 ? 3 : 1)

/* The planes of a panel for fp8 instructions: see fp8.h. */
#define RAPT_FP8_PLANES(q_type, fp8_type)                                                          \
    ((q_type) == RAPT_E4M3_FNUZ && (fp8_type) == RAPT_E4M3 ? 2 : 1)

/* Bytes in a row of a staged bias or mask. */
#define RAPT_ARRAY_PITCH(keys, size) ((keys) * (size) + 16)

/* Dropout cells along one side of a tile, which may start anywhere in a block of 16. */
#define RAPT_CELLS(count) ((count) / 4 + 4)

/* What backward needs of a query row. */
typedef struct __attribute__((aligned(16), may_alias)) rapt_row_terms {
    float exponent; /* minus the LSE, in base 2 */
    float delta;
    float reference, log_sum;
} rapt_row_terms;

/* Byte offsets. Those from columns_qk to cells repeat for each stage. */
typedef struct rapt_portable_map {
    int rows_qk, rows_v;
    int t_rows_qk, t_rows_v;
    int columns_qk, columns_v, terms, t_columns_qk, t_columns_v, t_terms, bias, mask, cells;
    int stage_bytes;
    int probs, d_scores, t_d_scores, intervals;
    int marks;  /* of the second planes of fp8 */
    int parked; /* the block's coordinates */
    int bytes;
} rapt_portable_map;

RAPT_INLINE int rapt_take(int *end, int bytes) {
    int start = *end;
    *end += (bytes + 127) & ~127;
    return start;
}

RAPT_INLINE rapt_portable_map rapt_portable_map_of(rapt_portable_shape s) {
    int rows = 16 * s.row_warps * s.row_blocks;
    int columns = 16 * s.column_warps * s.column_blocks;
    int queries = s.key_rows ? columns : rows;
    int keys = s.key_rows ? rows : columns;
    int parts = s.fp8_type ? RAPT_FP8_PLANES(s.q_type, s.fp8_type) : RAPT_PARTS(s.q_type);
    int qk_width = s.chunk ? s.chunk : s.fp8_type ? s.dim_qk / 2 : s.dim_qk;
    int v_width = s.d_out_type && !s.chunk ? s.dim_v : s.slice_v;
    int v_plane =
        s.fp8_type ? v_width * RAPT_TILE_PITCH(columns / 2) : columns * RAPT_TILE_PITCH(v_width);
    int bias_pitch = s.bias_type ? RAPT_ARRAY_PITCH(keys, rapt_type_size(s.bias_type)) : 0;
    int scores = parts * rows * RAPT_TILE_PITCH(columns);
    bool shares = s.column_warps > 1;

    rapt_portable_map map;
    int end = 0;
    map.rows_qk = rapt_take(&end, parts * rows * RAPT_TILE_PITCH(qk_width));
    map.rows_v =
        rapt_take(&end, s.d_out_type && !s.chunk ? parts * rows * RAPT_TILE_PITCH(v_width) : 0);
    bool t_rows = s.tangent && !s.chunk;
    map.t_rows_qk = rapt_take(&end, t_rows ? map.rows_v - map.rows_qk : 0);
    map.t_rows_v = rapt_take(&end, t_rows && s.key_rows ? map.t_rows_qk - map.rows_v : 0);
    map.columns_qk = rapt_take(&end, parts * columns * RAPT_TILE_PITCH(qk_width));
    map.columns_v = rapt_take(&end, parts * v_plane);
    map.terms = rapt_take(&end, s.d_out_type ? queries * (int)sizeof(rapt_row_terms) : 0);
    map.t_columns_qk = rapt_take(&end, s.tangent ? map.columns_v - map.columns_qk : 0);
    map.t_columns_v = rapt_take(&end, s.tangent && !s.key_rows ? map.terms - map.columns_v : 0);
    map.t_terms = rapt_take(&end, s.tangent ? map.t_columns_qk - map.terms : 0);
    map.bias = rapt_take(&end, queries * bias_pitch);
    map.mask = rapt_take(&end, s.masked ? queries * RAPT_ARRAY_PITCH(keys, 1) : 0);
    map.cells = rapt_take(&end, s.dropout ? 4 * RAPT_CELLS(queries) * RAPT_CELLS(keys) : 0);
    map.stage_bytes = end - map.columns_qk;
    end += (s.stages - 1) * map.stage_bytes;
    map.probs = rapt_take(&end, shares && s.key_rows ? scores : 0);
    map.d_scores = rapt_take(&end, shares || s.fused ? scores : 0);
    map.t_d_scores = rapt_take(&end, s.tangent && (shares || s.fused) ? scores : 0);
    map.intervals = rapt_take(&end, rows * 8);
    map.marks = rapt_take(&end, s.fp8_type ? 3 * s.row_warps : 0);

    /* Results leave through the same memory: 16 rows for each warp, or a whole tile of dBias. */
    int widest = rapt_max(s.slice_qk, s.slice_v) / s.column_warps;
    int leaving = s.row_warps * s.column_warps * 16 * (2 * widest + 16);
    end = rapt_max(end, s.slice_v ? leaving : rows * (columns + 1) * 4);
    map.parked = rapt_take(&end, 128);
    map.bytes = end;
    return map;
}

/* Whether each sequence is a whole batch entry and no head has a value of its own. Then a block
 * reads nothing before its first tile, and the lengths take no registers. */
RAPT_INLINE bool rapt_is_regular(const rapt_problem *p) {
    return !rapt_is_ragged(&p->queries) && !rapt_is_ragged(&p->keys) && !p->queries.positions &&
           !p->keys.positions && !p->cache_index && !p->chunk && !p->sinks.type &&
           !rapt_is_fp8(p->k.type);
}

/* The kernels that work row by row: prepare, finish and combine. */
#define RAPT_ROW_KERNEL_THREADS 256
#define RAPT_ROW_KERNEL_TILE 64
#define RAPT_FINISH_DIMS 64
#define RAPT_FINISH_PITCH (RAPT_FINISH_DIMS + 4) /* floats */

typedef struct rapt_portable_arguments {
    rapt_problem problem;
    int tiles;   /* of rows in one head of one batch entry */
    int section; /* heads that run side by side, because the L2 cache holds their columns */
    int slices;  /* blocks that share a tile of rows */
    int splits;
    rapt_tile_map tile_map;
    rapt_row_terms *terms;      /* [entry][head][token] */
    rapt_row_terms *t_terms;    /* the twin problem's: `reference` is t_lse, and `delta` dO.t_out */
    float *d_q_sums;            /* [entry][head][16 rows][16 dims][256], or null */
    int d_q_groups, d_q_blocks; /* the lengths of its third and fourth axes */
    rapt_tensor parts;          /* unnormalised outputs; the head axis is [head][split] */
    rapt_tensor part_stats;     /* their references and sums */
} rapt_portable_arguments;

/* A small dBias would leave the card idle, so its sums can be cut into parts. Then the first launch
 * writes each part to the workspace, and a second adds them up. */
typedef struct rapt_bias_arguments {
    rapt_portable_arguments common;
    int shares[4];      /* blocks along each axis, the summed ones too */
    rapt_tensor target; /* d_bias, or part 0 */
    int parts;
    int64_t part_stride; /* the elements of dBias */
    int adding;          /* this is the second launch */
} rapt_bias_arguments;

#endif
