/* Chooses the parameters of the portable kernels, and names their variants. */
#ifndef RAPT_GPU_PORTABLE_TILING_H
#define RAPT_GPU_PORTABLE_TILING_H

#include "gpu/base/runtime.h"
#include "gpu/families/portable/device/shape.h"

/* What a kernel makes. */
typedef enum rapt_portable_role {
    RAPT_MAKES_OUT,
    RAPT_MAKES_D_KV,
    RAPT_MAKES_D_Q,
    RAPT_MAKES_D_BIAS
} rapt_portable_role;

typedef struct rapt_portable_request {
    const rapt_target *target;
    const rapt_problem *problem;
    rapt_portable_role role;
    bool wide_in, wide_out;
    bool split;
    bool fused;              /* a wish: the shape says whether it was granted */
    rapt_settings *settings; /* null takes none */
} rapt_portable_request;

rapt_status rapt_portable_shape_for(const rapt_portable_request *request,
                                    rapt_portable_shape *shape);

void rapt_portable_variant(const rapt_portable_request *request, const rapt_portable_shape *shape,
                           rapt_variant *variant);

/* Parts of those two that the gathering kernels share: the fields that follow from the options; the
 * settings of the grid of warps; and a variant's values and name. */
rapt_portable_shape rapt_portable_options(const rapt_portable_request *request);
rapt_status rapt_portable_take_grid(const rapt_portable_request *request, int most_column_warps,
                                    rapt_portable_shape *shape);
void rapt_portable_describe(const rapt_portable_request *request, const rapt_portable_shape *shape,
                            const char *source, const char *name, rapt_variant *variant);

/* A kernel's tile of rows, and the blocks that share one. The tile is 0 if it does not run. */
typedef struct rapt_portable_grid {
    int tile_rows, slices;
} rapt_portable_grid;

/* In one head of one batch entry; see first_tile in gpu/families/portable/device/work.h. */
static inline int rapt_portable_tiles(const rapt_problem *p, bool key_rows, int tile_rows) {
    int tokens = (int)(key_rows ? p->len_k : p->len_q);
    bool packed = (key_rows ? p->keys : p->queries).offsets != NULL;
    return packed ? tokens / tile_rows + (int)p->batch : rapt_ceil_div(tokens, tile_rows);
}

static inline int rapt_tile_rows(const rapt_portable_shape *s) {
    return 16 * s->row_warps * s->row_blocks;
}

static inline int rapt_tile_columns(const rapt_portable_shape *s) {
    return 16 * s->column_warps * s->column_blocks;
}

/* The blocks that share a tile of rows, each with a slice of the head dim. */
static inline int rapt_slices(const rapt_portable_shape *s) {
    return s->d_out_type ? s->dim_qk / s->slice_qk : s->dim_v / s->slice_v;
}

/* The longest sequence that a side is expected to have. */
static inline int64_t rapt_expected_length(const rapt_sequences *side, int64_t tokens) {
    return side->max_length ? side->max_length : tokens;
}

#endif
