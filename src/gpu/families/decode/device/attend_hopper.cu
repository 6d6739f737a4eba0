/* The decode kernel for 64 query rows on Hopper, where a warpgroup's products read each key and
 * value from shared memory once, and not once for each warp. See decode/attend.h. */
#define GROUPED 1
#include "gpu/families/decode/device/shape.h"

/* The fragment layer has a type of the same name. */
#define rapt_operand rapt_group_operand
#include "gpu/prim/hopper_math.h"
#undef rapt_operand

RAPT_INLINE int tile_offset(rapt_tile tile, int rows, int row, int column, int near_row,
                            int near_column) {
    return tile.base + rapt_tile_offset(rows, row, column / 8) +
           rapt_tile_offset(rows, near_row, (uint32_t)near_column / 8);
}

RAPT_INLINE void publish_tiles(void) {
    rapt_publish_shared();
}

/* Register i of a warpgroup's sum, among a warp's fragments. */
RAPT_INLINE float *element(rapt_sum *fragments, int i) {
    return &fragments[i / 8].at[rapt_sum_half(i)][(i >> 1 & 2) | (i & 1)];
}

RAPT_INLINE void finish_products(float *sum, int count, rapt_sum *fragments) {
    rapt_products_wait(0);
    rapt_pin(sum, count);
    RAPT_EACH (i, count) *element(fragments, i) = sum[i];
}

RAPT_INLINE void multiply_keys(rapt_tile queries, rapt_tile keys, rapt_sum *products) {
    rapt_group_operand a = rapt_operand_at(queries.base, TILE_ROWS);
    rapt_group_operand b = rapt_operand_at(keys.base + own_key(0) * RAPT_PANEL_BYTES, TILE_K);
    float sum[8 * OWN_KEYS];
    /* The product overwrites these. Unset, they make ptxas serialise the narrowest heads. */
    if (queries.width <= 64) {
        RAPT_EACH (i, 8 * OWN_KEYS) sum[i] = 0.0f;
        rapt_pin(sum, 8 * OWN_KEYS);
    }
    rapt_products_begin();
    RAPT_EACH (k, queries.width / 16) {
        rapt_wgmma<MATH_TYPE, 0, 0>(sum, rapt_descriptor(a, TILE_ROWS, k, false),
                                    rapt_descriptor(b, TILE_K, k, false), k > 0);
    }
    rapt_products_commit();
    finish_products(sum, 8 * OWN_KEYS, products);
}

RAPT_INLINE void add_values(const rapt_operand *weights, rapt_tile values, rapt_sum *out) {
    uint32_t a[4 * KEY_FRAGMENTS];
    float sum[8 * OWN_VALUES];
    RAPT_EACH (i, 4 * KEY_FRAGMENTS) a[i] = weights[i / 4].word[i % 4];
    RAPT_EACH (i, 8 * OWN_VALUES) sum[i] = *element(out, i);
    rapt_pin_words(a, 4 * KEY_FRAGMENTS);
    rapt_pin(sum, 8 * OWN_VALUES);
    rapt_group_operand b = rapt_operand_at(values.base + own_value(0) * TILE_K * 2, TILE_K);
    rapt_multiply_across<MATH_TYPE>(sum, a, b, KEY_FRAGMENTS, true);
    finish_products(sum, 8 * OWN_VALUES, out);
}

#include "gpu/families/decode/device/attend.h"

RAPT_KERNEL(attend, rapt_decode_arguments, THREADS, BLOCKS)
