/* What warp_products.h describes, by wgmma. It takes a whole tile of keys at once, and reads a
 * quarter as much of shared memory. */
#ifndef RAPT_BRIEF_GROUP_PRODUCTS_H
#define RAPT_BRIEF_GROUP_PRODUCTS_H

#include "gpu/families/brief/device/tiles.h"
#include "gpu/prim/group_fragment.h"

#define AT_ONCE KEY_BLOCKS

#define store_block rapt_store_sum_whole
#define await_products rapt_group_await_dots<KEY_BLOCKS>
#define publish rapt_publish_shared

RAPT_INLINE void multiply_rows(rapt_sum *sums, const rapt_operand *held, rapt_tile with,
                               int first) {
    RAPT_ASSUME(WARPS % 4 == 0 && (DIM == 32 || DIM == 64), "warps are in groups, on whole panels");
    (void)first;
    rapt_group_start_dots<TYPE, KEY_BLOCKS>(sums, held, with);
}

RAPT_INLINE void add_rows(rapt_sum *sums, rapt_operand *weights, rapt_tile of, int first) {
    (void)first;
    rapt_group_add_rows<TYPE, DIM_BLOCKS>(sums, weights, KEY_BLOCKS, of);
}

RAPT_INLINE void add_queries(rapt_sum *sums, rapt_tile weights, int block, rapt_tile of) {
    RAPT_ASSUME(!BACKWARD || KEY_BLOCKS == 4, "a group's warps have one patch each of dK or of dV");
    (void)block;
    rapt_group_add_across<TYPE, DIM_BLOCKS>(sums, weights, WARPS, of);
}

#endif
