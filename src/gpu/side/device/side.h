/* Steps that the side passes share: testing a token's span, and summing over a block. */
#ifndef RAPT_KERNELS_COMMON_SIDE_H
#define RAPT_KERNELS_COMMON_SIDE_H

#include "gpu/side/device/arguments.h"
#include "gpu/side/device/piece.h"
#include "rules/sequence.h"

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
