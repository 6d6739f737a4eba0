/* What the host and the dBias kernel agree on: its argument and its shared memory. */
#ifndef RAPT_HOPPER_BIAS_GRADIENT_ARGUMENTS_H
#define RAPT_HOPPER_BIAS_GRADIENT_ARGUMENTS_H

#include "gpu/families/hopper/device/backward_arguments.h"

#define BIAS_CONSUMERS 2
#define BIAS_TILE (BIAS_CONSUMERS * HOPPER_GROUP_ROWS) /* queries, and keys */
#define BIAS_THREADS ((BIAS_CONSUMERS + 1) * 128)
#define BIAS_STAGES 5
#define BIAS_BUFFERS 2

/* Offsets in shared memory. A stage holds two panels: of Q and K, or of dO and V. */
enum {
    BIAS_PANEL_BYTES = BIAS_TILE * MAP_PANEL_BYTES,
    BIAS_STAGE_BYTES = 2 * BIAS_PANEL_BYTES,
    BIAS_TILE_BYTES = BIAS_TILE * BIAS_TILE * 2,
    BIAS_AT_TILES = BIAS_STAGES * BIAS_STAGE_BYTES,
    BIAS_AT_STAGE_FULL = BIAS_AT_TILES + BIAS_BUFFERS * BIAS_TILE_BYTES,
    BIAS_AT_STAGE_EMPTY = BIAS_AT_STAGE_FULL + 8 * BIAS_STAGES,
    BIAS_AT_TILE_FULL = BIAS_AT_STAGE_EMPTY + 8 * BIAS_STAGES,
    BIAS_AT_TILE_EMPTY = BIAS_AT_TILE_FULL + 8 * BIAS_BUFFERS,
    BIAS_SHARED_BYTES = BIAS_AT_TILE_EMPTY + 8 * BIAS_BUFFERS,
};

typedef struct bias_gradient_arguments {
    tensor_map q, k, v, d_out, bias;
    map_axes q_axes, k_axes, v_axes, d_out_axes, bias_axes;
    backward_workspace w;
    int tiles;
    int summed_batch, summed_heads; /* 1, or all of the axis */
    rapt_tile_map tile_map;
    rapt_problem p;
} bias_gradient_arguments;

#endif
