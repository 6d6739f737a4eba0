/* What the back ends' tangent passes share. rules/tangent.h has their arithmetic. */
#ifndef RAPT_CORE_TANGENT_H
#define RAPT_CORE_TANGENT_H

#include "rules/features.h"

/* What the CPU and the portable family take in a tangent pass. The bias, the slopes and the sinks
 * are constants there. */
RAPT_INLINE rapt_features rapt_tangent_features(rapt_pass pass) {
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_FEATURE(SOFTCAP) | RAPT_FEATURE(ALIBI) |
                         RAPT_FEATURE(BIAS) | RAPT_MASK_FEATURES | RAPT_FEATURE(SINKS) |
                         RAPT_FEATURE(FP32) | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC) |
                         RAPT_FEATURE(ANY_LAYOUT);
    return rapt_is_backward(pass) ? both | RAPT_FEATURE(WIDE_D_OUT) | RAPT_FEATURE(D_LSE) : both;
}

/* The problem with the tangents in place of q, k, v, out and the LSE. Through it, the code that
 * loads those tensors, or works out a row's delta, serves their tangents too. */
RAPT_INLINE rapt_problem rapt_twin_problem(const rapt_problem *p) {
    const rapt_tensor absent = {0};
    rapt_problem twin = *p;
    twin.q = p->t_q;
    twin.k = p->t_k;
    twin.v = p->t_v;
    twin.out = p->t_out;
    twin.lse = p->t_lse;
    twin.stats = twin.d_lse = absent;
    return twin;
}

#endif
