/* Writes new keys and values into the cache, and rotated queries into the workspace. A thread moves
 * one piece of one row.
 *
 * Defines: Q_TYPE, KV_TYPE, and TABLE_TYPE, which is 0 without rotary tables. */
#include "gpu/side/device/side.h"

/* The piece that a thread moves; `b` is -1 for none. */
typedef struct assignment {
    int b, token, head, first;
} assignment;

RAPT_INLINE assignment assign(const rapt_problem *p, const rapt_sequences *s, int tokens, int heads,
                              int dim, int block) {
    int pieces = rapt_ceil_div(dim, RAPT_PIECE);
    int per_token = heads * pieces;
    int64_t index = (int64_t)block * RAPT_SIDE_THREADS + rapt_thread();
    int64_t token = index / per_token;
    int in_token = (int)(index - token * per_token);
    int entry = (int)(token / tokens);
    assignment mine = {-1, (int)(token - (int64_t)entry * tokens), in_token / pieces,
                       in_token % pieces * RAPT_PIECE};
    if (entry < rapt_entries(p, s)) mine.b = rapt_sequence_near(p, s, entry, mine.token);
    return mine;
}

/* The row of the tables for a sequence's new token `index`. */
RAPT_INLINE int rotary_row(const rapt_problem *p, int b, int index) {
    rapt_span old = rapt_old_key_span(p, b);
    int64_t first = p->rotary_positions ? p->rotary_positions[b] : old.start + old.length;
    return rapt_checked(p, first + index, 0, (int)p->rotary_rows - 1, RAPT_FAULT_ROTARY);
}

/* Rotates a piece that was loaded from `first` of the row at offset `row` of `t`. */
RAPT_INLINE rapt_piece rotate(const rapt_problem *p, const rapt_tensor *t, int64_t row, int first,
                              int position, rapt_piece piece) {
    int half = (int)p->rotary_dim / 2;
    bool interleaved = p->flags & RAPT_ROTARY_INTERLEAVED;
    RAPT_EACH (i, RAPT_PIECE) {
        /* Elements past the rotated ones load the last of them, so that no load waits on a branch.
         */
        int d = rapt_min(first + i, 2 * half - 1);
        bool second = interleaved ? d & 1 : d >= half;
        int pair = interleaved ? d / 2 : d - (second ? half : 0);
        int partner = interleaved ? d ^ 1 : pair + (second ? 0 : half);
        float other = rapt_read(t->data, Q_TYPE, row + partner * t->stride[RAPT_LAST_AXIS]);
        float cosine = rapt_read(p->rotary_cos.data, TABLE_TYPE,
                                 rapt_offset(&p->rotary_cos, 0, position, 0, pair));
        float sine = rapt_read(p->rotary_sin.data, TABLE_TYPE,
                               rapt_offset(&p->rotary_sin, 0, position, 0, pair));
        float turned = rapt_fma(piece.at[i], cosine, (second ? other : -other) * sine);
        if (d == first + i) piece.at[i] = turned;
    }
    return piece;
}

RAPT_INLINE void append_to_cache(const rapt_problem *p, bool values, int block) {
    int dim = (int)(values ? p->dim_v : p->dim_qk);
    assignment mine = assign(p, &p->new_keys, (int)p->len_new, (int)p->heads_kv, dim, block);
    if (mine.b < 0) return;
    rapt_span added = rapt_new_key_span(p, mine.b);
    if (!rapt_span_has(added, mine.token)) return;
    int index = mine.token - added.start;

    const rapt_tensor *from = values ? &p->v_new : &p->k_new;
    int64_t row = rapt_row_offset(from, mine.b, mine.token, mine.head);
    rapt_piece piece = rapt_load_piece(rapt_piece_at(from, Q_TYPE, row, mine.first, dim));
    if (TABLE_TYPE && !values && mine.first < p->rotary_dim)
        piece = rotate(p, from, row, mine.first, rotary_row(p, mine.b, index), piece);
    if (rapt_is_fp8(KV_TYPE)) {
        float descale =
            rapt_head_value(values ? &p->v_descale : &p->k_descale, mine.b, mine.head, 1.0f);
        RAPT_EACH (i, RAPT_PIECE) piece.at[i] /= descale;
    }

    rapt_span old = rapt_old_key_span(p, mine.b);
    rapt_place place =
        rapt_key_place(p, rapt_cache_entry(p, mine.b), old.start + old.length + index);
    if (place.entry < 0) return;
    const rapt_tensor *to = values ? &p->v : &p->k;
    row = rapt_row_offset(to, place.entry, place.token, mine.head);
    rapt_store_piece(rapt_piece_at(to, KV_TYPE, row, mine.first, dim), piece);
}

RAPT_INLINE void rotate_queries(const rapt_problem *p, const rapt_tensor *to, int block) {
    int dim = (int)p->dim_qk;
    assignment mine = assign(p, &p->queries, (int)p->len_q, (int)p->heads_q, dim, block);
    if (mine.b < 0) return;
    rapt_span queries = rapt_query_span(p, mine.b);
    if (!rapt_span_has(queries, mine.token)) return;
    int64_t row = rapt_row_offset(&p->q, mine.b, mine.token, mine.head);
    rapt_piece piece = rapt_load_piece(rapt_piece_at(&p->q, Q_TYPE, row, mine.first, dim));
    if (mine.first < p->rotary_dim) {
        int index = p->flags & RAPT_ROTARY_FIXED_QUERY ? 0 : mine.token - queries.start;
        piece = rotate(p, &p->q, row, mine.first, rotary_row(p, mine.b, index), piece);
    }
    row = rapt_row_offset(to, mine.b, mine.token, mine.head);
    rapt_store_piece(rapt_piece_at(to, Q_TYPE, row, mine.first, dim), piece);
}

RAPT_INLINE void append(const rapt_append_arguments *a) {
    rapt_await_previous();
    rapt_release_next();
    int block = rapt_block();
    int query_block = block - a->key_blocks - a->value_blocks;
    if (query_block < 0) {
        bool values = block >= a->key_blocks;
        append_to_cache(&a->problem, values, values ? block - a->key_blocks : block);
    } else if (TABLE_TYPE) {
        rotate_queries(&a->problem, &a->rotated_q, query_block);
    }
}

RAPT_KERNEL(append, rapt_append_arguments, RAPT_SIDE_THREADS, 1)
