/* What the host and the wide kernels agree on: how a problem is cut, arguments and shared memory.
 *
 * A unit is one KV head of one sequence. Its scores are a grid of tiles, with a column for each
 * tile of keys and a row for each tile of queries of each query head. Heads count fastest, so the
 * rows that see a column are consecutive. A piece is a part of one grid, or several whole ones. */
#ifndef RAPT_WIDE_ARGUMENTS_H
#define RAPT_WIDE_ARGUMENTS_H

#include "gpu/persistent/device/layout.h"
#include "rules/band.h"

#define WIDE_TILE 128     /* tokens along each side of a tile */
#define WIDE_STEP 64      /* terms that a stage adds to each sum; also a consumer's rows */
#define WIDE_HELD_DIM 256 /* the most dims of q and of d_out that registers hold */
#define WIDE_CONSUMERS 2
#define WIDE_WARP_ROWS 16
#define WIDE_THREADS 384
#define WIDE_PREPARE_ROWS 64 /* of a block, with four threads for each */

/* Shared memory has the barriers and the records, then the stages, then any staging. */
#define WIDE_CONTROL_BYTES 1024
#define WIDE_MOST_STAGES 8
#define WIDE_STAGING_BYTES (WIDE_TILE * WIDE_TILE * 2)

RAPT_INLINE int wide_stage_bytes(int width) {
    return (WIDE_TILE + width) * WIDE_STEP * 2;
}

/* The workspace keeps a tile's P and then its dS, each as two panels with a row for each query. */
enum { WIDE_P, WIDE_DS, WIDE_PLANES };
enum { WIDE_D_Q, WIDE_D_K, WIDE_D_V, WIDE_GRADIENTS };

typedef struct wide_piece {
    int first_unit, units, first_row, rows, first_column, columns;
    int first_tile, pitch; /* in the workspace: see wide_kept_entry */
} wide_piece;

/* `unit` counts from the piece's first. Units lie in pairs, with `pitch` tiles to a row, and the
 * second is turned half round. Two causal units then need little more room than one whole. */
RAPT_INLINE int wide_kept_entry(const wide_piece *piece, int unit, int row, int column, int plane) {
    int tile = (row - piece->first_row) * piece->pitch + column - piece->first_column;
    int pair_tiles = piece->rows * piece->pitch;
    tile = unit / 2 * pair_tiles + (unit % 2 ? pair_tiles - 1 - tile : tile);
    return WIDE_PLANES * (piece->first_tile + tile) + plane;
}

RAPT_INLINE int64_t wide_delta_index(const rapt_problem *p, int batch, int head, int token) {
    return (batch * p->heads_q + head) * p->len_q + token;
}

typedef struct wide_mapped {
    tensor_map map;
    map_axes axes;
} wide_mapped;

/* Launches use two counters of tickets in turn, and each zeroes the next one's. */
typedef struct wide_work {
    wide_piece piece;
    ticket_schedule schedule;
    uint32_t *next_counter;
    bool beside; /* it needs nothing of the launch before it, and starts while that one runs */
} wide_work;

typedef struct wide_prepare_arguments {
    rapt_problem p;
    float *deltas;
    uint32_t *next_counter;
} wide_prepare_arguments;

typedef struct wide_scores_arguments {
    wide_mapped q, k, d_out, v, kept;
    wide_work work;
    const float *deltas;
    rapt_problem p;
} wide_scores_arguments;

typedef struct wide_products_arguments {
    wide_mapped factors[WIDE_GRADIENTS], kept; /* k, q and d_out; P and dS */
    wide_work work;
    int parts[WIDE_GRADIENTS]; /* that a gradient's dims are cut into; 0 if it is not wanted */
    /* What earlier pieces of a unit have summed, in fp32: dQ of this piece's rows, and dK and dV of
     * all columns. */
    float *sums[WIDE_GRADIENTS];
    rapt_problem p;
} wide_products_arguments;

#endif
