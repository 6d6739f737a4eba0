/* How forward's variants set up the online softmax (persistent/device/references.h). */
#ifndef RAPT_HOPPER_SOFTMAX_H
#define RAPT_HOPPER_SOFTMAX_H

#include "gpu/families/hopper/device/chunk_fold.h"
#include "gpu/families/hopper/device/forward_common.h"

/* e4m3 reaches 448, and has little range below 1: its weights are raised by 2^LIFT. More
 * lift would leave less slack, and one warp that moves a reference holds up all the others.
 * Over a widened cache the weights are fp16, whatever the queries, and take the lift that fits. */
#define LIFT (FP8 ? 5.0f : WIDENS ? 7.0f : 0.0f)
#define SLACK (MAX_LOGIT ? 0.0f : TYPE == RAPT_E4M3 ? 3.75f : 8.0f)

/* Without carries the tensor cores' sums would lose the tail anyway. */
#define FOLLOWS_TAILS (CARRY_STEPS != 0)

#include "gpu/persistent/device/references.h"

/* What takes the lift off a sum of weights, or of weighted values. */
#define DROP (1.0f / (1 << (int)LIFT))

RAPT_INLINE row_total total_of(const running_rows *rows, int half, float scale) {
    return row_total{rapt_rounded_product(rows->reference[half], scale),
                     rapt_lanes_sum(rows->sum[half], 4) * DROP};
}

#endif
