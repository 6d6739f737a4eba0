/* Hopper's warpgroup products on fragment.h's sums, operands and tiles. Four warps make one product
 * of 64 rows, and read its other side from shared memory once between them. A call waits for its
 * product, unless it only starts it.
 *
 * A tile is 64 numbers wide, or packed, and starts on 1024 bytes. What was written to it must have
 * been published by rapt_publish_shared and a barrier. */
#ifndef RAPT_PRIM_GROUP_FRAGMENT_H
#define RAPT_PRIM_GROUP_FRAGMENT_H

#include "gpu/prim/fragment.h"
#include "gpu/prim/hopper.h"

#ifndef RAPT_EMULATED
#include "gpu/prim/wgmma_generated.h"
#endif

/* From (row, column) on. A row is one swizzled panel, so only the stride of eight rows counts. */
RAPT_INLINE uint64_t rapt_tile_descriptor(rapt_tile tile, int row, int column) {
    uint32_t start = (rapt_shared_address(0) & 0x3ffff) + tile.base;
    uint64_t swizzle = tile.width == 64 ? 1 : 2;
    return swizzle << 62 | (uint64_t)tile.width << 32 |
           ((start >> 4) + ((uint32_t)(row * tile.width + column) >> 3) + (1 << 16));
}

template <int COUNT> RAPT_INLINE void rapt_group_begin(float (&flat)[COUNT], rapt_sum *sums) {
    RAPT_EACH (i, COUNT) flat[i] = *rapt_register(&sums[i / 8], i % 8);
    rapt_pin(flat, COUNT);
    rapt_products_begin();
}

template <int COUNT> RAPT_INLINE void rapt_group_end(float (&flat)[COUNT], rapt_sum *sums) {
    rapt_products_commit();
    rapt_products_wait(0);
    rapt_pin(flat, COUNT);
    RAPT_EACH (i, COUNT) *rapt_register(&sums[i / 8], i % 8) = flat[i];
}

/* Starts to set BLOCKS sums to the products of `a`, which is as wide as the tile, with the tile's
 * rows. Neither they nor `a` may be touched until rapt_group_await_dots. */
template <int ELEMENT, int BLOCKS>
RAPT_INLINE void rapt_group_start_dots(rapt_sum *sums, const rapt_operand *a, rapt_tile b) {
    float(&flat)[8 * BLOCKS] = *(float(*)[8 * BLOCKS]) sums;
    /* They are never read. Left undefined, they can make the assembler serialise the products. */
    RAPT_EACH (i, 8 * BLOCKS) flat[i] = 0.0f;
    rapt_products_begin();
    RAPT_EACH (k, b.width / 16)
        rapt_wgmma<ELEMENT, 0, 0>(flat, a[k].word, rapt_tile_descriptor(b, 0, 16 * k), k > 0);
    rapt_products_commit();
}

template <int BLOCKS> RAPT_INLINE void rapt_group_await_dots(rapt_sum *sums) {
    float *flat = (float *)sums;
    rapt_products_wait(0);
    rapt_pin(flat, 8 * BLOCKS);
    RAPT_EACH (i, BLOCKS) {
        rapt_sum block;
        RAPT_EACH (e, 8) *rapt_register(&block, e) = flat[8 * i + e];
        sums[i] = block;
    }
}

/* Adds the tile's first 16 x `depth` rows, which are BLOCKS wide, with the weights `a`. */
template <int ELEMENT, int BLOCKS>
RAPT_INLINE void rapt_group_add_rows(rapt_sum *sums, rapt_operand *a, int depth, rapt_tile b) {
    float flat[8 * BLOCKS];
    RAPT_EACH (k, depth) rapt_pin_words(a[k].word, RAPT_OPERAND_WORDS);
    rapt_group_begin(flat, sums);
    RAPT_EACH (k, depth)
        rapt_wgmma<ELEMENT, 0, 1>(flat, a[k].word, rapt_tile_descriptor(b, 16 * k, 0), true);
    rapt_group_end(flat, sums);
}

/* The same, with the weights in the 64 columns of the tile `a`. */
template <int ELEMENT, int BLOCKS>
RAPT_INLINE void rapt_group_add_across(rapt_sum *sums, rapt_tile a, int depth, rapt_tile b) {
    float flat[8 * BLOCKS];
    rapt_group_begin(flat, sums);
    RAPT_EACH (k, depth) {
        rapt_wgmma<ELEMENT, 1, 1>(flat, rapt_tile_descriptor(a, 16 * k, 0),
                                  rapt_tile_descriptor(b, 16 * k, 0), true);
    }
    rapt_group_end(flat, sums);
}

/* rapt_store_sum in one instruction. */
RAPT_INLINE void rapt_store_sum_whole(int type, rapt_tile tile, int row, int column,
                                      const rapt_sum *sum) {
    rapt_operand a = rapt_sum_as_a(type, sum);
    rapt_stmatrix(rapt_tile_near(tile, row, column, rapt_lane() & 15, rapt_lane() >> 1 & 8), a.word,
                  false);
}

#endif
