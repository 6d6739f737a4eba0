/* A small kernel for test_model.py: sum += a b', with 64 rows of 128 bytes in each operand. Warp 4
 * fills the tiles, by cp.async with COPIES and else by plain stores, and a warpgroup multiplies.
 * FAULT picks a mistake. */
#include "gpu/prim/hopper_math.h"

enum { NONE, NO_PROXY_FENCE, ONE_LANE_ARRIVES, NO_WAIT, SUM_SET_AFTER_FENCE, BAD_TILING };
enum { ROWS = 64, SUMS = ROWS / 2, TILE_BYTES = ROWS * RAPT_PANEL_BYTES, FULL = 2 * TILE_BYTES };

typedef struct sample_arguments {
    const rapt_bytes16 *operands;
    float *sum;
} sample_arguments;

RAPT_INLINE void fill(const sample_arguments *a) {
    for (int i = rapt_lane(); i < FULL / 16; i += RAPT_LANES) {
        int to = rapt_tile_offset(2 * ROWS, i / 8, i % 8);
        if (COPIES) rapt_copy_async(to, a->operands + i, true);
        if (!COPIES) *(rapt_bytes16 *)rapt_shared(to) = a->operands[i];
    }
    if (FAULT == ONE_LANE_ARRIVES && !rapt_elect()) return;
    if (COPIES) rapt_arrive_after_copies(FULL);
    if (!COPIES && FAULT != NO_PROXY_FENCE) rapt_publish_shared();
    if (!COPIES) rapt_arrive(FULL);
}

RAPT_INLINE float *element(const sample_arguments *a, int i) {
    return a->sum + rapt_thread_row(rapt_sum_half(i)) * ROWS + rapt_thread_column() +
           rapt_sum_column(i);
}

RAPT_INLINE void multiply(const sample_arguments *a) {
    float sum[SUMS];
    if (FAULT != NO_WAIT) rapt_wait(FULL, 0);
    if (COPIES && FAULT != NO_PROXY_FENCE) rapt_publish_shared();
    if (FAULT == SUM_SET_AFTER_FENCE) rapt_products_begin();
    for (int i = 0; i < SUMS; i++) sum[i] = *element(a, i);
    if (FAULT != SUM_SET_AFTER_FENCE) rapt_products_begin();
    for (int step = 0; step < 4; step++) {
        rapt_wgmma<TYPE, 0, 0>(
            sum, rapt_descriptor(rapt_operand_at(0, ROWS), ROWS, step, false),
            rapt_descriptor(rapt_operand_at(TILE_BYTES, ROWS), ROWS, step, false), true);
    }
    rapt_products_commit();
    rapt_products_wait(0);
    for (int i = 0; i < SUMS; i++) *element(a, i) = sum[i];
}

RAPT_INLINE void sample(const sample_arguments *a) {
    RAPT_ASSUME(FAULT != BAD_TILING, "its tiling is good");
    rapt_mbarriers_init(FULL, 1, FAULT == ONE_LANE_ARRIVES ? 1 : RAPT_LANES);
    rapt_barrier();
    if (rapt_warp() == 4) {
        fill(a);
    } else {
        multiply(a);
    }
}

RAPT_KERNEL(sample, sample_arguments, RAPT_GROUP_THREADS + RAPT_LANES, 1)
