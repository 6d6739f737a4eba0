/* Runs before the first piece: a warp finds the delta of one query of one head. */
#include "gpu/families/wide/device/arguments.h"
#include "gpu/side/device/piece.h"
#include "rules/softmax.h"

RAPT_INLINE void prepare(const wide_prepare_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    if (rapt_block() == 0 && rapt_thread() == 0) *a->next_counter = 0;
    uint32_t row = rapt_block() * WIDE_PREPARE_ROWS + rapt_warp();
    uint32_t heads = (uint32_t)p->heads_q, tokens = (uint32_t)p->len_q;
    int head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    if (batch >= p->batch) return;
    rapt_span queries = rapt_query_span(p, batch);
    if (token < queries.start || token >= queries.start + queries.length) return;

    int64_t out_row = rapt_row_offset(&p->out, batch, token, head);
    int64_t d_out_row = rapt_row_offset(&p->d_out, batch, token, head);
    int dim = (int)p->dim_v;
    float dot = 0.0f;
    for (int first = RAPT_PIECE * rapt_lane(); first < dim; first += RAPT_PIECE * RAPT_LANES) {
        rapt_piece out = rapt_load_piece(rapt_piece_at(&p->out, OUT_TYPE, out_row, first, dim));
        rapt_piece d_out = rapt_load_piece(rapt_piece_at(&p->d_out, TYPE, d_out_row, first, dim));
        RAPT_EACH (i, RAPT_PIECE) dot = rapt_fma(out.at[i], d_out.at[i], dot);
    }
    float delta = rapt_row_delta(p, batch, token, head, rapt_lanes_sum(dot, RAPT_LANES));
    if (rapt_lane() == 0) a->deltas[wide_delta_index(p, batch, head, token)] = delta;
}

RAPT_KERNEL(prepare, wide_prepare_arguments, (WIDE_PREPARE_ROWS * RAPT_LANES), 4)
