/* Which rows a block works on, and where their entries of the workspace lie. */
#ifndef RAPT_PORTABLE_WORK_H
#define RAPT_PORTABLE_WORK_H

#include "gpu/families/portable/device/shape.h"
#include "gpu/prim/fragment.h"
#include "rules/band.h"
#include "rules/dropout.h"
#include "rules/softmax.h"

typedef struct work {
    int batch, head;
    int row;  /* the first, within its sequence */
    int part; /* which of the blocks that share these rows */
    rapt_span queries, keys;
    bool idle;
} work;

RAPT_INLINE bool is_packed(const rapt_sequences *s) {
    return !REGULAR && s->offsets;
}

RAPT_INLINE rapt_span uniform_span(rapt_span span) {
    rapt_span same = {rapt_uniform(span.start), rapt_uniform(span.length),
                      rapt_uniform(span.position)};
    return same;
}

RAPT_INLINE void find_spans(const rapt_problem *p, work *w) {
    rapt_span queries = {0, (int)p->len_q, (int)p->queries.position};
    rapt_span keys = {0, (int)p->len_k, (int)p->keys.position};
    w->queries = REGULAR ? queries : uniform_span(rapt_query_span(p, w->batch));
    w->keys = REGULAR ? keys : uniform_span(rapt_key_span(p, w->batch));
}

/* Packed sequence b's tiles are numbered from here, so the grid needs no true maximum length. */
RAPT_INLINE int first_tile(const rapt_sequences *s, int tokens, int b, int tile_rows) {
    return rapt_clamp(s->offsets[b], 0, tokens) / tile_rows + b;
}

/* Within a section of heads the longest tiles of a causal problem go first. */
RAPT_INLINE work find_work_among(const rapt_portable_arguments *a, bool key_rows, uint32_t heads,
                                 int tile_rows, int parts) {
    const rapt_problem *p = &a->problem;
    const rapt_sequences *side = key_rows ? &p->keys : &p->queries;
    int tokens = (int)(key_rows ? p->len_k : p->len_q);
    uint32_t units = is_packed(side) ? heads : heads * (uint32_t)p->batch;

    uint32_t index = (uint32_t)rapt_block() / parts;
    uint32_t first_unit = index / (a->section * a->tiles) * a->section;
    uint32_t width = (uint32_t)rapt_min(a->section, (int)(units - first_unit));
    index -= first_unit * a->tiles;
    uint32_t unit = first_unit + index % width;
    int tile = key_rows ? (int)(index / width) : a->tiles - 1 - (int)(index / width);

    work w;
    w.part = (int)((uint32_t)rapt_block() % parts);
    w.head = (int)(unit % heads);
    w.batch = (int)(unit / heads);
    if (is_packed(side)) {
        /* The search can pass over a sequence with bad offsets, which must still be reported. */
        if (p->faults && tile < p->batch) rapt_sequence(p, side, tokens, tile);
        for (int high = (int)p->batch - 1; w.batch < high;) {
            int middle = (w.batch + high + 1) / 2;
            if (first_tile(side, tokens, middle, tile_rows) <= tile) {
                w.batch = middle;
            } else {
                high = middle - 1;
            }
        }
        tile -= first_tile(side, tokens, w.batch, tile_rows);
    }
    find_spans(p, &w);
    w.idle = tile < 0 || tile >= rapt_ceil_div((key_rows ? w.keys : w.queries).length, tile_rows);
    w.row = rapt_uniform(w.idle ? 0 : tile * tile_rows);
    w.batch = rapt_uniform(w.batch);
    w.head = rapt_uniform(w.head);
    return w;
}

RAPT_INLINE work find_work(const rapt_portable_arguments *a, bool key_rows, int tile_rows,
                           int parts) {
    uint32_t heads = (uint32_t)(key_rows ? a->problem.heads_kv : a->problem.heads_q);
    return find_work_among(a, key_rows, heads, tile_rows, parts);
}

RAPT_INLINE int64_t query_unit(const rapt_problem *p, int batch, int head) {
    return (is_packed(&p->queries) ? 0 : batch) * p->heads_q + head;
}

RAPT_INLINE rapt_row_terms *terms_at(const rapt_portable_arguments *a, int batch, int head,
                                     int token) {
    return a->terms + query_unit(&a->problem, batch, head) * a->problem.len_q + token;
}

/* The sums of dQ for the 16 rows of a sequence from `row`, a multiple of 16. */
RAPT_INLINE float *d_q_sums_at(const rapt_portable_arguments *a, const work *w, int head, int row) {
    int group = (is_packed(&a->problem.queries) ? w->queries.start / 16 + w->batch : 0) + row / 16;
    return a->d_q_sums +
           (query_unit(&a->problem, w->batch, head) * a->d_q_groups + group) * a->d_q_blocks * 256;
}

/* What finishes each of a head's output rows. */
typedef struct head_terms {
    float sink, gain;
} head_terms;

RAPT_INLINE head_terms head_terms_of(const rapt_problem *p, const work *w) {
    head_terms head = {-RAPT_INFINITY, rapt_dropout_gain(p)};
    if (REGULAR) return head;
    head.sink = rapt_head_value(&p->sinks, w->batch, w->head, -RAPT_INFINITY);
    head.gain *= rapt_head_value(&p->v_descale, w->batch, w->head / rapt_group_size(p), 1.0f);
    return head;
}

RAPT_INLINE rapt_row_result finish_output(head_terms head, float reference, float sum) {
    rapt_row_result result = rapt_finish_row(reference, sum, head.sink);
    result.gain *= head.gain;
    return result;
}

#endif
