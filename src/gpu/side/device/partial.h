/* A piece of an output row over some of the keys, and how two such parts join. */
#ifndef RAPT_KERNELS_COMMON_PARTIAL_H
#define RAPT_KERNELS_COMMON_PARTIAL_H

#include "gpu/side/device/piece.h"

typedef struct rapt_partial {
    float reference;   /* the largest score; -inf with no key */
    float sum;         /* of exp(s - reference) */
    rapt_piece values; /* the sum of exp(s - reference) v */
} rapt_partial;

RAPT_INLINE rapt_partial rapt_empty_partial(void) {
    rapt_partial empty = {-RAPT_INFINITY, 0.0f, {{0.0f}}};
    return empty;
}

/* What to subtract from scores, so that a row with no key yet makes no NaN. */
RAPT_INLINE float rapt_finite_reference(float reference) {
    return reference == -RAPT_INFINITY ? 0.0f : reference;
}

RAPT_INLINE rapt_partial rapt_join_partials(rapt_partial a, rapt_partial b) {
    rapt_partial joined;
    joined.reference = rapt_maximum(a.reference, b.reference);
    float reference = rapt_finite_reference(joined.reference);
    float weight_a = rapt_exp(a.reference - reference);
    float weight_b = rapt_exp(b.reference - reference);
    joined.sum = rapt_fma(a.sum, weight_a, b.sum * weight_b);
    RAPT_EACH (i, RAPT_PIECE)
        joined.values.at[i] = rapt_fma(a.values.at[i], weight_a, b.values.at[i] * weight_b);
    return joined;
}

#endif
