/* Deals the work out. The jobs of all sequences lie end to end on a line, each as long as its cost,
 * and every team takes an equal stretch. A job is one unit for each block of a team.
 *
 * Each block works the line out for itself, so no launch comes first and no counter needs clearing.
 * */
#ifndef RAPT_KERNELS_DECODE_SCHEDULE_H
#define RAPT_KERNELS_DECODE_SCHEDULE_H

#include "gpu/families/decode/device/rows.h"
#include "gpu/families/decode/device/shape.h"
#include "rules/band.h"

typedef struct sequence {
    rapt_span queries, keys;
    int row_tiles, jobs;
    int job_cost;
} sequence;

/* A team's place: `into` along sequence b's jobs, with `left` of its `share` still to do. */
typedef struct cursor {
    int b;
    int64_t into, left, share;
} cursor;

/* A block's next piece of work. The unit has no rows if the block has none in this job. */
typedef struct segment {
    rapt_decode_record record;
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

/* Neither is negative, which makes the division cheaper. */
RAPT_INLINE int64_t wide_quotient(int64_t dividend, int64_t divisor) {
    return (int64_t)((uint64_t)dividend / (uint64_t)divisor);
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

/* The sum of `value` over the block's earlier threads. */
RAPT_INLINE int64_t sum_before(int64_t value, int64_t *total) {
    int64_t *warp_sums = (int64_t *)rapt_shared(16);
    int64_t before = 0;
    RAPT_UNROLL
    for (int mask = 1; mask < RAPT_LANES; mask *= 2) {
        uint64_t high = rapt_shuffle_xor((uint32_t)(value >> 32), mask);
        int64_t other = (int64_t)(high << 32 | rapt_shuffle_xor((uint32_t)value, mask));
        if (rapt_lane() & mask) before += other;
        value += other;
    }
    if (rapt_lane() == 0) warp_sums[rapt_warp()] = value;
    rapt_barrier();
    *total = 0;
    for (int warp = 0; warp < THREADS / RAPT_LANES; warp++) {
        if (warp < rapt_warp()) before += warp_sums[warp];
        *total += warp_sums[warp];
    }
    return before;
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

/* The run of sequences that this thread adds up. */
RAPT_INLINE rapt_interval own_sequences(const rapt_decode_arguments *a) {
    int batch = (int)a->problem.batch, run = rapt_ceil_div(batch, THREADS);
    int first = rapt_min(rapt_thread() * run, batch);
    rapt_interval own = {first, rapt_min(first + run, batch)};
    return own;
}

RAPT_INLINE int64_t own_cost(const rapt_decode_arguments *a) {
    rapt_interval own = own_sequences(a);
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

/* The thread whose run holds the start says where. */
RAPT_INLINE cursor ragged_start(const rapt_decode_arguments *a) {
    int64_t cost = own_cost(a);
    rapt_interval own = own_sequences(a);
    int first = own.begin;
    int64_t total;
    int64_t before = sum_before(cost, &total);
    bool even = a->even_jobs && !block_any(cost * a->problem.batch != total * (own.end - first));
    cursor c = stretch_of(a, total, even);
    int64_t *found = (int64_t *)rapt_shared(0);
    if (c.into >= before && c.into < before + cost) {
        found[0] = first;
        found[1] = c.into - before;
    }
    rapt_barrier();
    if (c.left > 0) {
        c.b = (int)found[0];
        c.into = found[1];
    }
    rapt_barrier();
    return c;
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
        int job = (int)wide_quotient(c->into, s.job_cost);
        int from = (int)(c->into - (int64_t)job * s.job_cost);
        int to = c->left < s.job_cost - from ? from + (int)c->left : s.job_cost;
        int share = c->share < s.job_cost ? (int)c->share : s.job_cost;
        next.record.part = rapt_ceil_div(from, share);
        next.record.parts = next.record.part + 1 + rapt_ceil_div(s.job_cost - to, share);
        c->into += to - from;
        c->left -= to - from;

        int index = job * a->team_size.value + rapt_remainder(rapt_block(), a->team_size);
        rapt_decode_unit *unit = &next.record.unit;
        unit->kv_head = s.row_tiles == 1 ? index : index / s.row_tiles;
        unit->first_row = (index - unit->kv_head * s.row_tiles) * TILE_ROWS;
        int rows = rapt_min(s.queries.length * a->group.value - unit->first_row, TILE_ROWS);
        if (unit->kv_head < p->heads_kv) unit->rows = rows;
        int first = rapt_quotient(unit->first_row, a->group);
        int tokens = rapt_quotient(unit->first_row + rows - 1, a->group) + 1 - first;
        next.columns = part_of(a, rapt_band_any(&next.band, first, tokens), from, to);
    }
    if (c->into >= cost_of(s)) {
        c->into -= cost_of(s);
        c->b++;
    }
    return next;
}

#endif
