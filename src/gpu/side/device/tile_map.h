/* A summary of mask, block_mask and mask_mod, by which kernels skip the tiles that are wholly
 * hidden and ask the masks only where they matter. It is counted in tokens, so any tiling of any
 * sequence can consult it. gpu/side/tile_map.h makes it. */
#ifndef RAPT_KERNELS_COMMON_TILE_MAP_H
#define RAPT_KERNELS_COMMON_TILE_MAP_H

#include "rules/divisor.h"

#define RAPT_MAP_SQUARE 64 /* queries and keys behind one entry */
#define RAPT_MAP_THREADS 256

/* Bits of a tile's kind. Skip it without the first; without the second it needs no mask. */
enum { RAPT_TILE_KEEPS = 1, RAPT_TILE_HIDES = 2 };

/* Set in each entry that has been worked out, so that a zeroed memo knows nothing. */
#define RAPT_MAP_KNOWN 4

typedef struct rapt_tile_map {
    uint8_t *kinds;    /* null: every tile has both bits */
    int64_t stride[4]; /* along (batch, query square, head, key square); 0 if the masks broadcast */
    int extent[4];     /* 1 where the stride is 0 */
} rapt_tile_map;

typedef struct rapt_tile_map_arguments {
    rapt_problem problem;
    rapt_tile_map map;
    rapt_divisor extent[4]; /* the map's */
    int entries, step;      /* the grid takes `step` entries at a time */
} rapt_tile_map_arguments;

RAPT_INLINE int rapt_map_square(const rapt_tile_map *map, int axis, int token) {
    return rapt_min(token / RAPT_MAP_SQUARE, map->extent[axis] - 1);
}

/* The kind of the tile from these tokens on. It may reach past the tensors' ends, and may have a
 * bit that only its neighbours deserve. */
RAPT_INLINE int rapt_tile_kind(const rapt_tile_map *map, int batch, int head, int query_token,
                               int queries, int key_token, int keys) {
    if (!map->kinds) return RAPT_TILE_KEEPS | RAPT_TILE_HIDES;
    const uint8_t *kinds =
        map->kinds + batch * map->stride[RAPT_BATCH_AXIS] + head * map->stride[RAPT_HEAD_AXIS];
    /* With constant sizes these loops unroll, and the loads overlap. */
    int kind = 0;
    for (int down = 0; down < queries - 1 + RAPT_MAP_SQUARE; down += RAPT_MAP_SQUARE) {
        int row = rapt_map_square(map, RAPT_TOKEN_AXIS, query_token + rapt_min(down, queries - 1));
        for (int along = 0; along < keys - 1 + RAPT_MAP_SQUARE; along += RAPT_MAP_SQUARE) {
            int column =
                rapt_map_square(map, RAPT_LAST_AXIS, key_token + rapt_min(along, keys - 1));
            kind |= kinds[row * map->stride[RAPT_TOKEN_AXIS] + column];
        }
    }
    return kind & ~RAPT_MAP_KNOWN;
}

#endif
