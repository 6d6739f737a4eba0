/* Runs before backward: puts each row's statistics and its delta side by side. What it makes of a
 * token in no sequence is never read. */
#include "gpu/families/lists/device/slices.h"

RAPT_INLINE void prepare(const lists_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    int row = rapt_min((int)launch_row(), a->head_lists.value * (int)p->heads_q - 1);
    list_place at = place_of(a, rapt_quotient(row, a->group));
    int head = at.kv_head * a->group.value + rapt_remainder(row, a->group);
    int64_t out = rapt_row_offset(&p->out, at.entry, at.token, head);
    int64_t d_out = rapt_row_offset(&p->d_out, at.entry, at.token, head);
    int lane = rapt_lane() % LISTS_ROW_LANES, dim = (int)p->dim_v;
    rapt_row_stats stats = rapt_saved_row(p, at.entry, at.token, head);
    float dot = 0.0f;
    for (int first = lane * RAPT_PIECE; first < dim; first += LISTS_SLICE) {
        rapt_piece x = rapt_load_piece(rapt_piece_at(&p->out, p->out.type, out, first, dim));
        rapt_piece y = rapt_load_piece(rapt_piece_at(&p->d_out, TYPE, d_out, first, dim));
        RAPT_EACH (i, RAPT_PIECE) dot = rapt_fma(x.at[i], y.at[i], dot);
    }
    float delta = rapt_row_delta(p, at.entry, at.token, head, rapt_lanes_sum(dot, LISTS_ROW_LANES));
    if (lane == 0 && row == launch_row())
        a->rows[row] = lists_row{stats.reference, stats.log_sum, delta};
}

RAPT_KERNEL(prepare, lists_arguments, LISTS_THREADS, 8)
