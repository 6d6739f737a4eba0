/* Writes what no family does: tokens in no sequence, every token of an empty problem, max_logit's
 * first value and dropout_state. */
#include "gpu/side/device/fill.h"
#include "rules/dropout.h"

/* All of it: the family then writes the pairs of tokens that share a sequence. */
RAPT_INLINE void zero_bias_gradient(const rapt_problem *p, int block, int blocks) {
    const rapt_tensor *t = &p->d_bias;
    int tokens = rapt_distinct(t, RAPT_TOKEN_AXIS, p->len_q);
    int heads = rapt_distinct(t, RAPT_HEAD_AXIS, p->heads_q);
    int64_t entries = rapt_distinct(t, RAPT_BATCH_AXIS, p->batch);
    enum { WARPS = RAPT_SIDE_THREADS / RAPT_LANES };
    if (!t->data) return;
    for (int64_t row = (int64_t)block * WARPS + rapt_warp(); row < entries * heads * tokens;
         row += (int64_t)blocks * WARPS) {
        const int64_t at = rapt_row_offset(t, (int)(row / tokens / heads), (int)(row % tokens),
                                           (int)(row / tokens % heads));
        int keys = rapt_distinct(t, RAPT_LAST_AXIS, p->len_k);
        for (int first = rapt_lane() * RAPT_PIECE; first < keys; first += RAPT_LANES * RAPT_PIECE)
            rapt_store_piece(rapt_piece_at(t, t->type, at, first, keys), rapt_zero_piece());
    }
}

RAPT_INLINE void start_forward(const rapt_problem *p) {
    int64_t thread = (int64_t)rapt_block() * RAPT_SIDE_THREADS + rapt_thread();
    if (thread == 0 && p->dropout_state) {
        p->dropout_state[0] = rapt_dropout_seed(p);
        p->dropout_state[1] = rapt_dropout_offset(p);
    }
    const rapt_tensor *t = &p->max_logit;
    int64_t count = t->data ? rapt_distinct(t, RAPT_BATCH_AXIS, p->batch) * p->heads_q : 0;
    for (int64_t i = thread; i < count; i += (int64_t)rapt_block_count() * RAPT_SIDE_THREADS) {
        int64_t at = rapt_row_offset(t, (int)(i / p->heads_q), 0, (int)(i % p->heads_q));
        ((float *)t->data)[at] = -RAPT_INFINITY;
    }
}

RAPT_INLINE void fill(const rapt_fill_arguments *a) {
    rapt_await_previous();
    rapt_release_next();
    if (!a->backward) start_forward(&a->problem);
    int block = rapt_block();
    int bias_block = block - a->query_blocks - a->key_blocks;
    if (bias_block < 0) {
        bool keys = block >= a->query_blocks;
        fill_task task = {(bool)a->backward, (bool)a->everywhere, keys};
        fill_tokens(&a->problem, task, keys ? block - a->query_blocks : block, RAPT_SIDE_THREADS);
    } else if (bias_block < a->bias_blocks) {
        zero_bias_gradient(&a->problem, bias_block, a->bias_blocks);
    }
}

RAPT_KERNEL(fill, rapt_fill_arguments, RAPT_SIDE_THREADS, 1)
