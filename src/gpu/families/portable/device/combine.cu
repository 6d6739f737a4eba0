/* After a split forward: joins each row's parts, in order. A thread takes a piece of a row. */
#include "gpu/families/portable/device/work.h"
#include "gpu/side/device/partial.h"

RAPT_INLINE rapt_partial read_part(const rapt_portable_arguments *a, int batch, int token, int part,
                                   int dim) {
    const float *stats =
        (const float *)a->part_stats.data + rapt_row_offset(&a->part_stats, batch, token, part);
    const float *values =
        (const float *)a->parts.data + rapt_offset(&a->parts, batch, token, part, dim);
    rapt_partial partial = {stats[0], stats[1], rapt_load_floats(values)};
    return partial;
}

RAPT_INLINE void combine(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    work w = find_work(a, false, RAPT_ROW_KERNEL_TILE, 1);
    if (w.idle) return;
    int rows = rapt_min(RAPT_ROW_KERNEL_TILE, w.queries.length - w.row);
    int pieces = rapt_ceil_div((int)p->dim_v, RAPT_PIECE);
    for (int i = rapt_thread(); i < rows * pieces; i += RAPT_ROW_KERNEL_THREADS) {
        int token = w.queries.start + w.row + i / pieces;
        int dim = i % pieces * RAPT_PIECE;
        rapt_partial whole = rapt_empty_partial();
        for (int split = 0; split < a->splits; split++) {
            whole = rapt_join_partials(
                whole, read_part(a, w.batch, token, w.head * a->splits + split, dim));
        }
        rapt_row_result result = finish_output(head_terms_of(p, &w), whole.reference, whole.sum);
        if (dim == 0) rapt_save_row(p, w.batch, token, w.head, result.stats);
        int64_t offset = rapt_row_offset(&p->out, w.batch, token, w.head);
        rapt_store_piece(rapt_piece_at(&p->out, p->out.type, offset, dim, (int)p->dim_v),
                         rapt_piece_times(whole.values, result.gain));
    }
}

RAPT_KERNEL(combine, rapt_portable_arguments, RAPT_ROW_KERNEL_THREADS, 2)
