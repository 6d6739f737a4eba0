/* The decode kernel for every architecture: each warp multiplies by itself. See attend.h.
 *
 * An fp8 tile is loaded as if it held half as many 16-bit numbers, and each fragment widens into
 * two. For keys these take alternate pairs of columns, and the queries are stored in that order.
 * For values they take the even and the odd columns. */
#define GROUPED 0
#include "gpu/families/decode/device/shape.h"

/* A single chain of products would wait on each one. */
#define CHAINS (OWN_KEYS == 1 ? 2 : 1)

RAPT_INLINE int tile_offset(rapt_tile tile, int rows, int row, int column, int near_row,
                            int near_column) {
    (void)rows;
    return rapt_tile_near(tile, row, column, near_row, near_column);
}

RAPT_INLINE void publish_tiles(void) {}

RAPT_INLINE rapt_operand widened(rapt_operand stored, int half, bool values) {
    RAPT_EACH (w, FP8_CACHE ? RAPT_OPERAND_WORDS : 0) {
        uint32_t bytes = values ? rapt_unzip_bytes(stored.word[w]) : stored.word[w];
        stored.word[w] = rapt_widen_fp8(MATH_TYPE, KV_TYPE, bytes >> 16 * half);
    }
    return stored;
}

RAPT_INLINE void multiply_keys(rapt_tile queries, rapt_tile keys, rapt_sum *products) {
    rapt_sum chains[CHAINS][OWN_KEYS];
    RAPT_EACH (i, CHAINS * OWN_KEYS) chains[i / OWN_KEYS][i % OWN_KEYS] = rapt_zero_sum();
    rapt_operand stored[OWN_KEYS];
    RAPT_EACH (k, queries.width / 16) {
        rapt_operand a = rapt_load_a(queries, warp_row(), 16 * k);
        RAPT_EACH (f, OWN_KEYS) {
            if (k % PACKING == 0) stored[f] = rapt_load_b(keys, own_key(f), 16 * k / PACKING);
            rapt_operand b = widened(stored[f], k % PACKING, false);
            rapt_multiply(MATH_TYPE, &chains[k % CHAINS][f], &a, &b);
        }
    }
    RAPT_EACH (f, OWN_KEYS) products[f] = chains[0][f];
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            if (CHAINS > 1) products[0].at[r][c] += chains[CHAINS - 1][0].at[r][c];
        }
    }
}

RAPT_INLINE void add_values(const rapt_operand *weights, rapt_tile values, rapt_sum *out) {
    RAPT_EACH (i, KEY_FRAGMENTS * OWN_VALUES / PACKING) {
        int k = i * PACKING / OWN_VALUES;
        int f = i * PACKING % OWN_VALUES;
        if (OWN_VALUES * SIDE_WARPS * 16 > DIM_V && own_value(f) >= DIM_V) continue;
        rapt_operand stored = rapt_load_b_across(values, own_value(f) / PACKING, 16 * k);
        RAPT_EACH (odd, PACKING) {
            rapt_operand b = widened(stored, odd, true);
            rapt_multiply(MATH_TYPE, &out[f + odd], &weights[k], &b);
        }
    }
}

#include "gpu/families/decode/device/attend.h"

RAPT_KERNEL(attend, rapt_decode_arguments, THREADS, BLOCKS)
