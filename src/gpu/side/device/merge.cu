/* The public merge. A row's threads are all in one block, so it can work in place. */
#include "gpu/side/device/partial.h"

RAPT_INLINE rapt_partial join_parts(const rapt_merge_problem *p, int b, int token, int head,
                                    int first) {
    const float *lse =
        (const float *)p->part_lse.data + rapt_row_offset(&p->part_lse, b, token, head);
    int64_t row = rapt_row_offset(&p->part_out, b, token, head);
    rapt_partial joined = rapt_empty_partial();
    for (int64_t index = 0; index < p->parts; index++) {
        rapt_partial part = {lse[index * p->part_lse_stride], 1.0f, {{0.0f}}};
        if (rapt_abs(part.reference) == RAPT_INFINITY) continue;
        part.values = rapt_load_piece(rapt_piece_at(
            &p->part_out, p->part_out.type, row + index * p->part_out_stride, first, (int)p->dim));
        joined = rapt_join_partials(joined, part);
    }
    return joined;
}

RAPT_INLINE void merge(const rapt_merge_arguments *a) {
    const rapt_merge_problem *p = &a->problem;
    int64_t row = ((int64_t)rapt_block() * RAPT_SIDE_THREADS + rapt_thread()) / a->row_threads;
    int head = (int)(row % p->heads);
    int token = (int)(row / p->heads % p->len_q);
    int b = (int)(row / p->heads / p->len_q);
    int member = rapt_thread() % a->row_threads;

    float lse = -RAPT_INFINITY;
    for (int first = member * RAPT_PIECE; b < p->batch && (first < p->dim || first == 0);
         first += a->row_threads * RAPT_PIECE) {
        rapt_partial joined = join_parts(p, b, token, head, first);
        bool empty = joined.sum == 0.0f;
        if (!empty) lse = joined.reference + rapt_log(joined.sum);
        rapt_store_piece(rapt_piece_at(&p->out, p->out.type,
                                       rapt_row_offset(&p->out, b, token, head), first,
                                       (int)p->dim),
                         rapt_piece_times(joined.values, empty ? 0.0f : 1.0f / joined.sum));
    }
    rapt_barrier();
    if (b < p->batch && member == 0 && p->lse.type)
        ((float *)p->lse.data)[rapt_row_offset(&p->lse, b, token, head)] = lse;
}

RAPT_KERNEL(merge, rapt_merge_arguments, RAPT_SIDE_THREADS, 1)
