/* What the host and the latent backward kernels agree on.
 *
 * Backward takes the queries in chunks. For each, weights.cu writes P and dS to the workspace, and
 * scatter.cu multiplies them out, a slice of the columns at a time. So a key's gradient is added
 * once for 128 heads, and the sums of one slice stay in L2. */
#ifndef RAPT_LATENT_BACKWARD_ARGUMENTS_H
#define RAPT_LATENT_BACKWARD_ARGUMENTS_H

#include "gpu/families/latent/device/arguments.h"

#define LATENT_FINISH_THREADS 256

/* `weights` is (token, step, tile of heads, P or dS) of panels, as they lie in shared memory. Their
 * rows are heads, and their columns a step's keys in the order of weight_column.
 *
 * `sums` is (panel, key, 64 columns), with d_v's panels after d_k's unless they are joined. Each 16
 * columns are in the order of a product's registers: 0, 1, 8, 9, 2, 3, 10, 11 and so on. */
typedef struct latent_backward_arguments {
    latent_inputs in;
    latent_rows d_out, out;
    char *weights;
    float *sums;
    int64_t keys;
    int first_token, tokens; /* the chunk, counted over all batch entries */
    int steps, head_tiles;   /* of one token */
    bool joined, clears;
} latent_backward_arguments;

/* Puts eight of a thread's keys side by side. It is its own inverse. */
RAPT_INLINE int weight_column(int key) {
    return (key & ~30) | (key & 6) << 2 | (key & 24) >> 2;
}

RAPT_INLINE latent_shape weights_shape(int panels) {
    latent_shape shape = {panels, 3, 0, LATENT_ROWS * LATENT_ROWS * (int)sizeof(float), 2, 0};
    return shape;
}

typedef struct scatter_shape {
    int slice_panels, head_tiles, stages;
} scatter_shape;

typedef struct scatter_layout {
    int weight_bytes, stage_bytes; /* a stage's weights, and then its slice of the keys */
    int q, d_out, stages;
    planner_layout planner;
    int rows_full, rows_empty, stage_full, stage_empty;
    int total;
} scatter_layout;

RAPT_INLINE scatter_layout scatter_layout_of(scatter_shape s) {
    scatter_layout at;
    at.weight_bytes = 2 * s.head_tiles * LATENT_PANEL_BYTES;
    at.stage_bytes = at.weight_bytes + s.slice_panels * LATENT_PANEL_BYTES;
    at.total = 0;
    at.q = shared_place(&at.total, s.head_tiles * s.slice_panels * LATENT_PANEL_BYTES);
    at.d_out = shared_place(&at.total, s.head_tiles * s.slice_panels * LATENT_PANEL_BYTES);
    at.stages = shared_place(&at.total, s.stages * at.stage_bytes);
    at.planner = planner_layout_of(&at.total);
    at.rows_full = shared_place(&at.total, 8);
    at.rows_empty = shared_place(&at.total, 8);
    at.stage_full = shared_place(&at.total, 8 * s.stages);
    at.stage_empty = shared_place(&at.total, 8 * s.stages);
    return at;
}

#endif
