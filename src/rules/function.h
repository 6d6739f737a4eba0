/* Users' functions in a GPU kernel. A variant that has any defines FUNCTIONS_AT, the offset of the
 * problem in its argument, and is given rules/generated.h, which core/function/print.c prints:
 *
 *   RAPT_ONLY_ADDS      score_mod's derivative is 1
 *   RAPT_HAS_MASK_MOD   mask_mod can hide a score
 *   rapt_score_mod      the new score and its derivative; `distance` is at.query - at.key
 *   rapt_keeps_at, rapt_faults_at       those outputs at one score
 *   rapt_keeps_over, rapt_faults_over   their bounds over a box
 *   rapt_key_terms, rapt_keeps_with_key     rapt_keeps_at in two steps; likewise for the query
 *   rapt_share_of       for each of RAPT_SHARE_COUNT reads, where the score's gradient goes
 *
 * Any other variant gets the identities below. */
#ifndef RAPT_RULES_FUNCTION_H
#define RAPT_RULES_FUNCTION_H

#include "rules/captured.h"
#include "rules/score.h"

#ifndef RAPT_HOOK_TANH
#define RAPT_HOOK_TANH rapt_tanh
#endif

typedef struct rapt_modified {
    float value, derivative;
} rapt_modified;

RAPT_INLINE rapt_modified rapt_modified_to(uint32_t value, uint32_t derivative) {
    rapt_modified made = {rapt_bits_float(value), rapt_bits_float(derivative)};
    return made;
}

/* The dense element `offset` of a tensor's gradient gets the new score's, times `partial`. */
typedef struct rapt_share {
    int tensor, depends; /* what the offset varies with */
    int offset;
    float partial;
} rapt_share;

RAPT_INLINE rapt_share rapt_share_in(int tensor, int depends, uint32_t offset, uint32_t partial) {
    rapt_share made = {tensor, depends, (int)offset, rapt_bits_float(partial)};
    return made;
}

#ifdef FUNCTIONS_AT
#include "rules/bounds.h"

#include "rules/generated.h"

#define RAPT_HAS_FUNCTIONS 1

/* They come before the kernel's own argument, of which `p` must be a part. */
RAPT_INLINE const rapt_bindings *rapt_bindings_of(const rapt_problem *p) {
    return (const rapt_bindings *)((const char *)p - FUNCTIONS_AT) - 1;
}

RAPT_INLINE rapt_modified rapt_modify(const rapt_problem *p, rapt_point at, float score,
                                      float distance) {
    return rapt_score_mod(rapt_bindings_of(p), at, score, distance);
}

RAPT_INLINE bool rapt_function_keeps(const rapt_problem *p, rapt_point at) {
    return rapt_keeps_at(rapt_bindings_of(p), at) != 0;
}

/* These take a point of a band, and the terms of its column. */
RAPT_INLINE rapt_terms rapt_column_terms(const rapt_problem *p, rapt_point at, bool transposed) {
    at = rapt_point_turned(at, transposed);
    return transposed ? rapt_query_terms(rapt_bindings_of(p), at)
                      : rapt_key_terms(rapt_bindings_of(p), at);
}

RAPT_INLINE bool rapt_keeps_with(const rapt_problem *p, rapt_point at, bool transposed,
                                 rapt_terms terms) {
    at = rapt_point_turned(at, transposed);
    return transposed ? rapt_keeps_with_query(rapt_bindings_of(p), at, terms)
                      : rapt_keeps_with_key(rapt_bindings_of(p), at, terms);
}
#else
#define RAPT_HAS_FUNCTIONS 0
#define RAPT_ONLY_ADDS 1
#define RAPT_HAS_MASK_MOD 0

RAPT_INLINE rapt_modified rapt_modify(const rapt_problem *p, rapt_point at, float score,
                                      float distance) {
    (void)p, (void)at, (void)distance;
    rapt_modified same = {score, 1.0f};
    return same;
}

RAPT_INLINE bool rapt_function_keeps(const rapt_problem *p, rapt_point at) {
    (void)p, (void)at;
    return true;
}
#endif

#endif
