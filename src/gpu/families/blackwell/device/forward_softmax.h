/* The online softmax of a half's warpgroup, in which each thread has one row.
 *
 * A row keeps its reference until a score passes it by SLACK powers of two, so most steps need no
 * correction. e4m3 has little range, and behind one strong key it would round a long tail to zero.
 * So there the reference also follows a step that is FAINT, down to DEEPEST under the row's peak.
 * Each row decides alone, which makes its bits independent of the others. */
#ifndef RAPT_BLACKWELL_FORWARD_SOFTMAX_H
#define RAPT_BLACKWELL_FORWARD_SOFTMAX_H

#include "gpu/families/blackwell/device/forward_common.h"

/* Weights are raised by 2^LIFT. With the slack they stay under e4m3's largest number, 448. */
#define LIFT (FP8 ? 6 : 0)
#define SLACK (FP8 ? 2.75f : 8.0f)
#define FAINT 3.0f
#define DEEPEST 12.0f

typedef struct running_row {
    float reference, peak; /* before the scale */
    float sum;
} running_row;

RAPT_INLINE float largest_of(const float s[TILE]) {
    float chains[4];
    RAPT_EACH (n, TILE / 2) {
        float before = n < 4 ? s[2 * n] : rapt_maximum(chains[n % 4], s[2 * n]);
        chains[n % 4] = rapt_maximum(before, s[2 * n + 1]);
    }
    return rapt_maximum(rapt_maximum(chains[0], chains[1]), rapt_maximum(chains[2], chains[3]));
}

/* Returns what the row's earlier sums must be multiplied by. */
RAPT_INLINE float move_reference(running_row *row, float top, float rate) {
    float old = row->reference, rise = (top - old) * rate;
    row->peak = rapt_maximum(row->peak, top);
    if (rise > SLACK) row->reference = top;
    if (FP8 && rise < -FAINT && top != -RAPT_INFINITY)
        row->reference = rapt_maximum(top, row->peak - rapt_divide(DEEPEST, rate));
    return row->reference == old ? 1.0f : rapt_exp2((old - row->reference) * rate);
}

/* Returns the offset that makes a weight 2^(score * rate + offset). */
RAPT_INLINE float prepare_exponents(float s[TILE], float reference, float rate) {
    bool ordinary = rapt_abs(reference * rate) <= RAPT_HUGE_SCORE * RAPT_LOG2E;
    float subtracted = ordinary || reference == -RAPT_INFINITY ? 0.0f : reference;
    if (__builtin_expect(rapt_any(subtracted != 0.0f), 0)) {
        RAPT_EACH (n, TILE) s[n] -= subtracted;
    }
    return ordinary ? rapt_fma(-reference, rate, LIFT) : LIFT;
}

/* The unit that makes exponentials is as busy as the tensor cores, so POLYNOMIAL of every 16 pairs
 * go to the multipliers instead. They are spread out, so that both work at once. */
RAPT_INLINE void exponentiate(float *s, float rate, float offset) {
    RAPT_EACH (n, CHUNK / 2) {
        rapt_pair x = rapt_pair_fma(pair_at(s + 2 * n), rapt_twice(rate), rapt_twice(offset));
        bool polynomial = n * POLYNOMIAL % BLACKWELL_POLYNOMIAL_PERIOD < POLYNOMIAL;
        put_pair(s + 2 * n,
                 polynomial ? rapt_polynomial_exp2(x) : rapt_pair{rapt_exp2(x.x), rapt_exp2(x.y)});
    }
}

RAPT_INLINE float sum_of(const float s[TILE]) {
    rapt_pair chains[4];
    RAPT_EACH (n, TILE / 2) {
        rapt_pair pair = pair_at(s + 2 * n);
        chains[n % 4] = n < 4 ? pair : rapt_pair_sum(chains[n % 4], pair);
    }
    rapt_pair both =
        rapt_pair_sum(rapt_pair_sum(chains[0], chains[1]), rapt_pair_sum(chains[2], chains[3]));
    return both.x + both.y;
}

/* What a thread keeps through a tile. */
typedef struct softmax_tile {
    score_row place;
    rapt_interval seen;
    float scale; /* of the products */
    running_row row;
} softmax_tile;

/* What a score is multiplied by to be a logit, by the time that softmax sees it. */
RAPT_INLINE float softmax_scale(const rapt_problem *p, const softmax_tile *t) {
    float scale = pending_scale(p, t->scale);
    return scale_folds(scale) ? scale : 1.0f;
}

