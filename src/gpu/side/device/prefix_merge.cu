/* Merges the prefix's parts into the results over each sequence's own keys, in place. A row's
 * threads are all in one block. */
#include "gpu/side/device/partial.h"
#include "gpu/side/device/prefix.h"
#include "gpu/side/device/side.h"
#include "rules/softmax.h"

/* Their loads are in flight together. */
#define PARTS_AT_ONCE 4

/* A finished piece of a row, as the sums that it came from. */
RAPT_INLINE rapt_partial reopened(const rapt_tensor *stats, int64_t at, rapt_piece values) {
    const float *pair = (const float *)stats->data + at;
    float sum = rapt_exp(pair[stats->stride[RAPT_LAST_AXIS]]);
    rapt_partial partial = {pair[0], sum, rapt_piece_times(values, sum)};
    return partial;
}

RAPT_INLINE rapt_partial join_parts(const rapt_prefix_arguments *a, int token, int head,
                                    int first) {
    rapt_partial joined = rapt_empty_partial();
    RAPT_NO_UNROLL
    for (int next = 0; next < a->part_count; next += PARTS_AT_ONCE) {
        rapt_partial parts[PARTS_AT_ONCE];
        RAPT_EACH (n, PARTS_AT_ONCE) {
            int part = rapt_min(next + n, a->part_count - 1);
            int64_t row = rapt_row_offset(&a->part_out, part, token, head);
            rapt_piece values = rapt_load_floats((const float *)a->part_out.data + row + first);
            int64_t at = rapt_row_offset(&a->part_stats, part, token, head);
            parts[n] = reopened(&a->part_stats, at, values);
        }
        RAPT_EACH (n, PARTS_AT_ONCE) {
            if (next + n < a->part_count) joined = rapt_join_partials(joined, parts[n]);
        }
    }
    return joined;
}

RAPT_INLINE bool is_shared(const rapt_prefix_arguments *a, int entry, int token) {
    const rapt_problem *p = &a->problem;
    if (entry >= rapt_entries(p, &p->queries)) return false;
    int b = rapt_sequence_near(p, &p->queries, entry, token);
    return a->shares[b] && rapt_span_has(rapt_query_span(p, b), token);
}

RAPT_INLINE void merge(const rapt_prefix_arguments *a) {
    const rapt_problem *p = &a->problem;
    rapt_release_next();
    /* The kernel for the sequences' own keys let this one start only once the prefix was done. */
    rapt_fence();
    int thread = rapt_block() * RAPT_SIDE_THREADS + rapt_thread();
    int row = thread / a->row_threads, first = thread % a->row_threads * RAPT_PIECE;
    int head = row % (int)p->heads_q, batch_token = row / (int)p->heads_q;
    int entry = batch_token / (int)p->len_q, token = batch_token % (int)p->len_q;
    bool merges = first < p->dim_v && is_shared(a, entry, token);
    rapt_partial all = merges ? join_parts(a, batch_token, head, first) : rapt_empty_partial();

    rapt_await_previous();
    rapt_row_result result = {{0.0f, 0.0f}, 0.0f};
    if (merges) {
        rapt_piece_place out =
            rapt_piece_at(&p->out, p->out.type, rapt_row_offset(&p->out, entry, token, head), first,
                          (int)p->dim_v);
        int64_t at = rapt_row_offset(&a->own_stats, entry, token, head);
        all = rapt_join_partials(all, reopened(&a->own_stats, at, rapt_load_piece(out)));
        /* The sink is already in the statistics of the sequence's own keys. */
        result = rapt_finish_row(all.reference, all.sum, -RAPT_INFINITY);
        rapt_store_piece(out, rapt_piece_times(all.values, result.gain));
    }
    rapt_barrier();
    if (merges && first == 0) rapt_save_row(p, entry, token, head, result.stats);
}

RAPT_KERNEL(merge, rapt_prefix_arguments, RAPT_SIDE_THREADS, 1)
