/* Runs before backward: fills an entry's rows, and zeroes its dQ and the counter of tickets. */
#include "gpu/families/blackwell/device/query_blocks.h"
#include "gpu/prim/hopper.h"
#include "rules/softmax.h"

RAPT_INLINE float share_of_dot(const rapt_problem *p, own_query q) {
    int64_t out_row = rapt_row_offset(&p->out, q.batch, q.token, q.head);
    int64_t d_out_row = rapt_row_offset(&p->d_out, q.batch, q.token, q.head);
    float dot = 0.0f;
    RAPT_UNROLL_BY_4
    for (int dim = q.first_dim; dim < p->dim_v; dim += 8 * QUERY_THREADS) {
        float out[8], d_out[8];
        load_eight(out, p->out.data, OUT_TYPE, out_row + dim);
        load_eight(d_out, p->d_out.data, TYPE, d_out_row + dim);
        RAPT_EACH (n, 8) dot = rapt_fma(out[n], d_out[n], dot);
    }
    return dot;
}

RAPT_INLINE void prepare(const blackwell_side_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    if (rapt_block() == 0 && rapt_thread() == 0) *a->counter = 0;
    own_query q = find_query(a);
    rapt_row_stats stats = {RAPT_INFINITY, 0.0f};
    if (q.exists) stats = rapt_saved_row(p, q.batch, q.token, q.head);
    bool empty = stats.reference == RAPT_INFINITY;
    float dot = rapt_lanes_sum(q.exists ? share_of_dot(p, q) : 0.0f, QUERY_THREADS);
    for (int quad = q.first_dim / 8; a->w.query_sums && 4 * quad < a->w.dim; quad += QUERY_THREADS)
        *(rapt_bytes16 *)blackwell_query_sums(&a->w, q.entry, quad, q.row) = rapt_bytes16{};

    bool huge = __syncthreads_or(!empty && rapt_abs(stats.reference) > RAPT_HUGE_SCORE);
    if (q.first_dim) return;
    float *own = a->w.rows + q.entry * 2 * BLACKWELL_TILE + q.row;
    own[0] = huge ? RAPT_INFINITY : -RAPT_LOG2E * (stats.reference + stats.log_sum);
    own[BLACKWELL_TILE] = empty ? 0.0f : -rapt_row_delta(p, q.batch, q.token, q.head, dot);
}

RAPT_KERNEL(prepare, blackwell_side_arguments, BLACKWELL_SIDE_THREADS, 2)
