/* Forward's online softmax over a thread's two rows.
 *
 * A row keeps its reference until a score passes it by SLACK powers of two, so most steps need no
 * shuffle and no rescaling. Each row decides alone, which makes its bits independent of others.
 *
 * In fp8 a reference also moves down. e4m3 rounds a weight under 2^-15 of it to zero, so behind one
 * strong key a long tail would be lost. A lane that has seen only faint scores, when the reference
 * rose or at a carry, has the next step examined. If that is faint too, the reference follows it.
 *
 * The includer defines LIFT, the power of two by which weights are raised, SLACK and FOLLOWS_TAILS.
 */
#ifndef RAPT_PERSISTENT_REFERENCES_H
#define RAPT_PERSISTENT_REFERENCES_H

#include "gpu/prim/hopper_math.h"
#include "rules/softmax.h"

/* Scores are faint this many powers of two below the reference. Their products then start to vanish
 * beside the sum, so it must be carried. Only further down are the weights themselves at risk. */
#define FAINT 6.0f
#define VERY_FAINT 9.0f

#define ALWAYS_EXCEEDED (-0x7fffffff - 1)

typedef struct running_rows {
    float reference[2]; /* before the scale */
    float offset[2];    /* a weight is 2^(score * scale * log2(e) + offset) */
    int limit[2];       /* the bits of the score that moves the reference */
    float sum[2];       /* this thread's share */
    float peak[2];      /* the highest reference, where one can move down */
} running_rows;

RAPT_INLINE void start_rows(running_rows *rows) {
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        rows->reference[half] = rows->peak[half] = -RAPT_INFINITY;
        rows->limit[half] = ALWAYS_EXCEEDED;
        rows->sum[half] = 0.0f;
    }
}

/* Against a limit that is not negative, floats compare as their bits do. */
RAPT_INLINE bool may_exceed(const running_rows *rows, const float *s, int count) {
    int top[2][2];
    RAPT_UNROLL
    for (int i = 0; i < count; i += 2) {
        int *chain = &top[rapt_sum_half(i)][i >> 2 & 1];
        int first = (int)rapt_float_bits(s[i]);
        int second = (int)rapt_float_bits(s[i + 1]);
        *chain = i < 8 ? rapt_max(first, second) : rapt_max3(*chain, first, second);
    }
    return rapt_any((rapt_max(top[0][0], top[0][1]) >= rows->limit[0]) |
                    (rapt_max(top[1][0], top[1][1]) >= rows->limit[1]));
}

/* Has this step examine a row if this lane's packed weights in the step before were all under 2^-8
 * of the reference's. Words alternate between the rows. */
RAPT_INLINE void examine_rows(running_rows *rows, const uint32_t *weights, int words) {
    const uint32_t an_eighth_or_more = 0x60606060;
    uint32_t bits[2] = {0, 0};
    RAPT_EACH (n, words) bits[n & 1] |= weights[n];
    RAPT_EACH (half, 2) {
        if (!(bits[half] & an_eighth_or_more)) rows->limit[half] = ALWAYS_EXCEEDED;
    }
}

/* Gives each row's new reference, if some lane has found its step `faint`. Any fall brings a carry.
 * A reference falls no further than to where `keys_left` weights that all round to zero, and so
 * lose under 2^-10 each, lose 2^-8 of the sum. Each fall makes later rises likelier, and they are
 * slow. */
RAPT_INLINE void follow_tails(const running_rows *rows, const bool faint[2], const float tops[2],
                              float rate, int keys_left, float references[2]) {
    RAPT_EACH (half, 2) {
        bool falls = (uint32_t)rapt_ballot(faint[half]) >> (rapt_thread_anew() & 28) & 15;
        float gap = (rows->reference[half] - tops[half]) * rate;
        float needed =
            rapt_log2(rapt_divide(0.25f * (float)keys_left, rapt_lanes_sum(rows->sum[half], 4)));
        float fall = gap > VERY_FAINT ? gap : 1.0f;
        if (falls & (needed > 0.0f))
            references[half] -= rapt_divide(needed < fall ? needed : fall, rate);
    }
}

/* A row's largest score, which needs a SLACK of 0. */
RAPT_INLINE float largest_score(const running_rows *rows, int half) {
    return FOLLOWS_TAILS ? rows->peak[half] : rows->reference[half];
}

/* Moves the references that must move. `factor` gets what the earlier sums must be multiplied by.
 * `keys_left` counts this step's keys and those of all later steps. */
RAPT_INLINE void move_references(running_rows *rows, float *s, int count, float scale,
                                 int keys_left, float factor[2]) {
    float rate = scale * RAPT_LOG2E;
    float slack = rapt_divide(SLACK, rate);
    float tops[2], references[2], subtract[2];
    bool faint[2], examines_next[2];
    RAPT_EACH (half, 2) {
        float chains[2] = {s[2 * half], s[2 * half + 1]};
        RAPT_UNROLL
        for (int i = 4; i < count; i++) {
            if (rapt_sum_half(i) == half) chains[i & 1] = rapt_maximum(chains[i & 1], s[i]);
        }
        float own_top = rapt_maximum(chains[0], chains[1]);
        float top = tops[half] = rapt_lanes_max(own_top, 4), old = rows->reference[half];
        bool rises = top > old + slack, hidden = top == -RAPT_INFINITY;
        bool examined = rows->limit[half] == ALWAYS_EXCEEDED;
        references[half] = rises ? top : old;
        faint[half] = examined & !hidden & ((old - top) * rate > FAINT);
        examines_next[half] =
            FOLLOWS_TAILS & ((rises & ((top - own_top) * rate > FAINT)) | (examined & hidden));
        rows->peak[half] = rapt_maximum(rows->peak[half], top);
    }
    if (FOLLOWS_TAILS && rapt_any(faint[0] | faint[1])) {
        follow_tails(rows, faint, tops, rate, keys_left, references);
    }
    RAPT_EACH (half, 2) {
        float old = rows->reference[half], reference = references[half];
        factor[half] = reference != old ? rapt_exp2((old - reference) * rate) : 1.0f;
        rows->sum[half] = rapt_rounded_product(rows->sum[half], factor[half]);
        rows->reference[half] = reference;

        bool ordinary = rapt_abs(reference * scale) <= RAPT_HUGE_SCORE;
        float limit = reference + slack;
        rows->offset[half] = ordinary ? rapt_fma(-reference, rate, LIFT) : LIFT;
        bool comparable = ordinary && limit >= 0.0f && !examines_next[half];
        rows->limit[half] = comparable ? (int)rapt_float_bits(limit) : ALWAYS_EXCEEDED;
        subtract[half] = ordinary || reference == -RAPT_INFINITY ? 0.0f : reference;
    }
    if (!rapt_any((subtract[0] != 0.0f) | (subtract[1] != 0.0f))) return;
    RAPT_UNROLL
    for (int i = 0; i < count; i++) s[i] -= subtract[rapt_sum_half(i)];
}

/* Turns scores into weights. */
RAPT_INLINE void exponentiate(running_rows *rows, float *s, int count, float scale) {
    float rate = scale * RAPT_LOG2E;
    RAPT_UNROLL
    for (int i = 0; i < count; i++) {
        int half = rapt_sum_half(i);
        s[i] = rapt_exp2(rapt_fma(s[i], rate, rows->offset[half]));
        rows->sum[half] += s[i];
    }
}

#endif
