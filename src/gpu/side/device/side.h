/* Steps that the side passes share: finding a token's sequence, and summing over a block. */
#ifndef RAPT_KERNELS_COMMON_SIDE_H
#define RAPT_KERNELS_COMMON_SIDE_H

#include "gpu/side/device/arguments.h"
#include "gpu/side/device/piece.h"
#include "rules/sequence.h"

/* The only sequence that can hold a token, or -1 if there are none. */
RAPT_INLINE int rapt_sequence_near(const rapt_problem *p, const rapt_sequences *s, int entry,
                                   int token) {
    if (!s->offsets) return entry;
    int low = 0;
    int high = (int)p->batch - 1;
    while (low < high) {
        int middle = low + (high - low + 1) / 2;
        if (s->offsets[middle] <= token) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return high;
}

RAPT_INLINE bool rapt_span_has(rapt_span span, int token) {
    return token >= span.start && token < span.start + span.length;
}

/* The sum over a block, in a fixed order. */
RAPT_INLINE float rapt_block_sum(float value) {
    float *sums = (float *)rapt_shared(0);
    value = rapt_lanes_sum(value, RAPT_LANES);
    rapt_barrier();
    if (rapt_lane() == 0) sums[rapt_warp()] = value;
    rapt_barrier();
    float total = 0.0f;
    for (int warp = 0; warp < RAPT_SIDE_THREADS / RAPT_LANES; warp++) total += sums[warp];
    return total;
}

#endif
