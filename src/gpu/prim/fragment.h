/* A warp's 16x16x16 matrix product, sum[row][column] += a[row][k] * b[column][k], the same for
 * mma.sync, MFMA and both kinds of WMMA.
 *
 * A lane holds RAPT_LANE_ROWS by RAPT_LANE_COLUMNS of a sum: at[r][c] is the element at
 * (rapt_row(r), rapt_column(c)). Each layout's header gives:
 *
 *   rapt_load_a(tile, row, k), rapt_load_b(tile, column, k)    from a tile whose rows run along k
 *   rapt_load_a_across, rapt_load_b_across    the same arguments, from a tile whose rows are the k
 *   rapt_sum_as_a(type, &sum)                 rounded; its columns become k
 *   rapt_multiply(type, &sum, &a, &b)         type is RAPT_F16 or RAPT_BF16
 *
 * Rows, columns and k are multiples of 16, and every lane must take part. */
#ifndef RAPT_PRIM_FRAGMENT_H
#define RAPT_PRIM_FRAGMENT_H

#include "gpu/prim/device.h"
#include "gpu/prim/tile.h"

/* A lane's columns come in runs of RAPT_COLUMN_RUN neighbours. The lanes that share a row differ in
 * the bits from RAPT_ROW_LANES_FIRST up to, but not including, RAPT_ROW_LANES_END. */
#if defined(RAPT_LAYOUT_MMA)
enum { RAPT_LANE_ROWS = 2, RAPT_LANE_COLUMNS = 4, RAPT_COLUMN_RUN = 2, RAPT_OPERAND_WORDS = 4 };
enum { RAPT_ROW_LANES_FIRST = 1, RAPT_ROW_LANES_END = 4 };
#elif defined(RAPT_LAYOUT_MFMA)
enum { RAPT_LANE_ROWS = 1, RAPT_LANE_COLUMNS = 4, RAPT_COLUMN_RUN = 4, RAPT_OPERAND_WORDS = 2 };
enum { RAPT_ROW_LANES_FIRST = 16, RAPT_ROW_LANES_END = 64 };
#elif defined(RAPT_LAYOUT_WMMA11)
enum { RAPT_LANE_ROWS = 1, RAPT_LANE_COLUMNS = 8, RAPT_COLUMN_RUN = 1, RAPT_OPERAND_WORDS = 8 };
enum { RAPT_ROW_LANES_FIRST = 16, RAPT_ROW_LANES_END = 32 };
#else
enum { RAPT_LANE_ROWS = 1, RAPT_LANE_COLUMNS = 8, RAPT_COLUMN_RUN = 8, RAPT_OPERAND_WORDS = 4 };
enum { RAPT_ROW_LANES_FIRST = 16, RAPT_ROW_LANES_END = 32 };
#endif

typedef struct rapt_sum {
    float at[RAPT_LANE_ROWS][RAPT_LANE_COLUMNS];
} rapt_sum;

typedef struct rapt_operand {
    uint32_t word[RAPT_OPERAND_WORDS];
} rapt_operand;

#ifdef RAPT_LAYOUT_MMA
#include "gpu/prim/fragment_nvidia.h"
#else
#include "gpu/prim/fragment_amd.h"
#endif

/* The lane's part and the step have no bit in common. */
RAPT_INLINE int rapt_row(int r) {
    return rapt_lane_row() + rapt_row_step(r);
}

RAPT_INLINE int rapt_column(int c) {
    return rapt_lane_column() + rapt_column_step(c);
}

RAPT_INLINE rapt_sum rapt_zero_sum(void) {
    rapt_sum zero = {{{0.0f}}};
    return zero;
}

/* Over the lanes that share a row. All get the same bits. */
RAPT_INLINE float rapt_row_max(float x) {
    RAPT_UNROLL
    for (int mask = RAPT_ROW_LANES_FIRST; mask < RAPT_ROW_LANES_END; mask *= 2)
        x = rapt_maximum(x, rapt_shuffle_xor_float(x, mask));
    return x;
}

