/* Factors for each cached token of an fp8 cache. K's multiplies the token's product with a query,
 * and V's its weight, after the weights have been summed. Neither is rounded into an operand. */
#ifndef RAPT_RULES_DESCALE_H
#define RAPT_RULES_DESCALE_H

#include "rules/sequence.h"

/* A key that is not there is zeros, whatever its factor. */
RAPT_INLINE float rapt_token_descale(const rapt_tensor *t, rapt_place place, int kv_head) {
    if (place.entry < 0) return 1.0f;
    return ((const float *)t->data)[rapt_row_offset(t, place.entry, place.token, kv_head)];
}

/* The factor that makes a row's largest magnitude the largest number of its fp8 type. */
RAPT_INLINE float rapt_descale_for(float largest, int type) {
    float descale = largest / (type == RAPT_E4M3 ? 448.0f : 240.0f);
    return descale > 0x1p-126f ? descale : 0x1p-126f;
}

/* What the store divides a row by. A row of zeros has the least factor, and must stay zeros. */
RAPT_INLINE float rapt_store_divisor(float head_descale, float token_descale) {
    float both = head_descale * token_descale;
    return both == 0.0f ? head_descale : both;
}

/* Weights that are rounded to fp16 must stay near 1 with V's factor in them. So a row's reference
 * follows the scores plus this, the factor's log, which is bounded to keep the sum inside fp32. */
RAPT_INLINE float rapt_descale_lift(float descale) {
    float lift = rapt_log(rapt_abs(descale));
    return lift > 40.0f ? 40.0f : lift > -40.0f ? lift : -40.0f;
}

#endif
