/* A unit's packed rows (parts.h): which query each one is, and how it is finished. */
#ifndef RAPT_SIDE_ROWS_H
#define RAPT_SIDE_ROWS_H

#include "gpu/prim/device.h"
#include "gpu/side/device/parts.h"
#include "rules/softmax.h"

typedef struct query {
    int index; /* in its sequence */
    int token, head;
} query;

RAPT_INLINE query query_of(rapt_divisor group, const rapt_unit *unit, int row) {
    int packed = unit->first_row + row;
    int index = rapt_quotient(packed, group);
    query q = {index, unit->first_token + index, packed + (unit->kv_head - index) * group.value};
    return q;
}

/* Returns what turns the row's sums into its output. One thread `saves` the statistics. */
RAPT_INLINE float finish_query(const rapt_problem *p, const rapt_unit *unit, query q,
                               float reference, float sum, bool saves) {
    float sink = rapt_head_value(&p->sinks, unit->b, q.head, -RAPT_INFINITY);
    float descale = rapt_head_value(&p->v_descale, unit->b, unit->kv_head, 1.0f);
    rapt_row_result row = rapt_finish_row(reference, sum, sink);
    if (saves) rapt_save_row(p, unit->b, q.token, q.head, row.stats);
    if (saves && p->max_logit.type) {
        float *largest = (float *)p->max_logit.data;
        rapt_atomic_max(largest + rapt_row_offset(&p->max_logit, unit->b, 0, q.head), reference);
    }
    return row.gain * descale;
}

#endif
