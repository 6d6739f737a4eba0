/* Zeroes the results of tokens that lie in no sequence, RAPT_FILL_TOKENS at a time. */
#ifndef RAPT_SIDE_FILL_H
#define RAPT_SIDE_FILL_H

#include "gpu/side/device/side.h"
#include "rules/softmax.h"

enum { OUTSIDE = -1, LEAVE = -2 };

/* See rapt_fill_arguments. */
typedef struct fill_task {
    bool backward, everywhere, keys;
} fill_task;

/* A token's sequence, or OUTSIDE, or LEAVE if it is not to be written. */
RAPT_INLINE int classify(const rapt_problem *p, fill_task task, int entry, int token, int tokens) {
    const rapt_sequences *s = task.keys ? &p->keys : &p->queries;
    if (entry >= rapt_entries(p, s)) return LEAVE;
    int b = rapt_sequence_near(p, s, entry, token);
    if (b < 0 || !rapt_span_has(rapt_sequence(p, s, tokens, b), token)) return OUTSIDE;
    return task.everywhere ? b : LEAVE;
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

/* Tokens are numbered through all entries of the batch axis. Each warp classifies all of the
 * block's, one to a lane, and then writes its own. */
RAPT_INLINE void fill_tokens(const rapt_problem *p, fill_task task, int block, int threads) {
    int tokens = (int)(task.keys ? p->len_k : p->len_q);
    int64_t number = (int64_t)block * RAPT_FILL_TOKENS + rapt_lane() % RAPT_FILL_TOKENS;
    int own_entry = (int)(number / tokens), own_token = (int)(number % tokens);
    int own_sequence = classify(p, task, own_entry, own_token, tokens);
    for (int i = rapt_warp(); i < RAPT_FILL_TOKENS; i += threads / RAPT_LANES) {
        int sequence = (int)rapt_shuffle((uint32_t)own_sequence, i);
        if (sequence == LEAVE) continue;
        int entry = (int)rapt_shuffle((uint32_t)own_entry, i);
        int token = (int)rapt_shuffle((uint32_t)own_token, i);
        if (task.keys) {
            zero_token(&p->d_k, entry, token, (int)p->heads_kv, (int)p->dim_qk);
            zero_token(&p->d_v, entry, token, (int)p->heads_kv, (int)p->dim_v);
        } else if (task.backward) {
            zero_token(&p->d_q, entry, token, (int)p->heads_q, (int)p->dim_qk);
        } else {
            zero_token(&p->out, entry, token, (int)p->heads_q, (int)p->dim_v);
            zero_token(&p->t_out, entry, token, (int)p->heads_q, (int)p->dim_v);
            zero_token(&p->t_lse, entry, token, (int)p->heads_q, 1);
            save_empty_rows(p, entry, token, sequence);
        }
    }
}

#endif
