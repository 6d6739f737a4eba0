/* Deals the work out along a line of jobs (side/device/line.h). */
#ifndef RAPT_KERNELS_DECODE_SCHEDULE_H
#define RAPT_KERNELS_DECODE_SCHEDULE_H

#include "gpu/families/decode/device/shape.h"
#include "gpu/side/device/line.h"
#include "gpu/side/device/rows.h"

typedef struct sequence {
    rapt_span queries, keys;
    int row_tiles, jobs;
    int job_cost;
} sequence;

/* A block's next piece of work. The unit has no rows if the block has none in this job. */
typedef struct segment {
    rapt_part record;
    rapt_band band;
    int first_key; /* of the sequence, on k's token axis */
    rapt_interval columns;
} segment;

RAPT_INLINE bool is_left(const rapt_decode_arguments *a, rapt_span queries) {
    return a->left_lengths && queries.length > RAPT_DECODE_MOST_TOKENS;
}

/* The rule for spans loads one index after another, in a thousand instructions. A short call waits
 * for its code to be fetched, so they are kept out of its way. */
RAPT_OUT_OF_LINE rapt_decode_spans spans_by_rule(const rapt_problem *p, int b) {
    rapt_decode_spans spans = {rapt_query_span(p, b), rapt_key_span(p, b)};
    return spans;
}

/* In an engine's call, indices that are in range need none of that rule. */
RAPT_INLINE rapt_decode_spans read_spans(const rapt_decode_arguments *a, int b) {
    const rapt_problem *p = &a->problem;
    const int32_t *offsets = p->queries.offsets;
    if (__builtin_expect(a->plain_spans, 1)) {
        uint32_t keys = p->keys.lengths[b];
        uint32_t begin = offsets ? offsets[b] : 0, end = offsets ? offsets[b + 1] : p->len_q;
        rapt_decode_spans spans = {{(int)begin, (int)(end - begin), (int)p->queries.position},
                                   {0, (int)keys, (int)p->keys.position}};
        bool in_range = (begin <= end) & (end <= (uint32_t)p->len_q) & (keys <= (uint32_t)p->len_k);
        if (__builtin_expect(in_range, 1)) return spans;
    }
    return spans_by_rule(p, b);
}

RAPT_INLINE rapt_decode_spans *kept_spans(int b) {
    return (rapt_decode_spans *)rapt_shared(shared_map().spans) + b;
}

RAPT_INLINE bool spans_differ(rapt_span x, rapt_span y) {
    return (x.start != y.start) | (x.length != y.length) | (x.position != y.position);
}

/* Copies this thread's sequence into shared memory. If it `compares`, says whether that changed. */
RAPT_INLINE bool keep_spans(const rapt_decode_arguments *a, bool compares) {
    if (rapt_thread() >= a->problem.batch) return false;
    rapt_decode_spans *kept = kept_spans(rapt_thread());
    rapt_decode_spans now = read_spans(a, rapt_thread());
    if (compares && !spans_differ(kept->queries, now.queries) &&
        !spans_differ(kept->keys, now.keys))
        return false;
    *kept = now;
    return true;
}

RAPT_INLINE sequence sequence_of(const rapt_decode_arguments *a, int b, bool ragged) {
    const rapt_problem *p = &a->problem;
    sequence s = {{0, (int)p->len_q, (int)p->queries.position},
                  {0, (int)p->len_k, (int)p->keys.position},
                  0,
                  0,
                  a->splits};
    if (ragged) {
        rapt_decode_spans spans = a->guesses ? *kept_spans(b) : read_spans(a, b);
        s.queries = spans.queries;
        s.keys = spans.keys;
    }
    if (!is_left(a, s.queries))
        s.row_tiles = rapt_ceil_div(s.queries.length * a->group.value, TILE_ROWS);
    s.jobs = rapt_quotient(s.row_tiles * (int)p->heads_kv + a->team_size.value - 1, a->team_size);
    if (!a->splits) {
        rapt_band band = rapt_band_of(p, s.queries, s.keys);
        rapt_interval seen = rapt_band_any(&band, 0, band.rows);
        s.job_cost = RAPT_DECODE_UNIT_KEYS + rapt_max(seen.end - seen.begin, 0);
    }
    return s;
}

RAPT_INLINE int64_t cost_of(sequence s) {
    return (int64_t)s.jobs * s.job_cost;
}

/* This team's stretch of a line, with `into` counted from the line's start. If the jobs are
 * `even`, it takes whole ones. */
