/* Rounds the fp64 sums of one captured tensor's gradient into the caller's array. */
#include "gpu/side/device/side.h"

RAPT_INLINE void round_sums(const rapt_captured_arguments *a) {
    int64_t element = (int64_t)rapt_block() * RAPT_SIDE_THREADS + rapt_thread();
    if (element >= a->elements) return;
    rapt_write(a->gradient.data, a->gradient.type,
               rapt_gradient_offset(&a->tensor, &a->gradient, (int)element),
               (float)a->tensor.sums[element]);
}

RAPT_KERNEL(round_sums, rapt_captured_arguments, RAPT_SIDE_THREADS, 1)
