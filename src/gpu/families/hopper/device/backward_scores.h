/* Backward's arithmetic between its products: from q.k to P, and from dP to dS. */
#ifndef RAPT_HOPPER_BACKWARD_SCORES_H
#define RAPT_HOPPER_BACKWARD_SCORES_H

#include "gpu/families/hopper/device/backward_common.h"
#include "gpu/families/hopper/device/scores.h"

#define SCORES (TILE_Q / 2)
/* With no room for all of dP beside P, it is made for half of the queries at a time. */
#define DP_SCORES (CROWDED ? SCORES / 2 : SCORES)

typedef struct step_place {
    const backward_record *record;
    int consumer, count, flags;
} step_place;

RAPT_INLINE score_place place_of(step_place at) {
    const backward_record *record = at.record;
    const backward_step *step = step_word(at.count);
    int row = record->first_key + at.consumer * HOPPER_GROUP_ROWS + rapt_thread_row(0);
    score_place place = {
        record->band,    true,          {row, row + 8},    {step->head, step->head},
        step->first_row, record->batch, record->key_start, record->query_start};
    return place;
}

/* One of a step's arrays of rows: x[i] gets the value for the query of register i. */
RAPT_INLINE void read_row_values(float x[SCORES], int offset) {
    const rapt_bytes16 *quads = (const rapt_bytes16 *)rapt_shared(offset) + (rapt_lane() & 3);
    RAPT_UNROLL
    for (int block = 0; block < TILE_Q / 16; block++) {
        rapt_bytes16 four = quads[4 * block];
        RAPT_UNROLL
        for (int i = 0; i < 8; i++)
            x[8 * block + i] = rapt_bits_float(four.word[(i >> 1 & 2) | (i & 1)]);
    }
}

RAPT_INLINE void shape_scores(const backward_arguments *a, step_place at, float *s,
                              float *derivatives) {
    if (!RAPT_DEFINED_STEPS) return;
    score_place place = place_of(at);
    int staged = AT.bias + rapt_ring_at(at.count, STAGES).slot * AT.bias_bytes;
    take_steps(s, derivatives, SCORES, &a->p, a->p.scale, &place, staged, TILE_Q);
}

/* The exponents of a block in which some score is huge. Each lane fetches one query's statistics.
 */
RAPT_INLINE void exact_exponents(const backward_arguments *a, step_place at, float *s,
                                 float scale) {
    const int scores = RAPT_LANES / 2;
    const backward_record *record = at.record;
    const backward_step *step = step_word(at.count);
    RAPT_UNROLL
    for (int first = 0; first < SCORES; first += scores) {
        int lane = rapt_thread_anew() % RAPT_LANES;
        int row = rapt_min(step->first_row + 2 * first + lane, record->band.columns - 1);
        rapt_row_stats own =
            rapt_saved_row(&a->p, record->batch, record->query_start + row, step->head);
        RAPT_UNROLL
        for (int i = 0; i < scores; i++) {
            int owner = rapt_sum_column(i) + 2 * (lane & 3);
            rapt_row_stats stats = {rapt_shuffle_float(own.reference, owner),
                                    rapt_shuffle_float(own.log_sum, owner)};
            float score = rapt_rounded_product(s[first + i], scale);
            s[first + i] = RAPT_LOG2E * rapt_log_probability(score, stats);
            /* Else all the shuffles come first, and registers run out. */
            const int run = SCORE_MOD ? 2 : 4;
            if (i % run == run - 1) rapt_pin(s + first + i + 1 - run, run);
        }
    }
}

RAPT_INLINE void find_probabilities(const backward_arguments *a, step_place at, float *s,
                                    const function_bits *asked) {
    float scale = pending_scale(&a->p, a->p.scale);
    if (__builtin_expect(at.flags & STEP_HUGE, 0)) {
        exact_exponents(a, at, s, scale);
    } else {
        float offsets[SCORES];
        read_row_values(offsets, rows_offset(at.count));
        RAPT_UNROLL
        for (int i = 0; i < SCORES; i++) s[i] = rapt_fma(s[i], scale * RAPT_LOG2E, offsets[i]);
    }
    if (at.flags & STEP_EDGE << at.consumer) {
        score_place place = place_of(at);
        mask_scores(s, SCORES, -RAPT_INFINITY, &a->p, &place, at.flags & STEP_MASKED << at.consumer,
                    asked);
    }
    RAPT_UNROLL
    for (int i = 0; i < SCORES; i++) s[i] = rapt_exp2(s[i]);
}

RAPT_INLINE function_bits ask_about_step(const backward_arguments *a, step_place at) {
    if (!RAPT_HAS_MASK_MOD || !(at.flags & STEP_MASKED << at.consumer)) return function_bits{};
    score_place place = place_of(at);
    return ask_mask_mod(SCORES, &a->p, &place);
}

RAPT_INLINE void draw_step_dropout(const backward_arguments *a, step_place at, uint32_t *kept) {
    score_place place = place_of(at);
    rapt_dropout dropout = {step_word(at.count)->dropout_stream, rapt_dropout_threshold(&a->p)};
    int key_position = rapt_band_transposed(place.band).origin;
    draw_dropout(kept, TILE_Q / 16, &dropout, true, key_position + place.rows[0],
                 at.record->query_position + place.column);
}

/* Makes dV's operand for its products from `first` to `end`. */
RAPT_INLINE void pack_probabilities(uint32_t *words, const float *s, const uint32_t *kept,
                                    int first, int end) {
    RAPT_UNROLL
    for (int n = 4 * first; n < 4 * end; n++) {
        words[n] = rapt_pack(TYPE, s[2 * n], s[2 * n + 1]);
        if (DROPOUT) words[n] &= kept_pair(kept, true, 2 * n);
    }
    rapt_pin_words(words + 4 * first, 4 * (end - first));
}

/* Follows the wait for `dp`, which holds the scores from `first` on. */
RAPT_INLINE void find_ds(const backward_arguments *a, step_place at, uint32_t *words,
                         const float *probabilities, float *dp, const uint32_t *kept, int first) {
    float minus_delta[SCORES], ds[DP_SCORES];
    float gain = DROPOUT ? rapt_dropout_gain(&a->p) : 1.0f;
    rapt_pin(dp, DP_SCORES);
    read_row_values(minus_delta, rows_offset(at.count) + AT.rows_bytes / 2);
    RAPT_UNROLL
    for (int i = first; i < first + DP_SCORES; i++) {
        ds[i - first] =
            probabilities[i] * centred_dp(dp[i - first], minus_delta[i], gain, kept, true, i);
    }
    pack_pairs(words + first / 2, ds, DP_SCORES, TYPE);
    rapt_pin_words(words + first / 2, DP_SCORES / 2);
}

#endif
