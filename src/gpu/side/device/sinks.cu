/* The gradient of the sinks, summed in an order that depends only on the shapes. */
#include "gpu/side/device/side.h"
#include "rules/softmax.h"

/* A row's gradient is linear in its delta, so each piece of dO.O is weighed by itself. */
RAPT_INLINE float sum_rows(const rapt_problem *p, int b, int head, int part, int parts) {
    rapt_span queries = rapt_query_span(p, b);
    float sink = rapt_head_value(&p->sinks, b, head, -RAPT_INFINITY);
    int dim = (int)p->dim_v;
    int pieces = rapt_ceil_div(dim, RAPT_PIECE);
    int rows_at_once = RAPT_SIDE_THREADS / pieces;
    int first = rapt_thread() % pieces * RAPT_PIECE;
    int row = rapt_thread() / pieces;
    if (row >= rows_at_once) return 0.0f;

    float sum = 0.0f;
    for (row += part * rows_at_once; row < queries.length; row += parts * rows_at_once) {
        int token = queries.start + row;
        rapt_piece out = rapt_load_piece(rapt_piece_at(
            &p->out, p->out.type, rapt_row_offset(&p->out, b, token, head), first, dim));
        rapt_piece d_out = rapt_load_piece(rapt_piece_at(
            &p->d_out, p->d_out.type, rapt_row_offset(&p->d_out, b, token, head), first, dim));
        float delta = 0.0f;
        RAPT_EACH (i, RAPT_PIECE) delta += out.at[i] * d_out.at[i];
        if (first == 0) delta = rapt_row_delta(p, b, token, head, delta);
        sum += rapt_sink_gradient(sink, rapt_saved_row(p, b, token, head), delta);
    }
    return sum;
}

/* One block for each distinct element of d_sinks. */
RAPT_INLINE void finish(const rapt_sink_arguments *a) {
    const rapt_problem *p = &a->problem;
    const rapt_tensor *t = &p->d_sinks;
    int distinct_heads = rapt_distinct(t, RAPT_HEAD_AXIS, p->heads_q);
    int b = rapt_block() / distinct_heads;
    int head = rapt_block() % distinct_heads;
    int heads = t->stride[RAPT_HEAD_AXIS] ? 1 : (int)p->heads_q;
    int64_t count = (t->stride[RAPT_BATCH_AXIS] ? 1 : p->batch) * a->parts;
    float sum = 0.0f;
    for (int h = head; h < head + heads; h++) {
        const float *sums = a->sums + (h * p->batch + b) * a->parts;
        for (int64_t i = rapt_thread(); i < count; i += RAPT_SIDE_THREADS) sum += sums[i];
    }
    sum = rapt_block_sum(sum);
    if (rapt_thread() == 0) rapt_write(t->data, t->type, rapt_row_offset(t, b, 0, head), sum);
}

RAPT_INLINE void sink_gradient(const rapt_sink_arguments *a) {
    if (a->finishing) {
        finish(a);
        return;
    }
    int batch = (int)a->problem.batch;
    int pair = rapt_block() / a->parts;
    float sum = rapt_block_sum(
        sum_rows(&a->problem, pair % batch, pair / batch, rapt_block() % a->parts, a->parts));
    if (rapt_thread() == 0) a->sums[rapt_block()] = sum;
}

RAPT_KERNEL(sink_gradient, rapt_sink_arguments, RAPT_SIDE_THREADS, 1)
