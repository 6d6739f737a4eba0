/* Forward over few keys. A block has one head, and walks the batch or its queries (shape.h). Each
 * warp owns 16 queries, and every thread loads.
 *
 * Shared memory has two stages of Q, two of K and V, and the bias of the block's queries for all
 * the keys. A step takes one tile of keys and has one barrier, which says that its stage has
 * arrived and that the other is free for the next step's loads. A warp's output leaves through its
 * own rows of Q, and only that warp touches its rows of the bias. */
#ifndef RAPT_BRIEF_FORWARD_H
#define RAPT_BRIEF_FORWARD_H

#include "gpu/families/brief/device/scores.h"

/* The most that a lane's weights in one tile may add up to. fp16 holds each of them. */
#define HEAVIEST 32768.0f

/* A lane's rows. */
typedef struct softmax {
    float reference[RAPT_LANE_ROWS];
    float sum[RAPT_LANE_ROWS]; /* over this lane's columns */
} softmax;

RAPT_INLINE bool is_huge(float reference) {
    return reference != -RAPT_INFINITY && rapt_abs(reference) > RAPT_HUGE_SCORE;
}

/* The largest score of a lane's row `r` in the first `blocks`. */
RAPT_INLINE float largest(const rapt_sum *s, int blocks, int r) {
    float top = -RAPT_INFINITY;
    RAPT_EACH (i, blocks) {
        const float *four = s[i].at[r];
        float most = rapt_maximum(rapt_maximum(four[0], four[1]), rapt_maximum(four[2], four[3]));
        top = i ? rapt_maximum(top, most) : most;
    }
    return rapt_row_max(top);
}

/* The weights exp(score - less), and each row's sum of them in this lane. */
RAPT_INLINE void exponentiate(const rapt_sum *s, const float *less, rapt_operand *weights,
                              float *sums) {
    RAPT_EACH (i, KEY_BLOCKS) {
        rapt_sum block = s[i];
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            float *four = block.at[r];
            RAPT_EACH (c, RAPT_LANE_COLUMNS)
                four[c] = rapt_exp2(rapt_fma(four[c], RAPT_LOG2E, -RAPT_LOG2E * less[r]));
            float total = (four[0] + four[1]) + (four[2] + four[3]);
            sums[r] = i ? sums[r] + total : total;
        }
        weights[i] = rapt_sum_as_a(TYPE, &block);
    }
}

/* Makes the weights from the largest scores so far, and rescales what has been added up. */
RAPT_INLINE void weigh(softmax *rows, rapt_sum *s, rapt_sum *out, rapt_operand *weights) {
    float less[RAPT_LANE_ROWS], sums[RAPT_LANE_ROWS];
    bool huge = false;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        float before = rows->reference[r];
        rows->reference[r] = rapt_maximum(before, largest(s, KEY_BLOCKS, r));
        less[r] = rows->reference[r] == -RAPT_INFINITY ? 0.0f : rows->reference[r];
        huge |= is_huge(less[r]);
        if (KEY_TILES == 1) continue;
        float shrink = rapt_exp(before - less[r]);
        rows->sum[r] *= shrink;
        scale_row(out, r, shrink);
    }
    if (rapt_any(huge)) {
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            RAPT_EACH (i, KEY_BLOCKS) {
                RAPT_EACH (c, RAPT_LANE_COLUMNS) s[i].at[r][c] -= less[r];
            }
            less[r] = 0.0f;
        }
    }
    exponentiate(s, less, weights, sums);
    RAPT_EACH (r, RAPT_LANE_ROWS) rows->sum[r] += sums[r];
}

/* The same with no search for the largest score, and so no wait for it: a row's first 16 scores
 * give its reference. Returns false, and leaves the rows as they were, if a weight is then too
 * heavy. A reference of -inf makes the weights infinite or NaN, which counts as that. */
RAPT_INLINE bool weigh_quickly(softmax *rows, bool first, const rapt_sum *s,
                               rapt_operand *weights) {
    float less[RAPT_LANE_ROWS], sums[RAPT_LANE_ROWS];
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        float guess = largest(s, 1, r);
        less[r] = first ? guess : rows->reference[r];
    }
    exponentiate(s, less, weights, sums);
    if (rapt_any(is_huge(less[0]) | is_huge(less[1]) | !(sums[0] + sums[1] <= HEAVIEST)))
        return false;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        rows->reference[r] = less[r];
        rows->sum[r] += sums[r];
    }
    return true;
}

