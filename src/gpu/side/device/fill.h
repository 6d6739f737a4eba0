/* Zeroes the results of tokens that lie in no sequence, RAPT_FILL_TOKENS at a time. It takes as
 * many ints of shared memory. */
#ifndef RAPT_SIDE_FILL_H
#define RAPT_SIDE_FILL_H

#include "gpu/side/device/side.h"
#include "rules/softmax.h"

enum { OUTSIDE = -1, LEAVE = -2 };

/* See rapt_fill_arguments. */
typedef struct fill_task {
    bool backward, everywhere, keys;
} fill_task;

/* A block's tokens, numbered through all entries of the batch axis. */
typedef struct token_run {
    int64_t first;
    int tokens_per_entry;
    const int *sequence; /* of each token, or OUTSIDE, or LEAVE if it is not to be written */
} token_run;

RAPT_INLINE token_run classify(const rapt_problem *p, fill_task task, int block) {
    bool keys = task.keys;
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
            } else if (task.everywhere) {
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

RAPT_INLINE void fill_tokens(const rapt_problem *p, fill_task task, int block, int threads) {
    token_run run = classify(p, task, block);
    for (int i = rapt_warp(); i < RAPT_FILL_TOKENS; i += threads / RAPT_LANES) {
        if (run.sequence[i] == LEAVE) continue;
        int entry = (int)((run.first + i) / run.tokens_per_entry);
        int token = (int)((run.first + i) % run.tokens_per_entry);
        if (task.keys) {
            zero_token(&p->d_k, entry, token, (int)p->heads_kv, (int)p->dim_qk);
            zero_token(&p->d_v, entry, token, (int)p->heads_kv, (int)p->dim_v);
        } else if (task.backward) {
            zero_token(&p->d_q, entry, token, (int)p->heads_q, (int)p->dim_qk);
        } else {
            zero_token(&p->out, entry, token, (int)p->heads_q, (int)p->dim_v);
            save_empty_rows(p, entry, token, run.sequence[i]);
        }
    }
}

#endif
