/* Chooses the parameters of the brief kernels, and names their variants. */
#ifndef RAPT_GPU_BRIEF_TILING_H
#define RAPT_GPU_BRIEF_TILING_H

#include "gpu/base/runtime.h"
#include "gpu/families/brief/device/shape.h"

#define RAPT_BRIEF_MOST_DIM 128
#define RAPT_BRIEF_MOST_KEYS 1024

/* Whether a tensor has a value for each query, and the same for every batch entry. */
static inline bool rapt_brief_is_shared(const rapt_problem *p, const rapt_tensor *t) {
    return t->type && p->batch > 1 && !t->stride[RAPT_BATCH_AXIS] &&
           (t->stride[RAPT_TOKEN_AXIS] || p->len_q == 1);
}

static inline bool rapt_brief_sums_along(const rapt_problem *p, int axis) {
    const int64_t extents[] = {p->batch, p->len_q, p->heads_q, p->len_k};
    return !p->d_bias.stride[axis] && extents[axis] > 1;
}

static inline int rapt_brief_bias_gradient(const rapt_problem *p) {
    if (!p->d_bias.type) return RAPT_BRIEF_NO_D_BIAS;
    bool summed =
        rapt_brief_sums_along(p, RAPT_BATCH_AXIS) || rapt_brief_sums_along(p, RAPT_HEAD_AXIS);
    return summed ? RAPT_BRIEF_SUMS_D_BIAS : RAPT_BRIEF_WRITES_D_BIAS;
}

/* Returns whether it fits the registers and the shared memory. */
bool rapt_brief_shape_for(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                          rapt_settings *settings, rapt_brief_shape *shape);

void rapt_brief_variant(const rapt_problem *problem, const rapt_brief_shape *shape,
                        rapt_variant *variant);

#endif
