/* Before backward: works out each query row's terms, and clears its sums of dQ. Eight lanes take a
 * row. */
#include "gpu/families/portable/device/work.h"
#include "gpu/side/device/piece.h"

enum { ROW_LANES = 8, ROWS_AT_ONCE = RAPT_ROW_KERNEL_THREADS / ROW_LANES };

/* This lane's part of dO.O. An fp32 dO is rounded as it is for dO.v, or the two would not cancel.
 */
RAPT_INLINE float partial_dot(const rapt_problem *p, const work *w, int token) {
    int dim = (int)p->dim_v;
    int64_t out_row = rapt_row_offset(&p->out, w->batch, token, w->head);
    int64_t d_out_row = rapt_row_offset(&p->d_out, w->batch, token, w->head);
    float dot = 0.0f;
    for (int i = rapt_thread() % ROW_LANES * RAPT_PIECE; i < dim; i += ROW_LANES * RAPT_PIECE) {
        rapt_piece_place out_place = rapt_piece_at(&p->out, OUT_TYPE, out_row, i, dim);
        rapt_piece_place d_out_place = rapt_piece_at(&p->d_out, D_OUT_TYPE, d_out_row, i, dim);
        rapt_piece out = rapt_load_piece(out_place);
        rapt_piece d_out = rapt_load_piece(d_out_place);
        RAPT_EACH (e, RAPT_PIECE) {
            if (D_OUT_TYPE != Q_TYPE)
                d_out.at[e] = rapt_unpack(Q_TYPE, rapt_pack(Q_TYPE, d_out.at[e], 0.0f), 0);
            dot = rapt_fma(out.at[e], d_out.at[e], dot);
        }
    }
    return dot;
}

RAPT_INLINE void prepare(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    work w = find_work(a, false, RAPT_ROW_KERNEL_TILE, 1);
    if (w.idle) return;
    int rows = rapt_min(RAPT_ROW_KERNEL_TILE, w.queries.length - w.row);
    if (a->d_q_sums) {
        rapt_bytes16 *sums = (rapt_bytes16 *)d_q_sums_at(a, &w, w.head, w.row);
        rapt_bytes16 zero = {{0}};
        int count = rapt_ceil_div(rows, 16) * a->d_q_blocks * 64;
        for (int i = rapt_thread(); i < count; i += RAPT_ROW_KERNEL_THREADS) sums[i] = zero;
    }
    for (int first = 0; first < rows; first += ROWS_AT_ONCE) {
        int row = first + rapt_thread() / ROW_LANES;
        int token = w.queries.start + w.row + row;
        float dot = rapt_lanes_sum(row < rows ? partial_dot(p, &w, token) : 0.0f, ROW_LANES);
        if (row >= rows || rapt_thread() % ROW_LANES) continue;
        rapt_row_stats stats = rapt_saved_row(p, w.batch, token, w.head);
        rapt_row_terms terms = {-RAPT_LOG2E * (stats.reference + stats.log_sum),
                                rapt_row_delta(p, w.batch, token, w.head, dot), stats.reference,
                                stats.log_sum};
        *terms_at(a, w.batch, w.head, token) = terms;
    }
}

RAPT_KERNEL(prepare, rapt_portable_arguments, RAPT_ROW_KERNEL_THREADS, OCCUPANCY)
