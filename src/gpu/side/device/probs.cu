/* The debugging outputs probs and dropout_mask. Each block works out whole rows from the inputs,
 * one score at a time, so the result does not depend on the family. */
#include "gpu/side/device/partial.h"
#include "gpu/side/device/side.h"
#include "rules/descale.h"
#include "rules/dropout.h"
#include "rules/hook.h"
#include "rules/softmax.h"

typedef struct query_row {
    int b, token, head;
    rapt_span queries, keys;
} query_row;

RAPT_INLINE float dot(const rapt_tensor *query, const rapt_tensor *key, const query_row *row,
                      rapt_place place, int kv_head, int dim) {
    int64_t query_at = rapt_row_offset(query, row->b, row->token, row->head);
    int64_t key_at = rapt_row_offset(key, place.entry, place.token, kv_head);
    float sum = 0.0f;
    RAPT_NO_UNROLL
    for (int d = 0; d < dim && place.entry >= 0; d++) {
        sum += rapt_read(query->data, query->type, query_at + d * query->stride[RAPT_LAST_AXIS]) *
               rapt_read(key->data, key->type, key_at + d * key->stride[RAPT_LAST_AXIS]);
    }
    return sum;
}

RAPT_INLINE float score_of(const rapt_problem *p, const query_row *row, int column) {
    rapt_band band = rapt_band_of(p, row->queries, row->keys);
    int index = row->token - row->queries.start;
    int key_token = row->keys.start + column;
    if (!rapt_interval_has(rapt_band_row(&band, index), column) ||
        !rapt_masks_keep(p, row->b, row->head, row->token, key_token) ||
        !rapt_draft_keeps(p, rapt_draft_columns(p, band.rows, band.columns), row->b, row->token,
                          column) ||
        !rapt_function_keeps(p, rapt_point_of(&band, row->b, row->head, index, column)))
        return -RAPT_INFINITY;

    int kv_head = row->head / rapt_group_size(p);
    rapt_place place = rapt_key_place(p, rapt_cache_entry(p, row->b), key_token);
    const rapt_scoring how = {p,
                              rapt_features_of(p),
                              rapt_score_scale(p, row->b, kv_head),
                              rapt_latent_scale(p, row->b, kv_head),
                              row->b,
                              band.shift,
                              false,
                              band.origin};
    float product = dot(&p->q, &p->k, row, place, kv_head, (int)p->dim_qk);
    float latent = p->qv.type ? dot(&p->qv, &p->v, row, place, kv_head, (int)p->dim_v) : 0.0f;
    if (p->k_token_descale.type) {
        product *= rapt_token_descale(&p->k_token_descale, place, kv_head);
        latent *= rapt_token_descale(&p->v_token_descale, place, kv_head);
    }
    int64_t at = rapt_offset(&p->bias, row->b, row->token, row->head, key_token);
    float bias = p->bias.type ? rapt_read(p->bias.data, p->bias.type, at) : 0.0f;
    rapt_hook_row hook = rapt_hook_row_of(&how, row->head, index, 0);
    return rapt_hook(&how, &hook, column, 0, product, latent, bias).value;
}

RAPT_INLINE float block_max(float value) {
    float *maxima = (float *)rapt_shared(0);
    rapt_barrier();
    maxima[rapt_thread()] = value;
    rapt_barrier();
    RAPT_NO_UNROLL
    for (int i = 0; i < RAPT_SIDE_THREADS; i++) value = rapt_maximum(value, maxima[i]);
    return value;
}

/* Three sweeps work the scores out again, because the output may be too narrow to hold them. */
RAPT_INLINE void write_probs(const rapt_problem *p, const query_row *row) {
    enum { LARGEST, SUM, WRITE };
    float reference = -RAPT_INFINITY;
    float sum = 0.0f;
    float gain = 0.0f;
    RAPT_NO_UNROLL
    for (int sweep = LARGEST; sweep <= WRITE; sweep++) {
        for (int j = rapt_thread(); j < row->keys.length; j += RAPT_SIDE_THREADS) {
            float score = score_of(p, row, j);
            if (sweep == LARGEST) reference = rapt_maximum(reference, score);
            if (sweep == SUM) sum += rapt_exp(score - reference);
            if (sweep != WRITE || score == -RAPT_INFINITY) continue;
            int64_t at = rapt_offset(&p->probs, row->b, row->token, row->head, row->keys.start + j);
            rapt_write(p->probs.data, p->probs.type, at, rapt_exp(score - reference) * gain);
        }
        if (sweep == LARGEST) reference = rapt_finite_reference(block_max(reference));
        if (sweep == SUM) {
            float sink = rapt_head_value(&p->sinks, row->b, row->head, -RAPT_INFINITY);
            gain = rapt_finish_row(reference, rapt_block_sum(sum), sink).gain;
        }
    }
}

RAPT_INLINE void write_dropout_mask(const rapt_problem *p, const query_row *row) {
    rapt_dropout dropout = rapt_dropout_of(p, row->b, row->head);
    int position = row->queries.position + row->token - row->queries.start;
    for (int j = rapt_thread(); j < row->keys.length; j += RAPT_SIDE_THREADS) {
        int64_t at =
            rapt_offset(&p->dropout_mask, row->b, row->token, row->head, row->keys.start + j);
        ((uint8_t *)p->dropout_mask.data)[at] =
            rapt_dropout_keeps(&dropout, position, row->keys.position + j);
    }
}

RAPT_INLINE void clear_rows(const rapt_problem *p, const rapt_tensor *t, int token, int head) {
    int entries = t->type && p->batch ? rapt_distinct(t, RAPT_BATCH_AXIS, p->batch) : 0;
    for (int entry = 0; entry < entries; entry++) {
        for (int j = rapt_thread(); j < p->len_k; j += RAPT_SIDE_THREADS)
            rapt_write(t->data, t->type, rapt_offset(t, entry, token, head, j), 0.0f);
    }
}

/* Packed sequences may share a row of an output, so one block takes the row in all of them. */
RAPT_INLINE void write_rows(const rapt_problem *p) {
    for (int64_t i = rapt_block(); i < p->len_q * p->heads_q; i += rapt_block_count()) {
        query_row row = {0, (int)(i / p->heads_q), (int)(i % p->heads_q), {0, 0, 0}, {0, 0, 0}};
        clear_rows(p, &p->probs, row.token, row.head);
        clear_rows(p, &p->dropout_mask, row.token, row.head);
        rapt_fence();
        rapt_barrier();
        for (; row.b < p->batch; row.b++) {
            row.queries = rapt_query_span(p, row.b);
            if (!rapt_span_has(row.queries, row.token)) continue;
            row.keys = rapt_key_span(p, row.b);
            if (p->probs.type) write_probs(p, &row);
            if (p->dropout_mask.type) write_dropout_mask(p, &row);
        }
    }
}

RAPT_KERNEL(write_rows, rapt_problem, RAPT_SIDE_THREADS, 1)
