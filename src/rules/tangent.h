/* The tangent passes' arithmetic for one score. Include this after rules/hook.h's arithmetic.
 *
 * With P the probabilities, T the scores' tangents and sums along each row, forward's tangent is
 *
 *     t_lse = sum P T        t_out = (P T) v + P t_v - t_lse out
 *
 * Both sums are linear in the weights, so they are rescaled with the online softmax as out is.
 * In a row with one strong key, t_out's first and last terms nearly cancel, but the errors of
 * rounding P and P T for the products would not. So in the last term, t_lse takes on those errors
 * too.
 *
 * Backward makes d_v from P, and d_q and d_k from the products' gradient. The product rule gives
 * their tangents from the three values of a rapt_tangent_terms. */
#ifndef RAPT_RULES_TANGENT_H
#define RAPT_RULES_TANGENT_H

#include "rules/hook.h"

/* A value and its tangent. */
typedef struct rapt_dual {
    rapt_real value, tangent;
} rapt_dual;

typedef struct rapt_tangent_terms {
    rapt_real t_prob;
    rapt_dual d_product; /* by the scaled product q.k */
} rapt_tangent_terms;

/* `t_product` is the scaled product's tangent, and `surplus` is dO.v less the row's delta.
 * `derivative` and `bend` are a rapt_score's, and count only if the score is `curved`. */
RAPT_INLINE rapt_tangent_terms rapt_tangent_terms_of(rapt_real prob, rapt_real t_product,
                                                     rapt_real t_lse, rapt_dual surplus,
                                                     bool curved, rapt_real derivative,
                                                     rapt_real bend) {
    rapt_real t_prob = prob * ((curved ? t_product * derivative : t_product) - t_lse);
    rapt_dual d = {prob * surplus.value,
                   rapt_real_fma(t_prob, surplus.value, prob * surplus.tangent)};
    if (curved) {
        d.tangent = rapt_real_fma(d.value, bend * t_product, d.tangent) * derivative;
        d.value *= derivative;
    }
    rapt_tangent_terms terms = {t_prob, d};
    return terms;
}

#endif
