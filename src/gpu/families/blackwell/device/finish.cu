/* Runs after backward: scales an entry's sums, and writes them to d_q. */
#include "gpu/families/blackwell/device/query_blocks.h"

RAPT_INLINE void finish(const blackwell_side_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    own_query q = find_query(a);
    if (!q.exists) return;
    int64_t row = rapt_row_offset(&p->d_q, q.batch, q.token, q.head);
    RAPT_UNROLL_BY_4
    for (int dim = q.first_dim; dim < p->dim_qk; dim += 8 * QUERY_THREADS) {
        float x[8];
        RAPT_EACH (n, 2)
            load_four(x + 4 * n, blackwell_query_sums(&a->w, q.entry, dim / 4 + n, q.row));
        RAPT_EACH (n, 8) x[n] *= p->scale;
        store_eight(p->d_q.data, gradient_type(&p->d_q), row + dim, x);
    }
}

RAPT_KERNEL(finish, blackwell_side_arguments, BLACKWELL_SIDE_THREADS, 2)
