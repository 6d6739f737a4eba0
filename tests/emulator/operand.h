/* The operands and arithmetic of the asynchronous tensor cores, apart from any one instruction's
 * registers and descriptor bits. */
#ifndef RAPT_EMULATOR_OPERAND_H
#define RAPT_EMULATOR_OPERAND_H

#include "emulator/memory.h"

/* One instruction sums over 32 bytes. A warp's share of its rows is a strip. */
enum { EMU_DEPTH_BYTES = 32, EMU_STRIP_ROWS = 16, EMU_MOST_COLUMNS = 256 };

typedef float emu_strip __attribute__((vector_size(EMU_STRIP_ROWS * sizeof(float)), aligned(4)));

static inline int emu_depth(emu_element element) {
    return element == EMU_E4M3 ? EMU_DEPTH_BYTES : EMU_DEPTH_BYTES / 2;
}

/* What a matrix descriptor says, in bytes. */
typedef struct emu_tile {
    int start, leading, stride, swizzle;
    bool transposed; /* M or N, and not K, runs along its rows */
} emu_tile;

/* Element (i, k) of an operand, where i is a row of A or a column of B, is at[i * step + k * down].
 */
typedef struct emu_operand {
    int step, down;
    float at[EMU_MOST_COLUMNS * EMU_DEPTH_BYTES];
} emu_operand;

/* Widens 16 bytes. */
void emu_widen(float *to, const void *from, emu_element element);

/* Reads i from `first` to `first + count`, both multiples of 8, as `event`. */
void emu_read_operand(emu_operand *to, emu_tile tile, emu_element element, int first, int count,
                      emu_event event);

/* Makes a[k] of the first 16 rows of A. */
void emu_strips_of(emu_strip *a, const emu_operand *rows, emu_element element);

/* sum[n] += the sum over k of a[k] * b(n, k), in fp32. */
void emu_add_wide_product(emu_strip *sum, int columns, const emu_strip *a, const emu_operand *b,
                          emu_element element);

/* The same, but with Hopper's short sums in fp8. */
void emu_add_product(emu_strip *sum, int columns, const emu_strip *a, const emu_operand *b,
                     emu_element element);

#endif
