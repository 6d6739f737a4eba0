/* The one order of arithmetic in which chunks are folded. See chunks.h. */
#ifndef RAPT_HOPPER_CHUNK_FOLD_H
#define RAPT_HOPPER_CHUNK_FOLD_H

#include "gpu/prim/device.h"

/* A row's softmax so far: `sum` is that of exp(s - reference), and 0 with no key. */
typedef struct __attribute__((aligned(8))) row_total {
    float reference, sum;
} row_total;

typedef struct fold_weights {
    float kept, added;
} fold_weights;

/* A chunk with no key changes no bit, so it does not matter whether a tile visits it. */
RAPT_INLINE fold_weights fold_total(row_total *total, row_total chunk) {
    float reference = rapt_maximum(total->reference, chunk.reference);
    float finite = reference == -RAPT_INFINITY ? 0.0f : reference;
    fold_weights weights = {rapt_exp(total->reference - finite),
                            rapt_exp(chunk.reference - finite)};
    total->reference = reference;
    total->sum = rapt_fma(total->sum, weights.kept, rapt_rounded_product(chunk.sum, weights.added));
    return weights;
}

RAPT_INLINE float fold_value(float kept, float added, fold_weights weights) {
    return rapt_fma(kept, weights.kept, rapt_rounded_product(added, weights.added));
}

#endif
