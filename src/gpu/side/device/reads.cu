/* Looks for a visible score at which a function's read is bad, for RAPT_FAULT_READ. A block takes
 * one head of a sequence, and each thread bounds a square of it. Most squares need no more. */
#include "gpu/side/device/side.h"
#include "rules/function.h"
#include "rules/visible.h"

#define SQUARE 32

RAPT_INLINE void search_head(const rapt_problem *p, int b, int head) {
    const rapt_bindings *bound = rapt_bindings_of(p);
    rapt_span queries = rapt_query_span(p, b), keys = rapt_key_span(p, b);
    rapt_band band = rapt_band_of(p, queries, keys);
    int64_t across = rapt_ceil_div(band.columns, SQUARE);
    for (int64_t i = rapt_thread(); i < across * rapt_ceil_div(band.rows, SQUARE);
         i += RAPT_SIDE_THREADS) {
        int row = (int)(i / across) * SQUARE, column = (int)(i % across) * SQUARE;
        if (!rapt_interval_meets(rapt_band_any(&band, row, SQUARE), column, SQUARE)) continue;
        rapt_interval rows = {row, rapt_min(row + SQUARE, band.rows)};
        rapt_interval columns = {column, rapt_min(column + SQUARE, band.columns)};
        rapt_box box = rapt_box_of(&band, b, head, head, rows, columns);
        if (!rapt_may_be_true(rapt_faults_over(bound, &box))) continue;
        for (rapt_point at = box.first; at.query <= box.last.query; at.query++) {
            for (at.key = box.first.key; at.key <= box.last.key; at.key++) {
                if (!rapt_faults_at(bound, at) || !rapt_is_visible(p, &band, queries, keys, at))
                    continue;
                rapt_report(p, RAPT_FAULT_READ);
                return;
            }
        }
    }
}

RAPT_INLINE void search(const rapt_problem *p) {
    search_head(p, rapt_block() / (int)p->heads_q, rapt_block() % (int)p->heads_q);
}

RAPT_KERNEL(search, rapt_problem, RAPT_SIDE_THREADS, 1)
