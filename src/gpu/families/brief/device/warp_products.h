/* The kernels' matrix products, by mma.sync. group_products.h has the same names. */
#ifndef RAPT_BRIEF_WARP_PRODUCTS_H
#define RAPT_BRIEF_WARP_PRODUCTS_H

#include "gpu/families/brief/device/tiles.h"

/* The key blocks that one product takes. */
#define AT_ONCE 1

#define store_block rapt_store_sum

/* Comes before a barrier, for products to see what the thread has written. */
RAPT_INLINE void publish(void) {}

/* Starts the products of the held rows with a tile's rows, from block `first` on. */
RAPT_INLINE void multiply_rows(rapt_sum *sums, const rapt_operand *held, rapt_tile with,
                               int first) {
    *sums = dots(held, with, 16 * first);
}

RAPT_INLINE void await_products(rapt_sum *sums) {
    (void)sums;
}

/* Adds a tile's rows, from block `first` on, with these weights. */
RAPT_INLINE void add_rows(rapt_sum *sums, rapt_operand *weights, rapt_tile of, int first) {
    RAPT_EACH (j, DIM_BLOCKS) {
        rapt_operand b = rapt_load_b_across(of, 16 * j, 16 * first);
        rapt_multiply(TYPE, &sums[j], weights, &b);
    }
}

/* Adds all of a tile of queries, with the weights in one block of a tile's columns. */
RAPT_INLINE void add_queries(rapt_sum *sums, rapt_tile weights, int block, rapt_tile of) {
    RAPT_EACH (i, WARPS) {
        rapt_operand a = rapt_load_a_across(weights, 16 * block, 16 * i);
        add_rows(sums, &a, of, i);
    }
}

#endif
