/* Keeps fp8's sums of weighted values accurate, in the buffer that later stages the output. */
#ifndef RAPT_HOPPER_FORWARD_CARRY_H
#define RAPT_HOPPER_FORWARD_CARRY_H

#include "gpu/families/hopper/device/forward_common.h"

/* fp8 products keep only about 14 bits of a sum, so small terms vanish beside a large total. Every
 * CARRY_STEPS steps its top bits move to shared memory, and only the rest stays. */
typedef struct carried_sum {
    bool exists;
    float factor[2]; /* by which the carried part lags behind the rescaling */
} carried_sum;

/* Adds the carried part to `out` and, unless this is the tile's `last` use of it, carries again.
 * Of the thread's two rows, one that `stays` is left as it is. A word holds two sums: the first as
 * its low half, and the second as the whole word. */
RAPT_INLINE void carry_rows(float (&out)[OUTPUTS], carried_sum *carried, bool last,
                            const bool stays[2]) {
    bool exists = carried->exists;
    if (!exists && last) return;
    int thread = rapt_thread_anew();
    rapt_bytes16 *quads = (rapt_bytes16 *)rapt_shared(staging_of(thread >> 5)) + (thread & 31);
    if (!exists) reclaim_staging();
    RAPT_UNROLL
    for (int quad = 0; quad < OUTPUTS / 8; quad++) {
        rapt_bytes16 words = {{0, 0, 0, 0}};
        if (exists) words = quads[quad * RAPT_LANES];
        RAPT_UNROLL
        for (int n = 0; n < 4; n++) {
            if (stays[n & 1]) continue;
            float *x = out + 8 * quad + 2 * n;
            x[0] += rapt_bits_float(words.word[n] << 16) * carried->factor[n & 1];
            x[1] += rapt_bits_float(words.word[n]) * carried->factor[n & 1];
            if (last) continue;
            words.word[n] = rapt_permute(rapt_float_bits(x[0]), rapt_float_bits(x[1]), 0x7632);
            x[0] -= rapt_bits_float(words.word[n] << 16);
            x[1] -= rapt_bits_float(words.word[n]);
        }
        if (!last) quads[quad * RAPT_LANES] = words;
        /* Else all the loads come first, and registers run out. */
        if (!last && quad % 2) rapt_pin(out + 8 * quad - 8, 16);
    }
    carried->exists = !last;
    RAPT_EACH (half, 2) {
        if (!exists || !stays[half]) carried->factor[half] = 1.0f;
    }
}

RAPT_INLINE void carry_sum(float (&out)[OUTPUTS], carried_sum *carried, bool last) {
    const bool neither[2] = {false, false};
    carry_rows(out, carried, last, neither);
}

#endif
