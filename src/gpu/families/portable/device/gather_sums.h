/* The order of the dims in the sums that blocks add up by atomics. */
#ifndef RAPT_PORTABLE_GATHER_SUMS_H
#define RAPT_PORTABLE_GATHER_SUMS_H

#include "gpu/prim/fragment.h"

/* Within a block of 16. The wide atomic needs each four of a lane's dims side by side. */
RAPT_INLINE int summed_at(int dim) {
#ifdef RAPT_HAS_WIDE_ATOMICS
    if (RAPT_COLUMN_RUN == 2) return (dim & 6) << 1 | (dim & 8) >> 2 | (dim & 1);
#endif
    return dim;
}

/* Adds a lane's part of one row of a block. */
RAPT_INLINE void add_to_sums(float *block, const float *values) {
#ifdef RAPT_HAS_WIDE_ATOMICS
    RAPT_EACH (run, RAPT_LANE_COLUMNS / 4)
        rapt_atomic_add4(block + summed_at(rapt_column(4 * run)), values + 4 * run);
#else
    RAPT_EACH (c, RAPT_LANE_COLUMNS) rapt_atomic_add(block + rapt_column(c), values[c]);
#endif
}

#endif
