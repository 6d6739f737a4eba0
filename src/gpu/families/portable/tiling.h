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
