/* Writes what no family does: tokens in no sequence, every token of an empty problem, max_logit's
 * first value and dropout_state. */
#include "gpu/side/device/side.h"
#include "rules/dropout.h"
#include "rules/softmax.h"

enum { OUTSIDE = -1, LEAVE = -2 };

/* A block's tokens, numbered through all entries of the batch axis. */
typedef struct token_run {
    int64_t first;
    int tokens_per_entry;
    const int *sequence; /* of each token, or OUTSIDE, or LEAVE if it is not to be written */
} token_run;

RAPT_INLINE token_run classify(const rapt_fill_arguments *a, bool keys, int block) {
    const rapt_problem *p = &a->problem;
    const rapt_sequences *s = keys ? &p->keys : &p->queries;
    int *sequence = (int *)rapt_shared(0);
    token_run run = {(int64_t)block * RAPT_FILL_TOKENS, (int)(keys ? p->len_k : p->len_q),
                     sequence};
    if (rapt_thread() < RAPT_FILL_TOKENS) {
        int entry = (int)((run.first + rapt_thread()) / run.tokens_per_entry);
        int token = (int)((run.first + rapt_thread()) % run.tokens_per_entry);
        int found = LEAVE;
        if (entry < rapt_entries(p, s)) {
            int b = rapt_sequence_near(p, s, entry, token);
            if (b < 0 || !rapt_span_has(rapt_sequence(p, s, run.tokens_per_entry, b), token)) {
                found = OUTSIDE;
            } else if (a->everywhere) {
                found = b;
            }
        }
        sequence[rapt_thread()] = found;
    }
    rapt_barrier();
    return run;
}

RAPT_INLINE void zero_token(const rapt_tensor *t, int entry, int token, int heads, int dim) {
    int pieces = t->type ? rapt_ceil_div(dim, RAPT_PIECE) : 0;
    for (int i = rapt_lane(); i < heads * pieces; i += RAPT_LANES) {
        int64_t row = rapt_row_offset(t, entry, token, i / pieces);
        rapt_store_piece(rapt_piece_at(t, t->type, row, i % pieces * RAPT_PIECE, dim),
                         rapt_zero_piece());
    }
}

RAPT_INLINE void save_empty_rows(const rapt_problem *p, int entry, int token, int b) {
    for (int head = rapt_lane(); head < p->heads_q; head += RAPT_LANES) {
        float sink = b < 0 ? -RAPT_INFINITY : rapt_head_value(&p->sinks, b, head, -RAPT_INFINITY);
        rapt_save_row(p, entry, token, head, rapt_finish_row(-RAPT_INFINITY, 0.0f, sink).stats);
    }
}

RAPT_INLINE void fill_tokens(const rapt_fill_arguments *a, bool keys, int block) {
    const rapt_problem *p = &a->problem;
    token_run run = classify(a, keys, block);
    for (int i = rapt_warp(); i < RAPT_FILL_TOKENS; i += RAPT_SIDE_THREADS / RAPT_LANES) {
        if (run.sequence[i] == LEAVE) continue;
        int entry = (int)((run.first + i) / run.tokens_per_entry);
        int token = (int)((run.first + i) % run.tokens_per_entry);
        if (keys) {
            zero_token(&p->d_k, entry, token, (int)p->heads_kv, (int)p->dim_qk);
            zero_token(&p->d_v, entry, token, (int)p->heads_kv, (int)p->dim_v);
        } else if (a->backward) {
            zero_token(&p->d_q, entry, token, (int)p->heads_q, (int)p->dim_qk);
        } else {
            zero_token(&p->out, entry, token, (int)p->heads_q, (int)p->dim_v);
            save_empty_rows(p, entry, token, run.sequence[i]);
        }
    }
}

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
        fill_tokens(a, keys, keys ? block - a->query_blocks : block);
    } else if (bias_block < a->bias_blocks) {
        zero_bias_gradient(&a->problem, bias_block, a->bias_blocks);
    }
}

RAPT_KERNEL(fill, rapt_fill_arguments, RAPT_SIDE_THREADS, 1)
