/* The jobs of all sequences lie end to end on a line, each as long as its cost, and every team
 * takes an equal stretch. A job is one unit for each block of a team (parts.h).
 *
 * Each block works the line out for itself, so no launch comes first and no counter needs clearing.
 */
#ifndef RAPT_SIDE_LINE_H
#define RAPT_SIDE_LINE_H

#include "gpu/prim/device.h"
#include "gpu/side/device/parts.h"
#include "rules/band.h"

/* A team's place: `into` along sequence b's jobs, with `left` of its `share` still to do. */
typedef struct cursor {
    int b;
    int64_t into, left, share;
} cursor;

/* Neither is negative. The compiler's own wide division is a call, and any call serialises Hopper's
 * matrix products. */
RAPT_INLINE int64_t wide_quotient(int64_t dividend, int64_t divisor) {
    if (__builtin_expect(!((dividend | divisor) >> 32), 1))
        return (uint32_t)dividend / (uint32_t)divisor;
    int64_t quotient = 0;
    RAPT_NO_UNROLL
    for (int bit = 62; bit >= 0; bit--) {
        bool fits = dividend >> bit >= divisor;
        if (fits) dividend -= divisor << bit;
        quotient = 2 * quotient + fits;
    }
    return quotient;
}

/* The run of sequences whose costs this thread adds up. */
RAPT_INLINE rapt_interval own_sequences(const rapt_problem *p, int threads) {
    int batch = (int)p->batch, run = rapt_ceil_div(batch, threads);
    int first = rapt_min(rapt_thread() * run, batch);
    rapt_interval own = {first, rapt_min(first + run, batch)};
    return own;
}

/* The sum of `value` over the block's earlier threads. It uses shared memory from byte 16 on. */
RAPT_INLINE int64_t sum_before(int64_t value, int threads, int64_t *total) {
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
    for (int warp = 0; warp < threads / RAPT_LANES; warp++) {
        if (warp < rapt_warp()) before += warp_sums[warp];
        *total += warp_sums[warp];
    }
    return before;
}

/* Takes a stretch that is counted from the line's start. The thread whose run holds that start says
 * where it is: the run begins with sequence `first`, at `before` on the line. */
RAPT_INLINE cursor locate(cursor c, int first, int64_t before, int64_t cost) {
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

typedef struct job_stretch {
    int job, from, to;
} job_stretch;

/* Moves the cursor over as much of a job as is the team's, and numbers that part. */
RAPT_INLINE job_stretch take_job(cursor *c, int job_cost, rapt_part *part) {
    int job = (int)wide_quotient(c->into, job_cost);
    int from = (int)(c->into - (int64_t)job * job_cost);
    int to = c->left < job_cost - from ? from + (int)c->left : job_cost;
    int share = c->share < job_cost ? (int)c->share : job_cost;
    part->part = rapt_ceil_div(from, share);
    part->parts = part->part + 1 + rapt_ceil_div(job_cost - to, share);
    c->into += to - from;
    c->left -= to - from;
    job_stretch taken = {job, from, to};
    return taken;
}

RAPT_INLINE void pass_if_done(cursor *c, int64_t sequence_cost) {
    if (c->into < sequence_cost) return;
    c->into -= sequence_cost;
    c->b++;
}

#endif
