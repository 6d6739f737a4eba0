/* What scores are made from; rules/hook.h puts it in order. Scores are natural logarithms: times
 * log2(e), a finite bias such as the type's lowest value would overflow. */
#ifndef RAPT_RULES_SCORE_H
#define RAPT_RULES_SCORE_H

#include "rules/band.h"
#include "rules/features.h"

/* What the scores of a tile have in common. */
typedef struct rapt_scoring {
    const rapt_problem *problem;
    rapt_features features;    /* the steps to take */
    float scale, latent_scale; /* of q.k and of qv.v */
    int batch;
    int shift;       /* the band's */
    bool transposed; /* the band's rows are keys */
    int origin;      /* the band's */
} rapt_scoring;

/* What multiplies q.k: the softmax scale, with fp8's descales. */
RAPT_INLINE float rapt_score_scale(const rapt_problem *p, int batch, int kv_head) {
    return p->scale * rapt_head_value(&p->q_descale, batch, kv_head, 1.0f) *
           rapt_head_value(&p->k_descale, batch, kv_head, 1.0f);
}

/* What multiplies qv.v. */
RAPT_INLINE float rapt_latent_scale(const rapt_problem *p, int batch, int kv_head) {
    return p->scale * rapt_head_value(&p->q_descale, batch, kv_head, 1.0f) *
           rapt_head_value(&p->v_descale, batch, kv_head, 1.0f);
}

/* Accurate near zero too, where a large cap magnifies any absolute error. */
RAPT_INLINE float rapt_tanh_given(float x, float exp_of_twice) {
    float square = x * x;
    float series = -17.0f / 315.0f + square * (62.0f / 2835.0f);
    series = x + x * square * (-1.0f / 3.0f + square * (2.0f / 15.0f + square * series));
    return square < 0.09f ? series : 1.0f - rapt_divide(2.0f, exp_of_twice + 1.0f);
}

RAPT_INLINE float rapt_tanh(float x) {
    return rapt_tanh_given(x, rapt_exp2(2.0f * RAPT_LOG2E * x));
}

/* Whether anything but the band and the drafts can hide a score. */
RAPT_INLINE bool rapt_is_masked(const rapt_problem *p) {
    return p->mask.type || p->block_mask.type || p->mask_mod;
}

/* Whether each mask, which must be given, keeps a score. Tokens count along q's and k's token
 * axes. */
RAPT_INLINE bool rapt_mask_keeps(const rapt_problem *p, int batch, int head, int query_token,
                                 int key_token) {
    int64_t at = rapt_offset(&p->mask, batch, query_token, head, key_token);
    return ((const uint8_t *)p->mask.data)[at] != 0;
}

RAPT_INLINE bool rapt_block_mask_keeps(const rapt_problem *p, int batch, int head, int query_token,
                                       int key_token) {
    int64_t at = rapt_offset(&p->block_mask, batch, query_token / (int)p->block_q, head,
                             key_token / (int)p->block_k);
    return ((const uint8_t *)p->block_mask.data)[at] != 0;
}

RAPT_INLINE bool rapt_masks_keep(const rapt_problem *p, int batch, int head, int query_token,
                                 int key_token) {
    if (p->mask.type && !rapt_mask_keeps(p, batch, head, query_token, key_token)) return false;
    return !p->block_mask.type || rapt_block_mask_keeps(p, batch, head, query_token, key_token);
}

/* The columns that draft_mask covers, in a sequence of this many queries and keys. With more
 * queries than keys, they start before column 0. */
RAPT_INLINE rapt_interval rapt_draft_columns(const rapt_problem *p, int queries, int keys) {
    rapt_interval drafts = {keys - queries, keys - queries + (int)p->draft_width};
    return drafts;
}

RAPT_INLINE bool rapt_draft_keeps(const rapt_problem *p, rapt_interval drafts, int batch,
                                  int query_token, int column) {
    if (!rapt_interval_has(drafts, column)) return true;
    int64_t at = rapt_offset(&p->draft_mask, batch, query_token, 0, column - drafts.begin);
    return ((const uint8_t *)p->draft_mask.data)[at] != 0;
}

/* The gradient of a score, which is also that of its bias. `d_prob` is dO.v, after dropout's mask
 * and gain; `delta` is the row's dO.O - dLSE. */
RAPT_INLINE float rapt_score_gradient(float prob, float d_prob, float delta) {
    return prob * (d_prob - delta);
}

#endif