/* Of the four lanes that share two rows, the even ones finish the first and the odd the second. */
RAPT_INLINE void write_results(const rapt_brief_arguments *a, corner at, const softmax *rows,
                               rapt_sum *out, rapt_tile through) {
    const rapt_problem *p = &a->problem;
    float sink = -RAPT_INFINITY;
    if (SINKS) sink = rapt_head_value(&p->sinks, at.batch, at.head, sink);
    int odd = rapt_lane() % 2, query = at.query + rapt_row(odd);
    float sum = odd ? rows->sum[1] : rows->sum[0];
    sum += rapt_shuffle_xor_float(odd ? rows->sum[0] : rows->sum[1], 1);
    sum += rapt_shuffle_xor_float(sum, 2);
    rapt_row_result row = rapt_finish_row(odd ? rows->reference[1] : rows->reference[0], sum, sink);
    RAPT_EACH (r, RAPT_LANE_ROWS)
        scale_row(out, r, rapt_shuffle_float(row.gain, rapt_lane() - odd + r));
    if (rapt_lane() % 4 < 2 && query < p->len_q)
        rapt_save_row(p, at.batch, query, at.head, row.stats);
    store_rows(region_of(&a->out, at.batch, at.head, at.query), out, through, 16 * own_warp());
}

RAPT_INLINE int batch_at(walk w, int stop) {
    return KEEPS_KEYS ? w.fixed : stop;
}

RAPT_INLINE int query_at(walk w, int stop) {
    return TILE_QUERIES * (KEEPS_KEYS ? stop : w.fixed);
}

RAPT_INLINE void load_queries(const rapt_brief_arguments *a, walk w, int stop) {
    load_tile(query_tile(stop & 1, 0), TILE_QUERIES,
              region_of(&a->q, batch_at(w, stop), w.head, query_at(w, stop)));
}

RAPT_INLINE void load_keys(const rapt_brief_arguments *a, walk w, int stop, int tile, int stage) {
    int batch = batch_at(w, stop), head = rapt_quotient(w.head, a->group), key = tile * TILE_KEYS;
    load_tile(key_tile(stage, 0), TILE_KEYS, region_of(&a->k, batch, head, key));
    load_tile(key_tile(stage, 1), TILE_KEYS, region_of(&a->v, batch, head, key));
}

RAPT_INLINE void forward(const rapt_brief_arguments *a) {
    RAPT_ASSUME(!KEEPS_KEYS || KEY_TILES == 1, "kept keys are one tile");
    const rapt_problem *p = &a->problem;
    const walk w = find_walk(a);
    const int key_tiles = KEY_TILES == 1 ? 1 : a->key_tiles.value;
    const bool bias_moves = p->bias.stride[KEEPS_KEYS ? RAPT_TOKEN_AXIS : RAPT_BATCH_AXIS] != 0;
    load_queries(a, w, w.begin);
    load_keys(a, w, w.begin, 0, 0);
    int stage = 0;
    sight seen = sight_of(p, query_at(w, w.begin) + 16 * own_warp());

    RAPT_NO_UNROLL
    for (int stop = w.begin; stop < w.end; stop++) {
        corner at = {batch_at(w, stop), w.head, query_at(w, stop) + 16 * own_warp(), 0, 0};
        if (KEEPS_KEYS) seen = sight_of(p, at.query);
        if (BIAS_TYPE && (stop == w.begin || bias_moves)) {
            RAPT_NO_UNROLL
            for (; at.step < key_tiles; at.step++, at.key += TILE_KEYS) keep_bias(a, at);
        }
        softmax rows = {{-RAPT_INFINITY, -RAPT_INFINITY}, {0.0f, 0.0f}};
        rapt_sum out[DIM_BLOCKS];
        clear_sums(out, DIM_BLOCKS);

        RAPT_NO_UNROLL
        for (at.step = at.key = 0; at.step < key_tiles; at.step++, at.key += TILE_KEYS) {
            const key_mask mask = read_key_mask(p, at);
            await_tiles();
            rapt_sum s[KEY_BLOCKS];
            rapt_operand q[DIM_BLOCKS], weights[KEY_BLOCKS];
            start_products(s, q, query_tile(stop & 1, 0), key_tile(stage, 0));
            bool last = at.step + 1 == key_tiles;
            if (last && stop + 1 < w.end) load_queries(a, w, stop + 1);
            if (!KEEPS_KEYS && stop + last < w.end)
                load_keys(a, w, stop + last, last ? 0 : at.step + 1, stage ^ 1);
            await_products(s);

            /* A whole tile has its own copy of make_scores, to overlap with the exponentials. */
            bool weighed = false;
            if (KEY_TILES > 1 && rapt_interval_covers(seen.all, at.key, TILE_KEYS)) {
                make_scores(p, &seen, at, &mask, s, NULL);
                weighed = weigh_quickly(&rows, at.step == 0, s, weights);
            } else {
                make_scores(p, &seen, at, &mask, s, NULL);
                hide_scores(&seen, at.key, s);
            }
            if (!weighed) weigh(&rows, s, out, weights);
            RAPT_EACH (i, KEY_BLOCKS / AT_ONCE) add_rows(out, weights + i, key_tile(stage, 1), i);
            stage ^= 1;
        }
        write_results(a, at, &rows, out, query_tile(stop & 1, 0));
    }
}

#endif
