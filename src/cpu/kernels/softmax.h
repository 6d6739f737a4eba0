/* The online softmax and its gradient. Both round a score before subtracting its row's reference,
 * so backward sees forward's probabilities however large the scores are. */
#ifndef RAPT_CPU_KERNELS_SOFTMAX_H
#define RAPT_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/score.h"

/* Weights that will be rounded to bf16 need no more. */
#define ROUGH (PACK == 2)

/* How many vectors of lanes the softmax takes at once, to hide the latency of its maxima. */
#define ABREAST (PACK == 1 ? PANEL : 2)

/* A row that has seen nothing yet must not subtract -inf from -inf. */
RAPT_INLINE vec finite_reference(vec reference) {
    return (vec)((ivec)reference & (reference != HIDDEN));
}

/* `vectors` neighbouring vectors of lanes. Keys go in pairs, as a word of bf16 holds them. */
RAPT_INLINE void softmax_lanes(const rapt_tile *t, int lane, int vectors, bool dropout, float *out,
                               int dim) {
    const int64_t pitch = t->pitch;
    const int keys = t->keys;
    const float scale = t->scale;
    float *scores = t->scores + lane;
    const float *kept = dropout ? t->kept + lane : NULL;
    float *references = t->lanes->reference + t->lane + lane;
    float *sums = t->lanes->sum + t->lane + lane;

    vec top[ABREAST];
    vec decay[ABREAST];
    vec sum[ABREAST] = {{0}};
    UNROLLED (int v = 0; v < vectors; v++) top[v] = HIDDEN;
    for (const float *at = scores; at < scores + keys * pitch; at += 2 * pitch) {
        UNROLLED (int v = 0; v < vectors; v++) {
            vec pair = vec_max(vec_load(at + v * LANES), vec_load(at + pitch + v * LANES));
            top[v] = vec_max(pair, top[v]);
        }
    }
    vec risen = {0};
    UNROLLED (int v = 0; v < vectors; v++) {
        vec old = vec_load(references + v * LANES);
        top[v] = vec_max(top[v] * scale, old);
        vec_store(references + v * LANES, top[v]);
        risen = (vec)((ivec)risen | ((top[v] != old) & 0x3f800000));
        top[v] = finite_reference(top[v]);
        decay[v] = vec_exp(old - top[v], false);
        vec_store(t->lanes->decay + t->lane + lane + v * LANES, decay[v]);
    }

    for (int key = 0; key < keys; key += 2) {
        UNROLLED (int v = 0; v < vectors; v++) {
            int64_t at = key * pitch + v * LANES;
            vec even = vec_exp(vec_load(scores + at) * scale - top[v], ROUGH);
            vec odd = vec_exp(vec_load(scores + at + pitch) * scale - top[v], ROUGH);
            sum[v] += even + odd;
            if (dropout) {
                even *= vec_load(kept + at);
                odd *= vec_load(kept + at + pitch);
            }
#if PACK == 1
            vec_store(scores + at, even);
            vec_store(scores + at + pitch, odd);
#else
            vec_store(scores + key / 2 * pitch + v * LANES, vec_pair(even, odd));
#endif
        }
    }
    UNROLLED (int v = 0; v < vectors; v++)
        vec_store(sums + v * LANES, vec_fma(vec_load(sums + v * LANES), decay[v], sum[v]));

    if (!dim || vec_largest(risen) == 0.0f) return;
    for (int d = 0; d < dim; d++) {
        UNROLLED (int v = 0; v < vectors; v++) {
            float *at = out + d * pitch + lane + v * LANES;
            vec_store(at, vec_load(at) * decay[v]);
        }
    }
}

static void softmax(const rapt_tile *t, float *out, int dim) {
    int lane = 0;
    for (; !t->kept && lane + ABREAST * LANES <= t->width; lane += ABREAST * LANES)
        softmax_lanes(t, lane, ABREAST, false, out, dim);
    for (; lane < t->width; lane += LANES) softmax_lanes(t, lane, 1, t->kept, out, dim);
}

/* rapt_probability, lane by lane. */
RAPT_INLINE vec vec_probability(vec s, vec reference, vec log_sum, bool rough) {
    return vec_exp(vec_min((vec){0}, (s - reference) - log_sum), rough);
}

static void probabilities(const rapt_tile *tile) {
    const rapt_tile t = *tile;
    for (int lane = 0; lane < t.width; lane += LANES) {
        vec reference = vec_load(t.lanes->reference + t.lane + lane);
        vec log_sum = vec_load(t.lanes->log_sum + t.lane + lane);
        for (int key = 0; key < t.keys; key++) {
            float *at = t.scores + key * t.pitch + lane;
            vec_store(at, vec_probability(vec_load(at) * t.scale, reference, log_sum, false));
        }
    }
}

/* These store the two keys from `key` on, packed along one axis or the other. */
RAPT_INLINE void store_along_keys(float *to, int64_t pitch, int key, const vec pair[2]) {
#if PACK == 1
    UNROLLED (int i = 0; i < 2; i++) vec_store(to + (key + i) * pitch, pair[i]);
#else
    vec_store(to + key / 2 * pitch, vec_pair(pair[0], pair[1]));
#endif
}

RAPT_INLINE void store_along_queries(float *to, int64_t pitch, int key, int lane,
                                     const vec pair[2]) {
    to += key * pitch + lane / PACK;
#if PACK == 1
    UNROLLED (int i = 0; i < 2; i++) vec_store(to + i * pitch, pair[i]);
#else
    vec_store_halves(to, to + pitch, pair[0], pair[1]);
#endif
}

/* Packing in place is safe: a vector lands on lanes that have already been read. */
RAPT_INLINE void gradient_lanes(const rapt_tile *tile, int lane, bool plain, float *d_probs,
                                float *across) {
    const rapt_tile t = *tile;
    vec reference = vec_load(t.lanes->reference + t.lane + lane);
    vec log_sum = vec_load(t.lanes->log_sum + t.lane + lane);
    vec delta = vec_load(t.lanes->delta + t.lane + lane);
    for (int key = 0; key < t.keys; key += 2) {
        vec p[2];
        vec d_score[2];
        UNROLLED (int i = 0; i < 2; i++) {
            int64_t at = (key + i) * t.pitch + lane;
            p[i] = vec_probability(vec_load(t.scores + at) * t.scale, reference, log_sum, ROUGH);
            vec kept = !plain && t.kept ? vec_load(t.kept + at) : vec_splat(1.0f);
            d_score[i] = p[i] * (vec_load(d_probs + at) * kept - delta);
            /* A function's derivative may be NaN where the score is hidden. */
            if (!plain && t.derivative)
                d_score[i] *= (vec)((p[i] != 0.0f) & (ivec)vec_load(t.derivative + at));
            p[i] *= kept;
        }
        store_along_queries(t.scores, t.pitch, key, lane, p);
        store_along_queries(d_probs, t.pitch, key, lane, d_score);
        if (PACK > 1) store_along_keys(across + lane, t.pitch, key, d_score);
    }
}

static void gradient(const rapt_tile *t, float *d_probs, float *across) {
    for (int lane = 0; lane < t->width; lane += LANES) {
        if (t->kept || t->derivative) {
            gradient_lanes(t, lane, false, d_probs, across);
        } else {
            gradient_lanes(t, lane, true, d_probs, across);
        }
    }
}

#endif