RAPT_INLINE void weigh_step(const rapt_problem *p, softmax_tile *t, int half, uint32_t scores,
                            int column, int parity) {
    /* 1. Fetch the products, and make scores of them. */
    float s[TILE];
    take_over_tmem(SCORES_FULL + 8 * half, parity);
    rapt_tmem_load(s, TILE, scores);
    rapt_tmem_await_loads(s, TILE);
    if (RAPT_DEFINED_STEPS) {
        RAPT_EACH (n, TILE / CHUNK)
            take_steps(s + n * CHUNK, NULL, p, t->scale, t->place, column + n * CHUNK);
    }
    if (__builtin_expect(!scale_folds(pending_scale(p, t->scale)), 0))
        scale_scores(s, TILE, pending_scale(p, t->scale));
    if (__builtin_expect(rapt_any(!rapt_interval_covers(t->seen, column, TILE)), 0)) {
        RAPT_EACH (n, TILE / CHUNK) hide_unseen(s + n * CHUNK, t->seen, column + n * CHUNK);
    }

    /* 2. Settle the reference. The sums are corrected while the weights are made. */
    float rate = softmax_scale(p, t) * RAPT_LOG2E;
    float factor = move_reference(&t->row, largest_of(s), rate);
    *own_float(AT.factors, half) = factor;
    hand_over(FACTORS_FULL + 8 * half);

    /* 3. Put the weights where the scores were, and announce them in two parts. */
    float offset = prepare_exponents(s, t->row.reference, rate);
    RAPT_EACH (n, TILE / CHUNK) {
        exponentiate(s + n * CHUNK, rate, offset);
        store_operand(scores, n, s + n * CHUNK);
        int done = (n + 1) * CHUNK;
        if (done != EARLY_KEYS && done != TILE) continue;
        rapt_tmem_await_stores();
        hand_over_tmem((done == TILE ? WEIGHTS_FULL : EARLY_WEIGHTS_FULL) + 8 * half);
        /* Else ptxas starts on the later weights first, and the early ones come no earlier. */
        if (done != TILE) offset = rapt_shuffle_float(offset, rapt_lane());
    }

    /* 4. Nothing waits for the sum, so it comes last. */
    rapt_pin(s, TILE);
    t->row.sum = rapt_fma(t->row.sum, factor, sum_of(s));
}

/* Saves the row's statistics, and returns what turns its sums into the output. */
RAPT_INLINE float finish_row(const rapt_problem *p, const softmax_tile *t, bool exists) {
    const float drop = 1.0f / (1 << LIFT);
    const tile_record *record = t->place.record;
    int batch = record->batch, head = t->place.head;
    float scale = softmax_scale(p, t);
    rapt_row_result result =
        rapt_finish_row(rapt_rounded_product(t->row.reference, scale), t->row.sum * drop,
                        rapt_head_value(&p->sinks, batch, head, -RAPT_INFINITY));
    if (exists) rapt_save_row(p, batch, record->row_start + t->place.number, head, result.stats);
    if (MAX_LOGIT) {
        float top = rapt_lanes_max(exists ? t->row.peak * scale : -RAPT_INFINITY, RAPT_LANES);
        int64_t at = rapt_row_offset(&p->max_logit, batch, 0, head);
        if (rapt_elect()) rapt_atomic_max((float *)p->max_logit.data + at, top);
    }
    if (!FP8) return result.gain;
    return result.gain * drop * rapt_head_value(&p->v_descale, batch, kv_head_of(p, record), 1.0f);
}

RAPT_INLINE void weigh_tiles(const blackwell_forward_arguments *a, int half) {
    const rapt_problem *p = &a->p;
    uint32_t scores = own_address(scores_column(half));
    int step_parity = 0, tile_parity = 0;
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        const tile_record *record = record_of(tile);
        rapt_interval steps = uniform_interval(record->halves[half]);
        if (!has_steps(steps)) continue;
        int query = rapt_min(query_of(a, record, half, own_lane()), record->band.rows - 1);
        softmax_tile t = {{record, false, query, head_of(a, record, own_lane())},
                          rapt_band_row(&record->band, query),
                          FP8 ? rapt_score_scale(p, record->batch, kv_head_of(p, record))
                              : p->scale,
                          {-RAPT_INFINITY, -RAPT_INFINITY, 0.0f}};
        RAPT_NO_UNROLL
        for (int step = steps.end - 1; step >= steps.begin; step--, step_parity ^= 1)
            weigh_step(p, &t, half, scores, step * TILE, step_parity);

        float gain = finish_row(p, &t, query_of(a, record, half, own_lane()) < record->band.rows);
        /* The gains of the tile before have been read. */
        rapt_wait(GAINS_EMPTY + 8 * half, tile_parity ^ 1);
        *own_float(AT.gains, half) = gain;
        hand_over(GAINS_FULL + 8 * half);
        tile_parity ^= 1;
    }
}

#endif
