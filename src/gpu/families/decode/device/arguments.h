/* What the host and the decode kernels agree on: arguments, workspace and shared memory.
 *
 * A unit (side/device/parts.h) is one tile of one KV head's packed rows. A team's blocks together
 * read whole runs of the cache. */
#ifndef RAPT_KERNELS_DECODE_ARGUMENTS_H
#define RAPT_KERNELS_DECODE_ARGUMENTS_H

#include "gpu/prim/tile.h"
#include "gpu/side/device/parts.h"

#define RAPT_DECODE_MOST_TILE_K 128

/* The value columns whose sums fit one warp's registers. */
#define RAPT_DECODE_WARP_COLUMNS 256

/* Starting and finishing a unit takes about as long as this many keys. */
#define RAPT_DECODE_UNIT_KEYS 128

/* A smaller share of keys saves less than it costs to join. */
#define RAPT_DECODE_LEAST_SHARE 128

/* Past this many query tokens, a sequence is better off with a prefill family. */
#define RAPT_DECODE_MOST_TOKENS 16

/* The most sequences that are scheduled before their lengths are known to be written. */
#define RAPT_DECODE_GUESSED 32

typedef struct rapt_decode_spans {
    rapt_span queries, keys;
} rapt_decode_spans;

typedef struct rapt_decode_arguments {
    rapt_problem problem;
    rapt_part_slots slots;
    int32_t *left_lengths; /* [batch] query tokens left to another family; may be null */
    rapt_divisor group, page_size, team_size;
    int teams;
    int ragged;      /* sequences can differ, so the schedule depends on the device's memory */
    int settled;     /* the previous kernel is a side pass, which writes no lengths */
    int splits;      /* equal parts of each unit; 0 gives each team an equal share of all keys */
    int guesses;     /* see attend */
    int rehearses;   /* one more block follows the teams: see rehearsal */
    int plain_spans; /* the keys have only lengths, and the queries at most offsets */
    int even_jobs;   /* so many whole jobs fill the card, if the sequences prove equally long */
    int fill_blocks; /* the join's */
} rapt_decode_arguments;

typedef struct rapt_decode_shape {
    int dim_qk, dim_v; /* padded */
    int row_warps, side_warps, tile_k, stages;
    int packing; /* the cache's numbers in 16 bits */
    int v_in_k, latent;
    int grouped; /* Hopper's warpgroups do the products */
} rapt_decode_shape;

/* A tile of the cache is padded by less than this many 16-bit columns. */
RAPT_INLINE int rapt_decode_column_step(int grouped, int side_warps) {
    return grouped ? 64 * side_warps : 16;
}

/* Offsets in shared memory. The queries come first. */
typedef struct rapt_decode_map {
    int qv;
    int ring, stage_bytes, stage_v; /* stage_v is within a stage */
    int weights, traded, spans, votes;
    int bytes;
} rapt_decode_map;

RAPT_INLINE rapt_decode_map rapt_decode_map_of(rapt_decode_shape s) {
    int rows = 16 * s.row_warps;
    int trading_rows = s.side_warps > 1 ? rows : 0;
    rapt_decode_map map;
    map.qv = rows * RAPT_TILE_PITCH(s.dim_qk);
    map.ring = map.qv + (s.latent ? rows * RAPT_TILE_PITCH(s.dim_v) : 0);
    map.stage_v = s.tile_k * RAPT_TILE_PITCH(s.dim_qk / s.packing);
    map.stage_bytes =
        map.stage_v + (s.v_in_k ? 0 : s.tile_k * RAPT_TILE_PITCH(s.dim_v / s.packing));
    map.weights = map.ring + s.stages * map.stage_bytes;
    map.traded = map.weights + trading_rows * RAPT_TILE_PITCH(s.tile_k);
    map.spans = map.traded + trading_rows * s.side_warps * 4;
    map.votes = map.spans + RAPT_DECODE_GUESSED * (int)sizeof(rapt_decode_spans);
    map.bytes = map.votes + s.row_warps * s.side_warps * 4;
    return map;
}

#endif