RAPT_INLINE cursor stretch_of(const rapt_decode_arguments *a, int64_t total, bool even) {
    int64_t share = even ? wide_quotient(total + a->even_jobs - 1, a->even_jobs) *
                               rapt_ceil_div(a->even_jobs, a->teams)
                         : wide_quotient(total + a->teams - 1, a->teams);
    if (!a->splits && share < RAPT_DECODE_LEAST_SHARE) share = RAPT_DECODE_LEAST_SHARE;
    int64_t begin = share * rapt_quotient(rapt_block(), a->team_size);
    cursor c = {0, begin, total - begin < share ? total - begin : share, share};
    return c;
}

/* Whether any of the block's threads votes. A barrier must come before the next call. */
RAPT_INLINE bool block_any(bool vote) {
    int *votes = (int *)rapt_shared(shared_map().votes);
    vote = rapt_any(vote);
    if (rapt_lane() == 0) votes[rapt_warp()] = vote;
    rapt_barrier();
    for (int warp = 0; warp < THREADS / RAPT_LANES; warp++) vote |= votes[warp] != 0;
    return vote;
}

RAPT_INLINE int64_t own_cost(const rapt_decode_arguments *a) {
    rapt_interval own = own_sequences(&a->problem, THREADS);
    int64_t cost = 0;
    RAPT_NO_UNROLL
    for (int b = own.begin; b < own.end; b++) {
        sequence s = sequence_of(a, b, true);
        cost += cost_of(s);
        if (a->left_lengths && rapt_block() == 0)
            a->left_lengths[b] = is_left(a, s.queries) ? s.queries.length : 0;
    }
    return cost;
}

RAPT_INLINE cursor ragged_start(const rapt_decode_arguments *a) {
    int64_t cost = own_cost(a);
    rapt_interval own = own_sequences(&a->problem, THREADS);
    int first = own.begin;
    int64_t total;
    int64_t before = sum_before(cost, THREADS, &total);
    bool even = a->even_jobs && !block_any(cost * a->problem.batch != total * (own.end - first));
    return locate(stretch_of(a, total, even), first, before, cost);
}

/* It reads no memory. */
RAPT_INLINE cursor uniform_start(const rapt_decode_arguments *a) {
    int64_t each = cost_of(sequence_of(a, 0, false));
    cursor c = stretch_of(a, each * a->problem.batch, false);
    c.b = (int)wide_quotient(c.into, each);
    c.into -= c.b * each;
    return c;
}

/* The columns of `seen` that lie from `from` to `to` along a job. */
RAPT_INLINE rapt_interval part_of(const rapt_decode_arguments *a, rapt_interval seen, int from,
                                  int to) {
    int count = rapt_max(seen.end - seen.begin, 0);
    int step = a->splits ? rapt_ceil_div(count, a->splits) : 1;
    int lead = a->splits ? 0 : RAPT_DECODE_UNIT_KEYS;
    rapt_interval part = {seen.begin + rapt_clamp((from - lead) * step, 0, count),
                          seen.begin + rapt_clamp((to - lead) * step, 0, count)};
    return part;
}

/* Moves the cursor over one job, or past a sequence that has no more. */
RAPT_INLINE segment next_segment(const rapt_decode_arguments *a, cursor *c) {
    const rapt_problem *p = &a->problem;
    sequence s = sequence_of(a, c->b, a->ragged);
    segment next = {{{c->b, 0, s.queries.start, 0, 0}, 0, 0},
                    rapt_band_of(p, s.queries, s.keys),
                    s.keys.start,
                    {0, 0}};
    if (c->into < cost_of(s)) {
        job_stretch taken = take_job(c, s.job_cost, &next.record);
        int index = taken.job * a->team_size.value + rapt_remainder(rapt_block(), a->team_size);
        rapt_unit *unit = &next.record.unit;
        unit->kv_head = s.row_tiles == 1 ? index : index / s.row_tiles;
        unit->first_row = (index - unit->kv_head * s.row_tiles) * TILE_ROWS;
        int rows = rapt_min(s.queries.length * a->group.value - unit->first_row, TILE_ROWS);
        if (unit->kv_head < p->heads_kv) unit->rows = rows;
        int first = rapt_quotient(unit->first_row, a->group);
        int tokens = rapt_quotient(unit->first_row + rows - 1, a->group) + 1 - first;
        next.columns = part_of(a, rapt_band_any(&next.band, first, tokens), taken.from, taken.to);
    }
    pass_if_done(c, cost_of(s));
    return next;
}

#endif
