/* Runs before the first piece: four lanes find the delta of one query of one head. */
#include "gpu/families/wide/device/arguments.h"
#include "gpu/persistent/device/out_dot.h"
#include "rules/softmax.h"

RAPT_INLINE void prepare(const wide_prepare_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    if (rapt_block() == 0 && rapt_thread() == 0) *a->next_counter = 0;
    uint32_t row = rapt_block() * WIDE_PREPARE_ROWS + rapt_thread() / 4;
    uint32_t heads = (uint32_t)p->heads_q, tokens = (uint32_t)p->len_q;
    int head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    rapt_span queries = rapt_query_span(p, rapt_min(batch, (int)p->batch - 1));
    rapt_interval own = {queries.start, queries.start + queries.length};
    bool exists = batch < p->batch && rapt_interval_has(own, token);
    float dot = rapt_lanes_sum(exists ? partial_dot(p, batch, token, head) : 0.0f, 4);
    if (!exists || rapt_lane() & 3) return;
    a->deltas[wide_delta_index(p, batch, head, token)] = rapt_row_delta(p, batch, token, head, dot);
}

RAPT_KERNEL(prepare, wide_prepare_arguments, (4 * WIDE_PREPARE_ROWS), 2)