RAPT_INLINE float rapt_row_total(float x) {
    RAPT_UNROLL
    for (int mask = RAPT_ROW_LANES_FIRST; mask < RAPT_ROW_LANES_END; mask *= 2)
        x += rapt_shuffle_xor_float(x, mask);
    return x;
}

/* Sums that blocks add up in global memory take 256 floats, aligned to 16 bytes, in the order that
 * gives each atomic instruction whole lines. */
enum { RAPT_LANE_SUMS = RAPT_LANE_ROWS * RAPT_LANE_COLUMNS };

/* A lane's sums in the instruction's own order, which the wide atomic needs side by side. */
RAPT_INLINE float *rapt_register(rapt_sum *sum, int e) {
    int pair = e / 2;
    return &sum->at[pair % RAPT_LANE_ROWS][pair / RAPT_LANE_ROWS * 2 + e % 2];
}

RAPT_INLINE void rapt_add_sum(float *to, rapt_sum *sum) {
    RAPT_EACH (run, RAPT_LANE_SUMS / 4) {
        float four[4];
        RAPT_EACH (i, 4) four[i] = *rapt_register(sum, run * 4 + i);
#ifdef RAPT_HAS_WIDE_ATOMICS
        rapt_atomic_add4(to + 4 * (run * RAPT_LANES + rapt_lane()), four);
#else
        RAPT_EACH (i, 4) rapt_atomic_add(to + (run * 4 + i) * RAPT_LANES + rapt_lane(), four[i]);
#endif
    }
}

/* Overwrites what rapt_add_sum would add to. */
RAPT_INLINE void rapt_put_sum(float *to, rapt_sum *sum) {
    RAPT_EACH (run, RAPT_LANE_SUMS / 4) {
        rapt_bytes16 four;
        RAPT_EACH (i, 4) four.word[i] = rapt_float_bits(*rapt_register(sum, run * 4 + i));
#ifdef RAPT_HAS_WIDE_ATOMICS
        ((rapt_bytes16 *)to)[run * RAPT_LANES + rapt_lane()] = four;
#else
        RAPT_EACH (i, 4)
            to[(run * 4 + i) * RAPT_LANES + rapt_lane()] = rapt_bits_float(four.word[i]);
#endif
    }
}

RAPT_INLINE rapt_sum rapt_added_sum(const float *from) {
    rapt_sum sum;
    RAPT_EACH (run, RAPT_LANE_SUMS / 4) {
#ifdef RAPT_HAS_WIDE_ATOMICS
        rapt_bytes16 four = ((const rapt_bytes16 *)from)[run * RAPT_LANES + rapt_lane()];
#else
        rapt_bytes16 four;
        RAPT_EACH (i, 4)
            four.word[i] = rapt_float_bits(from[(run * 4 + i) * RAPT_LANES + rapt_lane()]);
#endif
        RAPT_EACH (i, 4) *rapt_register(&sum, run * 4 + i) = rapt_bits_float(four.word[i]);
    }
    return sum;
}

/* Rounds a sum to `type` and writes it at (row, column) of a tile. */
RAPT_INLINE void rapt_store_sum(int type, rapt_tile tile, int row, int column,
                                const rapt_sum *sum) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            void *to = rapt_shared(rapt_tile_near(tile, row + rapt_row_step(r),
                                                  column + rapt_column_step(c), rapt_lane_row(),
                                                  rapt_lane_column()));
            if (RAPT_COLUMN_RUN == 1) {
                *(uint16_t *)to = (uint16_t)rapt_pack(type, sum->at[r][c], 0.0f);
            } else if (c % 2 == 0) {
                *(uint32_t *)to = rapt_pack(type, sum->at[r][c], sum->at[r][c + 1]);
            }
        }
    }
}

#endif
