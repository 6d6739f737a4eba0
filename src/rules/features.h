/* A problem's options as bits. Each family lists the bits that it takes, and is given no problem
 * with any other. A bit depends only on what a plan binds, so a run has the bits of its plan. */
#ifndef RAPT_RULES_FEATURES_H
#define RAPT_RULES_FEATURES_H

#include "rules/number.h"

/* A row is a feature's name, the word that people see, and whether a problem `p` has it. */

/* Steps that rules/hook.h takes alone. A GPU kernel gets each name as a -D value. */
#define RAPT_HOOK_ROWS(X)                                                                          \
    X(SOFTCAP, "softcap", p->softcap != 0.0f)                                                      \
    X(ALIBI, "alibi", p->alibi_slopes.type)                                                        \
    X(SCORE_MOD, "score_mod", p->score_mod)

/* What rules/band.h and rules/sequence.h work out for every family. */
#define RAPT_EXTENT_ROWS(X)                                                                        \
    X(CAUSAL, "causal", (p->flags & RAPT_CAUSAL))                                                  \
    X(TOP_LEFT, "top_left", (p->flags & RAPT_TOP_LEFT))                                            \
    X(WINDOW, "window", (p->flags & (RAPT_HAS_WINDOW_LEFT | RAPT_HAS_WINDOW_RIGHT)))               \
    X(CHUNK, "chunk", p->chunk)                                                                    \
    X(OFFSETS, "offsets", p->queries.offsets || p->keys.offsets)                                   \
    X(STARTS, "starts", p->queries.starts || p->keys.starts)                                       \
    X(LENGTHS, "lengths",                                                                          \
      p->queries.lengths || p->keys.lengths || p->queries.length_sums || p->keys.length_sums)      \
    X(POSITIONS, "positions", p->queries.positions || p->keys.positions)

#define RAPT_FEATURE_ROWS(X)                                                                       \
    X(FP32, "fp32", p->q.type == RAPT_F32)                                                         \
    X(FP8, "e4m3", p->q.type == RAPT_E4M3)                                                         \
    X(FP8_FNUZ, "e4m3fnuz", p->q.type == RAPT_E4M3_FNUZ)                                           \
    X(FP8_CACHE, "fp8_cache", p->k.type != p->q.type && !rapt_is_fp8_rows(p->k.type))              \
    X(FP8_ROWS, "fp8_rows", rapt_is_fp8_rows(p->k.type))                                           \
    X(DESCALE, "descale", p->q_descale.type || p->k_descale.type || p->v_descale.type)             \
    X(TOKEN_DESCALE, "token_descale", p->k_token_descale.type)                                     \
    X(WIDE_OUT, "wide_out", p->out.type == RAPT_F32 && p->q.type != RAPT_F32)                      \
    X(WIDE_D_OUT, "wide_d_out", p->d_out.type == RAPT_F32 && p->q.type != RAPT_F32)                \
    RAPT_EXTENT_ROWS(X)                                                                            \
    RAPT_HOOK_ROWS(X)                                                                              \
    X(QV, "qv", p->qv.type)                                                                        \
    X(BIAS, "bias", p->bias.type)                                                                  \
    X(MASK, "mask", p->mask.type)                                                                  \
    X(BLOCK_MASK, "block_mask", p->block_mask.type)                                                \
    X(MASK_MOD, "mask_mod", p->mask_mod)                                                           \
    X(DRAFT_MASK, "draft_mask", p->draft_mask.type)                                                \
    X(KEY_INDICES, "key_indices", p->key_indices.type)                                             \
    X(SINKS, "sinks", p->sinks.type)                                                               \
    X(DROPOUT, "dropout", p->dropout != 0.0f)                                                      \
    X(PAGES, "page_table", p->page_table)                                                          \
    X(CACHE_INDEX, "cache_index", p->cache_index)                                                  \
    X(SHARED_PREFIX, "shared_prefix", p->shared_prefix)                                            \
    X(APPEND, "append", p->k_new.type)                                                             \
    X(ROTARY, "rotary", p->rotary_cos.type)                                                        \
    X(MAX_LOGIT, "max_logit", p->max_logit.type)                                                   \
    X(PROBS, "probs", p->probs.type)                                                               \
    X(DROPOUT_MASK, "dropout_mask", p->dropout_mask.type)                                          \
    X(D_LSE, "d_lse", p->d_lse.type)                                                               \
    X(D_BIAS, "d_bias", p->d_bias.type)                                                            \
    X(D_SINKS, "d_sinks", p->d_sinks.type)                                                         \
    X(D_CAPTURED, "d_captured", p->d_captured)                                                     \
    X(SPLITS, "splits", p->splits > 1)                                                             \
    X(DETERMINISTIC, "deterministic", (p->flags & RAPT_DETERMINISTIC))                             \
    X(INVARIANT, "invariant", (p->flags & RAPT_INVARIANT))                                         \
    X(ANY_LAYOUT, "any_layout", (p->flags & RAPT_ANY_LAYOUT))                                      \
    X(JOIN_D_V, "join_d_v", (p->flags & RAPT_JOIN_D_V))                                            \
    X(FAST_ACCUMULATE, "fast_accumulate", (p->flags & RAPT_FAST_ACCUMULATE))

typedef uint64_t rapt_features;

#define RAPT_ROW_NUMBER(name, word, condition) RAPT_FEATURE_NUMBER_##name,
enum { RAPT_FEATURE_ROWS(RAPT_ROW_NUMBER) RAPT_FEATURE_COUNT };

/* The bit of a feature, as in RAPT_FEATURE(BIAS). */
#define RAPT_FEATURE(name) ((rapt_features)1 << RAPT_FEATURE_NUMBER_##name)

#define RAPT_ROW_BIT(name, word, condition) | (rapt_features)1 << RAPT_FEATURE_NUMBER_##name
#define RAPT_HOOK_FEATURES ((rapt_features)(0 RAPT_HOOK_ROWS(RAPT_ROW_BIT)))
#define RAPT_EXTENT_FEATURES ((rapt_features)(0 RAPT_EXTENT_ROWS(RAPT_ROW_BIT)))
#define RAPT_MASK_FEATURES (RAPT_FEATURE(MASK) | RAPT_FEATURE(BLOCK_MASK) | RAPT_FEATURE(MASK_MOD))

/* All that can come between a scaled product q.k and its score. */
#define RAPT_STEP_FEATURES (RAPT_HOOK_FEATURES | RAPT_FEATURE(QV) | RAPT_FEATURE(BIAS))

/* Whether a score's derivative may differ from 1. That of a step which only adds does not. */
#define RAPT_HAS_DERIVATIVE(features)                                                              \
    ((RAPT_HOOK_FEATURES & ~RAPT_FEATURE(ALIBI) & (features)) != 0)

#define RAPT_ROW_TEST(name, word, condition)                                                       \
    | (rapt_features)((condition) ? 1 : 0) << RAPT_FEATURE_NUMBER_##name
RAPT_INLINE rapt_features rapt_features_of(const rapt_problem *p) {
    return 0 RAPT_FEATURE_ROWS(RAPT_ROW_TEST);
}

#endif
