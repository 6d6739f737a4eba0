/* Forward's online softmax over a thread's two rows.
 *
 * A row keeps its reference until a score passes it by SLACK powers of two, so most steps need no
 * shuffle and no rescaling. Each row decides alone, which makes its bits independent of others.
 *
 * In fp8 a reference also moves down. e4m3 rounds a weight under 2^-15 of it to zero, so behind one
 * strong key a long tail would be lost. A row is examined in the step after its reference has
 * risen, and at each carry: if that step's scores are all faint, the reference follows them. */
#ifndef RAPT_HOPPER_SOFTMAX_H
#define RAPT_HOPPER_SOFTMAX_H

#include "gpu/families/hopper/device/forward_common.h"

/* e4m3 reaches 448, and has little range below 1: its weights are raised by 2^LIFT. More
 * lift would leave less slack, and one warp that moves a reference holds up all the others.
 * Over a widened cache the weights are fp16, whatever the queries, and take the lift that fits. */
#define LIFT (FP8 ? 5.0f : WIDENS ? 7.0f : 0.0f)
#define SLACK (MAX_LOGIT ? 0.0f : TYPE == RAPT_E4M3 ? 3.75f : 8.0f)

/* Without carries the tensor cores' sums would lose the tail anyway. */
#define FOLLOWS_TAILS (CARRY_STEPS != 0)

/* A step is faint if its scores are this many powers of two below the reference. */
#define FAINT 5.0f

#define ALWAYS_EXCEEDED (-0x7fffffff - 1)

typedef struct running_rows {
    float reference[2]; /* in the scores' own unit */
    float offset[2];    /* a weight is 2^(score * unit * log2(e) + offset) */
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

/* By what factor a row's reference must fall, so that `keys_left` weights that all round to zero
 * lose at most 2^-9 of its sum. Each of them loses under 2^-10. */
RAPT_INLINE float excess_of(const running_rows *rows, int half, int keys_left) {
    return rapt_divide(0.5f * (float)keys_left, rapt_lanes_sum(rows->sum[half], 4));
}

/* Has the next step examine each row that could still lose a tail. */
RAPT_INLINE void examine_rows(running_rows *rows, int keys_left) {
    RAPT_EACH (half, 2) {
        if (excess_of(rows, half, keys_left) > 1.0f) rows->limit[half] = ALWAYS_EXCEEDED;
    }
}

/* A row's largest score, which needs a SLACK of 0. */
RAPT_INLINE float largest_score(const running_rows *rows, int half) {
    return FOLLOWS_TAILS ? rows->peak[half] : rows->reference[half];
}

/* Moves the references that must move. `factor` gets what the earlier sums must be multiplied by.
 * `keys_left` counts this step's keys and those of all later steps. */
RAPT_INLINE void move_references(running_rows *rows, float *s, int count, float unit, int keys_left,
                                 float factor[2]) {
    float rate = unit * RAPT_LOG2E;
    float slack = rapt_divide(SLACK, rate);
    float subtract[2];
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        float tops[2] = {s[2 * half], s[2 * half + 1]};
        RAPT_UNROLL
        for (int i = 4; i < count; i++) {
            if (rapt_sum_half(i) == half) tops[i & 1] = rapt_maximum(tops[i & 1], s[i]);
        }
        float top = rapt_lanes_max(rapt_maximum(tops[0], tops[1]), 4);
        float old = rows->reference[half];
        bool rises = top > old + slack;
        bool moves = rises;
        bool examines_next = false;
        if (FOLLOWS_TAILS) {
            bool examined = rows->limit[half] == ALWAYS_EXCEEDED;
            bool hidden = top == -RAPT_INFINITY;
            float lowest = old - rapt_divide(rapt_log2(excess_of(rows, half, keys_left)), rate);
            bool falls = examined && !hidden && (old - top) * rate > FAINT && lowest < old;
            rows->peak[half] = rapt_maximum(rows->peak[half], top);
            if (falls) top = rapt_maximum(top, lowest);
            moves |= falls;
            examines_next = rises || (examined && hidden);
        }
        float reference = moves ? top : old;
        factor[half] = moves ? rapt_exp2((old - top) * rate) : 1.0f;
        rows->sum[half] = rapt_rounded_product(rows->sum[half], factor[half]);
        rows->reference[half] = reference;

        bool ordinary = rapt_abs(reference * unit) <= RAPT_HUGE_SCORE;
        float limit = reference + slack;
        rows->offset[half] = ordinary ? rapt_fma(-reference, rate, LIFT) : LIFT;
        bool comparable = ordinary && limit >= 0.0f && !examines_next;
        rows->limit[half] = comparable ? (int)rapt_float_bits(limit) : ALWAYS_EXCEEDED;
        subtract[half] = ordinary || reference == -RAPT_INFINITY ? 0.0f : reference;
    }
    if (!rapt_any((subtract[0] != 0.0f) | (subtract[1] != 0.0f))) return;
    RAPT_UNROLL
    for (int i = 0; i < count; i++) s[i] -= subtract[rapt_sum_half(i)];
}

/* Turns scores into weights. */
RAPT_INLINE void exponentiate(running_rows *rows, float *s, int count, float unit) {
    float rate = unit * RAPT_LOG2E;
    RAPT_UNROLL
    for (int i = 0; i < count; i++) {
        int half = rapt_sum_half(i);
        s[i] = rapt_exp2(rapt_fma(s[i], rate, rows->offset[half]));
        rows->sum[half] += s[i];
    }
}

/* The row's statistics, and what turns its sum of weighted values into the output. */
RAPT_INLINE rapt_row_result finish_row(const running_rows *rows, int half, float unit, float sink) {
    const float drop = 1.0f / (1 << (int)LIFT);
    float sum = rapt_lanes_sum(rows->sum[half], 4) * drop;
    rapt_row_result row =
        rapt_finish_row(rapt_rounded_product(rows->reference[half], unit), sum, sink);
    row.gain *= drop;
    return row;
}

#endif
