/* What the host and the lists family's kernels agree on. docs/key-blocks.md defines the words.
 *
 * Lists are numbered by KV head, and then along q's tokens through all of its entries. Picks are
 * numbered by list, then by entry, and then by the piece of the entry's block. */
#ifndef RAPT_LISTS_ARGUMENTS_H
#define RAPT_LISTS_ARGUMENTS_H

#include "gpu/persistent/device/layout.h"
#include "rules/divisor.h"

#define LISTS_STEP_ROWS 64
#define LISTS_THREADS 128 /* of every kernel but the inversion */

/* Four lanes hold a row of a product's result, and 8 columns each of a slice. Parts and sums stay
 * in that order in the workspace. */
#define LISTS_SLICE 32
#define LISTS_ROW_LANES 4

#define LISTS_INVERT_THREADS 512
#define LISTS_BINS 8192 /* the pieces that the inversion counts at one time */
#define LISTS_INVERT_SHARED_BYTES (4 * LISTS_BINS + 256)

/* `count` picks, from `first` on in `sorted`, of one piece of one unit's keys. */
typedef struct __attribute__((aligned(16))) lists_tile {
    int unit, piece, first, count;
} lists_tile;

typedef struct lists_round {
    uint32_t tiles, drawn;
} lists_round;

/* What backward needs of a row, in one load. */
typedef struct __attribute__((aligned(16))) lists_row {
    float reference, log_sum, delta;
} lists_row;

/* A part's largest score, and the sum of its weights. */
typedef struct __attribute__((aligned(8))) lists_total {
    float reference, sum;
} lists_total;

typedef struct lists_arguments {
    rapt_problem p;
    rapt_divisor group;
    rapt_divisor head_lists;   /* of one KV head */
    rapt_divisor list_picks;   /* of one list */
    rapt_divisor block_pieces; /* of one block of key_block keys */
    int piece_keys, tile_picks, section_lists, round_lists, round_tiles;
    int key_slices, value_slices;
    int round; /* that this launch works on */

    lists_round *rounds;
    lists_tile *tiles; /* round_tiles for each round */
    int *sorted;       /* each section's picks, by piece */

    /* A round's parts. A row of one is fp16 numbers, times its unit, which is a power of two. */
    uint16_t *parts;     /* (pick, slice, head, lane, 8) */
    float *units;        /* (pick, head) */
    lists_total *totals; /* (pick, head); forward only */

    lists_row *rows; /* (list, head); backward only, as is the next */
    float *key_sums; /* dK and then dV: (KV head, key, half of a slice, lane, 4) */
} lists_arguments;

/* Offsets in shared memory. In forward, the members that only backward has take no room. */
typedef struct lists_layout {
    int k, v, q, d_out, stage_bytes, p, ds, ticket, bytes;
} lists_layout;

RAPT_INLINE lists_layout lists_layout_of(bool backward, int keys, int dim_qk, int dim_v) {
    lists_layout at = {0};
    int weights = backward ? shared_tile_bytes(LISTS_STEP_ROWS, keys, 2) : 0;
    at.k = shared_place(&at.bytes, shared_tile_bytes(keys, dim_qk, 2));
    at.v = shared_place(&at.bytes, shared_tile_bytes(keys, dim_v, 2));
    at.q = shared_place(&at.bytes, shared_tile_bytes(LISTS_STEP_ROWS, dim_qk, 2));
    at.d_out = shared_place(&at.bytes, backward ? shared_tile_bytes(LISTS_STEP_ROWS, dim_v, 2) : 0);
    at.stage_bytes = at.bytes - at.q;
    shared_place(&at.bytes, backward ? at.stage_bytes : 0);
    at.p = shared_place(&at.bytes, weights);
    at.ds = shared_place(&at.bytes, weights);
    at.ticket = shared_place(&at.bytes, 16);
    return at;
}

#endif
