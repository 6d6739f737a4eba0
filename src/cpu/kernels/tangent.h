/* The tangents of the softmax and of its gradient. */
#ifndef RAPT_CPU_KERNELS_TANGENT_H
#define RAPT_CPU_KERNELS_TANGENT_H

#include "cpu/kernels/softmax.h"
#include "rules/tangent.h"

/* One of the two keys from `key` on, of an array that is packed along the keys. */
RAPT_INLINE vec load_along_keys(const float *from, int64_t pitch, int key, int which) {
    if (PACK == 1) return vec_load(from + (key + which) * pitch);
    bits pair = (bits)vec_load(from + key / 2 * pitch);
    return (vec)(which ? pair & 0xffff0000U : pair << 16);
}

static void weigh(const rapt_tile *tile, float *t_products, float scale, float *totals) {
    const rapt_tile t = *tile;
    for (int lane = 0; lane < t.width; lane += LANES) {
        vec total[RAPT_TANGENT_TOTALS] = {{0}};
        for (int key = 0; key < t.keys; key += 2) {
            vec weights[2], weighed[2];
            UNROLLED (int i = 0; i < 2; i++) {
                int64_t at = (key + i) * t.pitch + lane;
                vec t_score = vec_load(t_products + at) * scale;
                if (t.derivative) t_score *= vec_load(t.derivative + at);
                weights[i] = load_along_keys(t.scores + lane, t.pitch, key, i);
                weighed[i] = weights[i] * t_score;
            }
            store_along_keys(t_products + lane, t.pitch, key, weighed);
            total[RAPT_WEIGHTS] += weights[0] + weights[1];
            total[RAPT_WEIGHED] += weighed[0] + weighed[1];
            total[RAPT_WEIGHED_AS_STORED] += load_along_keys(t_products + lane, t.pitch, key, 0) +
                                             load_along_keys(t_products + lane, t.pitch, key, 1);
        }
        UNROLLED (int n = 0; n < RAPT_TANGENT_TOTALS; n++) {
            float *at = totals + n * t.pitch + lane;
            vec_store(at, vec_load(at) + total[n]);
        }
    }
}

static void gradient_tangent(const rapt_tile *tile, const rapt_tile_tangents *arrays) {
    const rapt_tile t = *tile;
    const rapt_tile_tangents a = *arrays;
    for (int lane = 0; lane < t.width; lane += LANES) {
        vec reference = vec_load(t.lanes->reference + t.lane + lane);
        vec log_sum = vec_load(t.lanes->log_sum + t.lane + lane);
        vec t_lse = vec_load(t.lanes->t_lse + t.lane + lane);
        vec delta = vec_load(t.lanes->delta + t.lane + lane);
        vec t_delta = vec_load(t.lanes->t_delta + t.lane + lane);
        for (int key = 0; key < t.keys; key += 2) {
            vec t_prob[2], d_score[2], t_d_score[2];
            UNROLLED (int i = 0; i < 2; i++) {
                int64_t at = (key + i) * t.pitch + lane;
                vec p =
                    vec_probability(vec_load(t.scores + at) * t.scale, reference, log_sum, ROUGH);
                rapt_dual surplus = {vec_load(a.d_probs + at) - delta,
                                     vec_load(a.t_d_probs + at) - t_delta};
                rapt_tangent_terms terms = rapt_tangent_terms_of(
                    p, vec_load(a.t_products + at) * a.scale, t_lse, surplus, t.bend,
                    t.bend ? vec_load(t.derivative + at) : p, t.bend ? vec_load(t.bend + at) : p);
                t_prob[i] = terms.t_prob;
                d_score[i] = terms.d_product.value;
                t_d_score[i] = terms.d_product.tangent;
            }
            store_along_queries(t.scores, t.pitch, key, lane, t_prob);
            store_along_queries(a.d_probs, t.pitch, key, lane, d_score);
            store_along_queries(a.t_d_probs, t.pitch, key, lane, t_d_score);
            if (PACK == 1) continue;
            store_along_keys(a.across + lane, t.pitch, key, d_score);
            store_along_keys(a.t_across + lane, t.pitch, key, t_d_score);
        }
    }
}

#endif
