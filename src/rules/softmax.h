/* A row's softmax statistics: how forward finishes and saves them, and how backward reads them. */
#ifndef RAPT_RULES_SOFTMAX_H
#define RAPT_RULES_SOFTMAX_H

#include "rules/number.h"

/* Past this size of reference, folding it into one multiply-add with the scale loses accuracy, and
 * a kernel must use rapt_probability's order: round the score, then subtract. */
#define RAPT_HUGE_SCORE 512.0f

/* Whether forward's exponent can absorb a unit. Scores in any other are multiplied out first. */
RAPT_INLINE bool scale_folds(float unit) {
    return unit >= 0x1p-30f && unit <= 0x1p30f;
}

/* The row's LSE is reference + log_sum. A row with no key and no sink has {-inf, 0}. */
typedef struct rapt_row_stats {
    float reference, log_sum;
} rapt_row_stats;

typedef struct rapt_row_result {
    rapt_row_stats stats;
    float gain; /* turns the sum of exp(s - reference) v into the output */
} rapt_row_result;

/* `sum` is that of exp(s - reference), and 0 if the row saw no key. `sink` is -inf for none. */
RAPT_INLINE rapt_row_result rapt_finish_row(float reference, float sum, float sink) {
    rapt_row_result row = {{sink, 0.0f}, 0.0f};
    if (sum == 0.0f) return row;
    float weight = 1.0f;
    if (sink > reference) {
        weight = rapt_exp(reference - sink);
        sum = sum * weight + 1.0f;
        reference = sink;
    } else if (sink != -RAPT_INFINITY) {
        sum += rapt_exp(sink - reference);
    }
    row.stats.reference = reference;
    row.stats.log_sum = rapt_log(sum);
    row.gain = rapt_divide(weight, sum);
    return row;
}

RAPT_INLINE void rapt_save_row(const rapt_problem *p, int batch, int token, int head,
                               rapt_row_stats stats) {
    if (p->lse.type) {
        ((float *)p->lse.data)[rapt_row_offset(&p->lse, batch, token, head)] =
            stats.reference + stats.log_sum;
    }
    if (p->stats.type) {
        float *pair = (float *)p->stats.data + rapt_row_offset(&p->stats, batch, token, head);
        pair[0] = stats.reference;
        pair[p->stats.stride[RAPT_LAST_AXIS]] = stats.log_sum;
    }
}

RAPT_INLINE rapt_row_stats rapt_stored_row(const rapt_problem *p, int batch, int token, int head) {
    rapt_row_stats stats = {0.0f, 0.0f};
    if (p->stats.type) {
        const float *pair =
            (const float *)p->stats.data + rapt_row_offset(&p->stats, batch, token, head);
        stats.reference = pair[0];
        stats.log_sum = pair[p->stats.stride[RAPT_LAST_AXIS]];
    } else {
        stats.reference =
            ((const float *)p->lse.data)[rapt_row_offset(&p->lse, batch, token, head)];
    }
    return stats;
}

/* An empty row gets a reference of +inf, which makes each of its probabilities 0. */
RAPT_INLINE rapt_row_stats rapt_usable_row(rapt_row_stats stats) {
    if (stats.reference == -RAPT_INFINITY) stats.reference = RAPT_INFINITY;
    return stats;
}

RAPT_INLINE rapt_row_stats rapt_saved_row(const rapt_problem *p, int batch, int token, int head) {
    return rapt_usable_row(rapt_stored_row(p, batch, token, head));
}

RAPT_INLINE void rapt_save_t_lse(const rapt_problem *p, int batch, int token, int head,
                                 float t_lse) {
    if (p->t_lse.type)
        ((float *)p->t_lse.data)[rapt_row_offset(&p->t_lse, batch, token, head)] = t_lse;
}

/* The cap at 1 matters when a huge score is recomputed one last place higher than in forward. */
RAPT_INLINE float rapt_log_probability(float score, rapt_row_stats stats) {
    float exponent = (score - stats.reference) - stats.log_sum;
    return exponent > 0.0f ? 0.0f : exponent;
}

RAPT_INLINE float rapt_probability(float score, rapt_row_stats stats) {
    return rapt_exp(rapt_log_probability(score, stats));
}

/* `out_dot` is the row's dO.O. */
RAPT_INLINE float rapt_row_delta(const rapt_problem *p, int batch, int token, int head,
                                 float out_dot) {
    if (!p->d_lse.type) return out_dot;
    return out_dot - ((const float *)p->d_lse.data)[rapt_row_offset(&p->d_lse, batch, token, head)];
}

/* One row's part of a sink's gradient. */
RAPT_INLINE float rapt_sink_gradient(float sink, rapt_row_stats stats, float delta) {
    return -rapt_probability(sink, stats) * delta;
}

#endif
