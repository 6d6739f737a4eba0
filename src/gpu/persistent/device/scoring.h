/* The score hook as the persistent kernels take it, with the scale left to the exponent. */
#ifndef RAPT_PERSISTENT_SCORING_H
#define RAPT_PERSISTENT_SCORING_H

#include "gpu/prim/hopper.h"

/* The quick tanh is close enough for probabilities, but not for a score that is itself an output.
 * Only forward's variants define MAX_LOGIT. */
#ifndef MAX_LOGIT
#define MAX_LOGIT 0
#endif
#define RAPT_HOOK_TANH(x) (MAX_LOGIT ? rapt_tanh(x) : rapt_quick_tanh(x))
#define RAPT_HOOK_THRIFTY 1
#include "rules/hook.h"
#include "rules/softmax.h"

/* What the hook leaves for the exponent to multiply by. */
RAPT_INLINE float pending_scale(const rapt_problem *p, float scale) {
    return rapt_hook_scale(p, RAPT_DEFINED_STEPS, scale);
}

RAPT_INLINE void scale_scores(float *s, int count, float unit) {
    RAPT_UNROLL
    for (int i = 0; i < count; i++) s[i] = rapt_rounded_product(s[i], unit);
}

#endif
